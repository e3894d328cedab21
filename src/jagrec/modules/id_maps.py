"""The id maps of a collection's tables, and a look-up through them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.comm.communicator import Communicator
from jagrec.engine.remapping import remap, shard_maps
from jagrec.engine.sharded.moving import gather_sharded
from jagrec.idmaps.base import Answer, IdMap, Request, refuse_recording
from jagrec.idmaps.growing import GrowingIdMap
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagrec.jagged.validation import (
    check_tensors,
    checked_features,
    checked_offset_per_key,
    drop_ids,
    find_features,
    fits_tables_on_gpu,
    sample_bags,
)
from jagrec.kernels.slots import DROPPED, INSERTED, TOOK_OVER
from jagrec.machine.locks import ReadWriteLock
from jagrec.modules.collection import Collection, PooledCollection
from jagrec.modules.fused import Fused
from jagrec.modules.pending_rows import Call, PendingRows
from jagrec.modules.resetting import reset_rows
from jagrec.modules.resizing import resize_table, row_cuts_of
from jagrec.support import torch_compat
from jagrec.support.devices import fetch
from jagrec.support.errors import suggest
from jagrec.tables.configs import TableConfig, checked_configs, copied_configs, list_table_features
from jagrec.tables.resets import check_init_fn
from jagrec.tables.weights import ByTable

_Resets = dict[str, tuple[np.ndarray, int]]  # By table: rows, and the seed of their values.


class ManagedCollisionCollection(nn.Module):
    """The id maps of some of a collection's tables. Features of other tables pass unchanged.

    Args:
        managed_collision_modules: The maps, by the name of their table.
        embedding_configs: The collection's tables.
        need_preprocess: Whether a map's input_hash_func is applied.
    """

    def __init__(
        self,
        managed_collision_modules: Mapping[str, IdMap],
        embedding_configs: Sequence[TableConfig],
        need_preprocess: bool = True,
    ) -> None:
        super().__init__()
        self.configs = checked_configs(embedding_configs, TableConfig)
        _check_maps(managed_collision_modules, self.configs)
        self._managed_collision_modules = ByTable()
        self.mapped_configs = [c for c in self.configs if c.name in managed_collision_modules]
        for config in self.mapped_configs:
            # Not by assignment, which refuses a name such as 'items'.
            self.by_table()[config.name] = managed_collision_modules[config.name]
        lock = ReadWriteLock()  # One for all, so that a call has few to take.
        for id_map in self.by_table().values():
            id_map.lock = lock
        self._table_features = list_table_features(self.mapped_configs)
        self._growing = [name for name, id_map in self.by_table().items() if id_map.grows]
        self._preprocesses = bool(need_preprocess)
        self.comm, self._pending = Communicator.single_process(), PendingRows()
        self._resets: tuple[_Resets, ...] = ()  # Those that a failure has put off.
        self.calls_alone = 0  # That have changed a map without its collection.
        self._last: tuple[KeyedJaggedTensor, Tensor] | None = None

    def forward(
        self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True
    ) -> KeyedJaggedTensor:
        """Return the batch with rows in the place of its ids. Sharded, it is collective."""
        self.check_lengths_may_change(mutate_miss_lengths)
        return self.remap(features)

    def check_lengths_may_change(self, mutate_miss_lengths: bool) -> None:
        for id_map in () if mutate_miss_lengths else self.by_table().values():
            id_map.check_lengths_may_change(False)

    def remap(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        refuse_recording(features)
        with self._locked() as may_write:
            requests, rows, answers = self._remap(features, None, may_write)
            for request, answer in zip(requests, answers, strict=True):
                request.map.keep_evicted(answer.changed)
                self.calls_alone += request.writes
        return self._with_rows(features, rows, requests, answers)

    def evict(self) -> dict[str, Tensor | None]:
        """Return the rows that have changed owner since the last call, for tables of your own."""
        return {name: id_map.evict() for name, id_map in self.by_table().items()}

    def counters(self) -> dict[str, dict[str, float]]:
        """Return each table's queries, their outcomes and its occupancy, over all ranks."""
        return {name: id_map.counters() for name, id_map in self.by_table().items()}

    def last_batch(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each feature's raw ids in this rank's last call, and their rows: -1 if dropped."""
        if self._last is None:
            return {}
        features, rows = self._last
        mapped = features.replace(values=rows)
        return {
            name: (features[name].values(), mapped[name].values())
            for name, _, _ in self._table_features
        }

    def open_slots(self) -> dict[str, Tensor]:
        return {name: id_map.open_slots() for name, id_map in self.by_table().items()}

    def table_to_number_buckets(self) -> dict[str, int]:
        return {name: id_map.buckets() for name, id_map in self.by_table().items()}

    def embedding_configs(self) -> list[TableConfig]:
        return copied_configs(self.configs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last": None}

    def by_table(self) -> dict[str, IdMap]:
        """Return the id maps by the names of their tables."""
        return torch_compat.children_of(self._managed_collision_modules)

    def shard(self, comm: Communicator, device: torch.device) -> None:
        """Spread the maps' buckets over the ranks. DistributedModelParallel calls it."""
        shard_maps(list(self.by_table().values()), comm, device)
        self.comm = comm

    def unshard(self) -> None:
        """Give every rank the whole maps. jagrec.unshard calls it on its copy of a model."""
        state = gather_sharded(self.comm, self.state_dict())
        self.comm = Communicator.single_process()
        for id_map in self.by_table().values():
            id_map.reallocate(id_map.device)
        self.load_state_dict(state)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """Lock the maps, and yield whether the call may write: threads may switch the mode."""
        maps = self.by_table().values()
        may_write = any(id_map.may_write() for id_map in maps)
        with contextlib.ExitStack() as held:
            # A map that is in another collection too may have that one's lock.
            for lock in sorted({id_map.lock for id_map in maps}, key=id):
                held.enter_context(lock.held(may_write))
            with self.comm.exclusive():
                yield may_write

    def look_up(
        self, collection: Collection, look_up: Callable[..., Any], features: KeyedJaggedTensor
    ) -> tuple[Any, KeyedJaggedTensor]:
        """Remap, and reset the rows that changed owner. Return look_up(batch), and that batch."""
        refuse_recording(features)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.look_up)(collection, look_up, features)
        # Until the rows are read and pinned, no other thread may give them to other ids.
        with self._locked() as may_write:
            requests, rows, answers = self._remap(features, collection, may_write)
            found = zip(self.by_table(), requests, answers, strict=False)
            changed = {t: (a.changed, r.map.reset_seed()) for t, r, a in found if len(a.changed)}
            self._follow_maps(collection, changed)
            if isinstance(collection, Fused) and collection.engine.store.changes is not None:
                self._mark_new_owners(collection, requests, rows, answers)
            remapped = self._with_rows(features, rows, requests, answers)
            output = look_up(remapped)
            self._pin_rows(collection, output, Call(features.values(), rows), requests)
        return output, remapped

    def _follow_maps(self, collection: Collection, changed: _Resets) -> None:
        """Grow the tables and reset rows. After a full disk, the next call does what is left."""
        if changed:
            self._resets = (*self._resets, changed)
        for name in self._growing:
            self.resize(collection, name, self.by_table()[name].output_size())
        if not self._resets:
            return
        has_files = collection.device.type == "cpu"  # A GPU's step is spared the wait.
        with self.comm.fail_together("resetting rows") if has_files else contextlib.nullcontext():
            for resets in self._resets:
                reset_rows(collection, resets)
        self._resets = ()

    def resize(
        self, collection: Collection, name: str, rows: int, cuts: tuple[int, ...] | None = None
    ) -> None:
        """Give a growing table and its map this many rows. Sharded, it is collective.

        Args:
            cuts: The bounds of its row shards. By default they keep their shares.
        """
        weight = torch_compat.children_of(collection.table_modules())[name].weight
        if rows == len(weight) and cuts in (None, row_cuts_of(weight)):
            return
        table = [config.name for config in collection.configs].index(name)
        config = collection.configs[table]
        # The default range follows the number of rows, which a row's values must not.
        limits = config.get_weight_init_min(), config.get_weight_init_max()
        config.weight_init_min, config.weight_init_max = limits
        is_busy = bool(self._pending.calls()) or weight.grad is not None
        if any(self.comm.all_gather_object(is_busy)) and rows >= len(weight) and cuts is None:
            own = row_cuts_of(weight)  # Gradients are on their way to these shards.
            cuts = own and (*own[:-1], rows)
        resize_table(collection, table, rows, cuts)
        self.by_table()[name].resize(rows)
        next(own for own in self.configs if own.name == name).num_embeddings = rows

    def fit_to_state(self, collection: Collection, state: Mapping[str, Any], prefix: str) -> None:
        """Resize the growing tables for a state_dict that has their collection under `prefix`."""
        tables = torch_compat.children_of(collection.table_modules())
        for name in self.by_table():
            if (saved := state.get(f"{prefix}{collection.tables_name}.{name}.weight")) is None:
                continue
            self._resets = ()
            if name in self._growing:
                # A grown table's cuts follow from its past.
                cuts, own = row_cuts_of(saved), row_cuts_of(tables[name].weight)
                fits = cuts is not None and own is not None and len(cuts) == len(own)
                self.resize(collection, name, saved.size(0), cuts if fits else None)

    def _mark_new_owners(
        self, collection: Fused, requests: list[Request], rows: Tensor, answers: list[Answer]
    ) -> None:
        """An id that takes an empty slot causes no reset, and its batch may get no update."""
        changes, names = collection.engine.store.changes, [c.name for c in collection.configs]
        for name, request, answer in zip(self.by_table(), requests, answers, strict=False):
            if changes and answer.counts[INSERTED] + answer.counts[TOOK_OVER] > len(answer.changed):
                for _, start, end in () if request.map.grows else request.runs:
                    own = fetch(rows[start:end])[0].numpy()
                    changes.mark(names.index(name), own[own != DROPPED])

    def _pin_rows(
        self, collection: Collection, output: Any, call: Call, requests: list[Request]
    ) -> None:
        """Keep the call's rows from being evicted until the output's backward pass."""
        maps = self.by_table()
        tables = dict(zip(maps, requests, strict=False))  # A repeated call has no requests.
        plain = _left_to_optimizers(collection)
        if isinstance(output, KeyedTensor):
            parts = [(output, list(maps))]
        else:
            parts = [(output[feature], [table]) for feature, table, _ in self._table_features]
        for part, names in parts:
            evicting = [name for name in names if maps[name].evicts]
            runs = {name: tables[name].runs for name in evicting if tables}
            reached = [plain[name] for name in evicting if name in plain]
            self._pending.follow(part.values(), call, runs, reached)

    def _remap(
        self, features: KeyedJaggedTensor, collection: Collection | None, may_write: bool
    ) -> tuple[list[Request], Tensor, list[Answer]]:
        with self.comm.fail_together("checking a batch for its id maps"):
            requests, ids = self._requests(features, collection, may_write)
            writes = any(request.writes and request.map.bucket_bytes() for request in requests)
            if writes and torch_compat.backward_pass_id() >= 0:
                return [], self._rows_given_to(features), []
            if writes:
                _refuse_data_parallel(collection)
        rows, answers = remap(requests, ids, self.comm)
        self._last = features, rows
        return requests, rows, answers

    def _rows_given_to(self, features: KeyedJaggedTensor) -> Tensor:
        """Return the rows of a call that activation checkpointing repeats in the backward pass."""
        last = [Call(self._last[0].values(), self._last[1])] if self._last else []
        found = [c.rows for c in (*self._pending.calls(), *last) if c.ids.equal(features.values())]
        if not found or not all(rows.equal(found[0]) for rows in found):
            raise ValueError(
                "the rows of this batch cannot be repeated within the backward pass. Keep "
                "collections with id maps outside of activation checkpointing."
            )
        return found[0]

    def _requests(
        self, features: KeyedJaggedTensor, collection: Collection | None, may_write: bool
    ) -> tuple[list[Request], Tensor]:
        """Check the whole batch, so that a bad one changes no map. Return its requests and ids."""
        device = features.device() if collection is None else collection.device
        check_tensors(features, collection is not None and collection.is_weighted(), device, False)
        keys = iter(find_features(features.keys(), self._table_features))
        bounds = _checked_bounds(features, collection, self.by_table())
        ids, requests = features.values().long().contiguous(), []
        nothing, seed = ids[:0], None if collection is None else collection.seed
        weights = {} if collection is None else _weights_of(collection)
        plain = {} if collection is None else _left_to_optimizers(collection)
        for config, id_map in zip(self.mapped_configs, self.by_table().values(), strict=True):
            if id_map.device_for(ids) != device:
                raise ValueError(
                    f"the id map of table '{config.name}' is on {id_map.device}, and the batch on "
                    f"{device}. Move one of them with .to()."
                )
            places = zip(config.feature_names, keys, strict=False)
            runs = [(feature, bounds[k], bounds[k + 1]) for feature, k in places]
            if self._preprocesses:
                ids = id_map.hash_inputs(ids, runs)
            weight, pinned = weights.get(config.name), nothing
            trains = may_write and id_map.training and (weight is None or weight.requires_grad)
            if trains and collection is not None and isinstance(id_map, GrowingIdMap):
                _prepare_to_grow(collection, config.name, id_map, config.name in plain)
            if trains and weight is not None and id_map.evicts:
                pinned = self._pending.of(config.name, weight, config.name in plain, nothing)
            requests.append(id_map.request(runs, trains, pinned, seed))
        return requests, ids

    def _with_rows(
        self,
        features: KeyedJaggedTensor,
        rows: Tensor,
        requests: list[Request],
        answers: list[Answer],
    ) -> KeyedJaggedTensor:
        remapped = features.replace(values=rows)
        dropping = [f for f, t, _ in self._table_features if self.by_table()[t].drops_ids()]
        if not dropping:
            return remapped
        kept, bounds = torch.ones_like(rows, dtype=torch.bool), remapped.offset_per_key()
        for k in map(remapped.index_per_key().__getitem__, dropping):
            kept[bounds[k] : bounds[k + 1]] = rows[bounds[k] : bounds[k + 1]] != DROPPED
        count = None
        if self.comm.size == 1 and requests and all(request.writes for request in requests):
            count = sum(r.map.dropped_in(a) for r, a in zip(requests, answers, strict=True))
        bags = JaggedTensor(rows, features.weights_or_none(), features.lengths())
        bags = drop_ids(bags, ~kept, count)
        lengths = bags.lengths().to(features.lengths().dtype)
        return remapped.replace(bags.values(), bags.weights_or_none(), lengths)


def id_maps_in(model: nn.Module) -> dict[str, ManagedCollisionCollection]:
    found = model.named_modules()
    return {path: part for path, part in found if isinstance(part, ManagedCollisionCollection)}


def _weights_of(collection: Collection) -> dict[str, Tensor]:
    tables = torch_compat.children_of(collection.table_modules()).items()
    return {name: torch_compat.parameters_of(table)["weight"] for name, table in tables}


def _left_to_optimizers(collection: Collection) -> dict[str, Tensor]:
    """Return the weights of the tables that an ordinary optimizer trains."""
    if not isinstance(collection, Fused):
        return _weights_of(collection)
    store = collection.engine.store
    return {store.configs[t].name: store.weights()[t] for t in store.dense}


def _prepare_to_grow(
    collection: Collection, name: str, id_map: GrowingIdMap, is_plain: bool
) -> None:
    if is_plain or not isinstance(collection, Fused):
        raise ValueError(
            f"table '{name}' grows, which an ordinary optimizer cannot follow. Fuse it with "
            "fuse_embedding_optimizer(), or shard it. To only look ids up, call eval()."
        )
    if id_map.memory_budget:
        table = [config.name for config in collection.configs].index(name)
        store = collection.engine.store
        tensors = [store.weights()[table], *store.state()[table].values()]
        id_map.row_bytes = sum(tensor.nbytes for tensor in tensors) // len(tensors[0])


def _refuse_data_parallel(collection: Collection | None) -> None:
    tables = () if collection is None else collection.table_modules().values()
    if any(map(torch_compat.is_under_fsdp, tables)):
        raise ValueError(
            "under fully_shard each rank would give ids other rows. Use DistributedModelParallel."
        )
    wrapper = torch_compat.running_data_parallel()
    if wrapper is not None and wrapper.process_group.size() > 1:
        raise ValueError(
            "under DistributedDataParallel each rank would give ids other rows. Use "
            "DistributedModelParallel, where tables may be data_parallel too."
        )


def _checked_bounds(
    features: KeyedJaggedTensor, collection: Collection | None, mapped: Mapping[str, IdMap]
) -> list[int]:
    """Return `offset_per_key()`, if the batch also suits the collection's tables with no map."""
    if collection is None:
        return checked_offset_per_key(features)
    others = [feature for feature in collection.table_features if feature[1] not in mapped]
    is_sound = fits_tables_on_gpu(features, [] if collection.skips_ids else others)
    bounds = features.offset_per_key() if is_sound else checked_offset_per_key(features)
    if isinstance(collection, PooledCollection) or features.inverse_indices_or_none() is not None:
        sample_bags(features, collection.table_features)
    find_features(features.keys(), others)
    if others and not is_sound:
        checked_features(features, others, False, collection.skips_ids, features.device())
    return bounds


def _check_maps(maps: Mapping[str, IdMap], configs: Sequence[TableConfig]) -> None:
    tables = {config.name: config for config in configs}
    readers = Counter(feature for feature, _, _ in list_table_features(configs))
    if not maps:
        raise ValueError("there are no id maps. Give one for each table that takes raw ids.")
    if len(set(map(id, maps.values()))) < len(maps):
        raise ValueError("two tables have the same id map. Give each its own.")
    for name, id_map in maps.items():
        if not isinstance(id_map, IdMap):
            raise TypeError(f"table '{name}' has {id_map!r}, which is no id map from jagrec.")
        if name not in tables:
            raise ValueError(f"there is no table '{name}' for its id map. {suggest(name, tables)}")
        if id_map.output_size() != tables[name].num_embeddings:
            raise ValueError(
                f"table '{name}' has {tables[name].num_embeddings} rows, and its id map has a "
                f"zch_size of {id_map.output_size()}. Make them equal."
            )
        if id_map.evicts:
            check_init_fn(tables[name])
        id_map.check_features(tables[name].feature_names)
        for feature in tables[name].feature_names:
            if readers[feature] > 1:
                raise ValueError(
                    f"feature '{feature}' feeds several tables, so its ids cannot be mapped for "
                    f"'{name}'. Put it into the batch under a key for each table."
                )

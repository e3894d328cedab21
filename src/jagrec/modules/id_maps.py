"""The id maps of a collection's tables, and a look-up through them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.comm.communicator import Communicator
from jagrec.engine.remapping import remap, spread_buckets
from jagrec.idmaps.base import SEED, STEPS, Answer, IdMap, Request, refuse_recording
from jagrec.idmaps.locks import ReadWriteLock
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagrec.jagged.faults import raise_fault
from jagrec.jagged.validation import (
    check_tensors,
    checked_features,
    drop_ids,
    find_features,
    sample_bags,
)
from jagrec.kernels.initial import fill_rows
from jagrec.kernels.slots import DROPPED
from jagrec.modules.collection import Collection, PooledCollection
from jagrec.modules.fused import Fused
from jagrec.modules.pins import Call, Pins
from jagrec.optim.watching import watch_of
from jagrec.support import torch_compat
from jagrec.support.errors import suggest
from jagrec.tables.configs import TableConfig, checked_configs, list_table_features
from jagrec.tables.resets import check_init_fn, reset_weights, state_fills
from jagrec.tables.weights import ByTable


class ManagedCollisionCollection(nn.Module):
    """An id map for each of some tables, by the table's name. Other features pass unchanged."""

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
        self._mapped = [c for c in self.configs if c.name in managed_collision_modules]
        for config in self._mapped:  # Not by assignment, which refuses a name such as 'items'.
            self._maps()[config.name] = managed_collision_modules[config.name]
        lock = ReadWriteLock()  # One for all, so that a call has few to take.
        for id_map in self._maps().values():
            id_map._lock = lock
        self._table_features, self._preprocesses = (
            list_table_features(self._mapped),
            bool(need_preprocess),
        )
        self._ranks, self._pins = Communicator.alone(), Pins()
        self._last: tuple[KeyedJaggedTensor, Tensor] | None = None

    def forward(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """The batch with rows in the place of its ids. Sharded, it is collective."""
        refuse_recording(features)
        with self._locked() as may_write:
            requests, rows, answers = self._remap(features, None, may_write)
            for request, answer in zip(requests, answers, strict=True):
                request.map._keep_evicted(answer.changed)
        return self._with_rows(features, rows)

    def evict(self) -> dict[str, Tensor | None]:
        """For tables of your own: the rows that have changed owner since the last call."""
        return {name: id_map.evict() for name, id_map in self._maps().items()}

    def counters(self) -> dict[str, dict[str, float]]:
        """By table: queries, their outcomes and the occupancy, over all training on all ranks."""
        return {name: id_map.counters() for name, id_map in self._maps().items()}

    def last_batch(self) -> dict[str, tuple[Tensor, Tensor]]:
        """By feature: this rank's raw ids in the last call, and their rows, or -1 if dropped."""
        if self._last is None:
            return {}
        features, rows = self._last
        mapped = features._with_values(rows)
        return {
            name: (features[name].values(), mapped[name].values())
            for name, _, _ in self._table_features
        }

    def open_slots(self) -> dict[str, Tensor]:
        return {name: id_map.open_slots() for name, id_map in self._maps().items()}

    def embedding_configs(self) -> list[TableConfig]:
        return checked_configs(self.configs, TableConfig)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last": None}

    def by_table(self) -> dict[str, IdMap]:
        return self._maps()

    def _maps(self) -> dict[str, IdMap]:
        return torch_compat.children_of(self._managed_collision_modules)

    def _shard(self, ranks: Communicator, device: torch.device) -> None:
        spread_buckets(list(self._maps().values()), ranks, device)
        self._ranks = ranks

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """Yields whether the call may write, since another thread may switch the mode meanwhile."""
        maps = self._maps().values()
        may_write = any(id_map._may_write() for id_map in maps)
        with contextlib.ExitStack() as held:
            # A map that is in another collection too may have that one's lock.
            for lock in sorted({id_map._lock for id_map in maps}, key=id):
                held.enter_context(lock.held(may_write))
            with self._ranks.taking_turns():
                yield may_write

    def _look_up(
        self, collection: Collection, look_up: Callable[..., Any], features: KeyedJaggedTensor
    ) -> tuple[Any, KeyedJaggedTensor]:
        """Remap, reset, look up. Also returns the remapped batch."""
        refuse_recording(features)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._look_up)(collection, look_up, features)
        # Until the rows are read and pinned, no other thread may give them to other ids.
        with self._locked() as may_write:
            return self._look_up_locked(collection, look_up, features, may_write)

    def _look_up_locked(
        self,
        collection: Collection,
        look_up: Callable[..., Any],
        features: KeyedJaggedTensor,
        may_write: bool,
    ) -> tuple[Any, KeyedJaggedTensor]:
        requests, rows, answers = self._remap(features, collection, may_write)
        tables = dict(zip(self._maps(), requests, strict=False))
        _reset(collection, dict(zip(tables, zip(requests, answers, strict=True), strict=True)))
        remapped, call = self._with_rows(features, rows), Call(features.values(), rows)
        output = look_up(remapped)
        plain = {} if isinstance(collection, Fused) else _weights_of(collection)
        parts = (
            [(output, list(self._maps()))]
            if isinstance(output, KeyedTensor)
            else [(output[feature], [table]) for feature, table, _ in self._table_features]
        )
        for part, names in parts:
            evicting = [name for name in names if self._maps()[name]._evicts]
            runs = {name: tables[name].runs for name in evicting if tables}
            self._pins.follow(part.values(), call, runs, [plain[t] for t in evicting if plain])
        return output, remapped

    def _remap(
        self, features: KeyedJaggedTensor, collection: Collection | None, may_write: bool
    ) -> tuple[list[Request], Tensor, list[Answer]]:
        with self._ranks.together("checking a batch for its id maps"):
            requests, ids = self._requests(features, collection, may_write)
            writes = any(request.writes and request.map._STATE for request in requests)
            if writes and torch_compat.backward_pass_id() >= 0:
                return [], self._rows_given_to(features), []
            if writes:
                _refuse_data_parallel(collection)
        rows, answers = remap(requests, ids, self._ranks)
        self._last = features, rows
        return requests, rows, answers

    def _rows_given_to(self, features: KeyedJaggedTensor) -> Tensor:
        """Activation checkpointing repeats a call in the backward pass, with the same rows."""
        last = [Call(self._last[0].values(), self._last[1])] if self._last else []
        found = [c.rows for c in (*self._pins.calls(), *last) if c.ids.equal(features.values())]
        if not found or not all(rows.equal(found[0]) for rows in found):
            raise ValueError(
                "the rows of this batch cannot be repeated within the backward pass. Keep "
                "collections with id maps outside of activation checkpointing."
            )
        return found[0]

    def _requests(
        self, features: KeyedJaggedTensor, collection: Collection | None, may_write: bool
    ) -> tuple[list[Request], Tensor]:
        """The whole batch is checked first, so that a bad one changes no map."""
        device = features.device() if collection is None else collection.device
        check_tensors(features, getattr(collection, "_is_weighted", False), device)
        keys = iter(find_features(features.keys(), self._table_features))
        raise_fault(features._fault())
        if collection is not None:
            _check_for_tables(features, collection, self._maps())
        ids, bounds = features.values().long().contiguous(), features._value_bounds()
        nothing, requests = ids[:0], []
        weights = {} if collection is None else _weights_of(collection)
        is_plain = not isinstance(collection, Fused)
        for config, id_map in zip(self._mapped, self._maps().values(), strict=True):
            if id_map._device_for(ids) != device:
                raise ValueError(
                    f"the id map of table '{config.name}' is on {id_map.device}, and the batch on "
                    f"{device}. Move one of them with .to()."
                )
            places = zip(config.feature_names, keys, strict=False)
            runs = [(feature, bounds[k], bounds[k + 1]) for feature, k in places]
            for _, start, end in runs if self._preprocesses and id_map._input_hash else ():
                ids = ids.slice_scatter(id_map._preprocessed(ids[start:end]), 0, start, end)
            weight, pinned = weights.get(config.name), nothing
            trains = may_write and id_map.training and (weight is None or weight.requires_grad)
            if trains and weight is not None and id_map._evicts:
                pinned = self._pins.of(config.name, weight, is_plain, nothing)
            requests.append(id_map._request(runs, trains, pinned))
            if collection is not None and requests[-1].writes and not id_map._tally[STEPS]:
                id_map._tally[SEED] = collection._seed  # Stored, so that resets resume alike.
        return requests, ids

    def _with_rows(self, features: KeyedJaggedTensor, rows: Tensor) -> KeyedJaggedTensor:
        remapped = features._with_values(rows)
        dropping = [f for f, t, _ in self._table_features if self._maps()[t]._drops()]
        if not dropping:
            return remapped
        kept, bounds = torch.ones_like(rows, dtype=torch.bool), remapped.offset_per_key()
        for k in map(remapped.index_per_key().__getitem__, dropping):
            kept[bounds[k] : bounds[k + 1]] = rows[bounds[k] : bounds[k + 1]] != DROPPED
        bags = drop_ids(remapped._flat(), ~kept)
        lengths = bags.lengths().to(features.lengths().dtype)
        shorter = JaggedTensor(bags.values(), bags.weights_or_none(), lengths)
        return remapped._with_content(shorter).unsync()


def id_maps_in(model: nn.Module) -> dict[str, ManagedCollisionCollection]:
    found = model.named_modules()
    return {path: part for path, part in found if isinstance(part, ManagedCollisionCollection)}


def _weights_of(collection: Collection) -> dict[str, Tensor]:
    tables = torch_compat.children_of(collection._tables()).items()
    return {name: torch_compat.parameters_of(table)["weight"] for name, table in tables}


def _reset(collection: Collection, found: Mapping[str, tuple[Request, Answer]]) -> None:
    changed = {name: pair for name, pair in found.items() if len(pair[1].changed)}
    if not changed:
        return
    store = collection.engine.store if isinstance(collection, Fused) else None
    states, weights, fills = store.state() if store else [], _weights_of(collection), []
    for t, config in enumerate(collection.configs):
        if config.name in changed:
            (request, answer), weight = changed[config.name], weights[config.name]
            fills += reset_weights(config, weight, answer.changed, int(request.map._tally[SEED]))
            if store is None:
                watch_of(weight).clear(weight, answer.changed)
            else:
                options = store.optimizers[store.optimizer_of[t]].options
                fills += state_fills(states[t], options, weight, answer.changed)
    fill_rows(fills)


def _refuse_data_parallel(collection: Collection | None) -> None:
    if collection is not None and any(
        map(torch_compat.is_under_fsdp, collection._tables().values())
    ):
        raise ValueError(
            "under fully_shard each rank would give ids other rows. Use DistributedModelParallel."
        )
    wrapper = torch_compat.running_data_parallel()
    if wrapper is not None and wrapper.process_group.size() > 1:
        raise ValueError(
            "under DistributedDataParallel each rank would give ids other rows. Use "
            "DistributedModelParallel, where tables may be data_parallel too."
        )


def _check_for_tables(
    features: KeyedJaggedTensor, collection: Collection, mapped: Mapping[str, IdMap]
) -> None:
    if isinstance(collection, PooledCollection) or features.inverse_indices_or_none() is not None:
        sample_bags(features, collection._table_features)
    if others := [feature for feature in collection._table_features if feature[1] not in mapped]:
        checked_features(features, others, False, collection._skips, features.device())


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
        if id_map._evicts:
            check_init_fn(tables[name])
        id_map._check_features(tables[name].feature_names)
        for feature in tables[name].feature_names:
            if readers[feature] > 1:
                raise ValueError(
                    f"feature '{feature}' feeds several tables, so its ids cannot be mapped for "
                    f"'{name}'. Put it into the batch under a key for each table."
                )

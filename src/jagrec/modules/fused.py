"""Collections that run on the engine, and update their tables within the backward pass."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from jagrec.engine.engine import Engine
from jagrec.engine.loss_scaling import watch_loss_scalers
from jagrec.engine.sharded.moving import initialise_shards
from jagrec.engine.sharded.store import ShardedStore
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagrec.jagged.graphs import is_exporting
from jagrec.kernels import BackendName
from jagrec.modules.collection import (
    Collection,
    Device,
    OutOfRange,
    PooledCollection,
    SequenceCollection,
    resolve_device,
)
from jagrec.modules.compiled import new_handle, pool_in_graph
from jagrec.modules.wrappers import check_running_wrapper
from jagrec.optim.fused import FusedOptimizer
from jagrec.optim.in_backward import optimizer_applied_to
from jagrec.support import torch_compat
from jagrec.tables import weights
from jagrec.tables.configs import EmbeddingBagConfig, EmbeddingConfig
from jagrec.tables.offload.config import CacheParams, EmbeddingLocation, StorageConfig
from jagrec.tables.offload.store import COUNTERS
from jagrec.tables.offload.tensor import store_of
from jagrec.tables.optimizers import OptimizerChoice, choose_optimizer
from jagrec.tables.sharded import Sharded, pieces_of
from jagrec.tables.store import TableStore

OptimizerType = type[torch.optim.Optimizer]
_NO_GRAPH = (
    "a fused or quantized collection cannot be traced, scripted or exported. Use "
    "jagrec.unshard(model, plain=True) on the float model, which gives it plain ones."
)


class Fused(Collection):
    _has_engine = True
    _storage = StorageConfig()  # As declared. A plan may say otherwise.

    def fused_optimizer(self) -> FusedOptimizer:
        """The tables' optimizer, for schedulers, checkpoints and deferred updates."""
        return self._optimizer

    def optimizer_type(self) -> OptimizerType:
        return self._optimizer_type

    def optimizer_kwargs(self) -> dict[str, Any]:
        return dict(self._optimizer_kwargs)

    def kernel_backend(self) -> str:
        """The back end in use: "numba", "triton" or "reference"."""
        return self.engine.store.bind().shards.backend.name

    def cache_counters(self) -> dict[str, dict[str, float]]:
        """For each table of which this rank caches rows, what its caches have done so far."""
        found = {}
        for config, weight in zip(self.configs, self.table_weights(), strict=True):
            stores = [store_of(piece) for piece, _ in pieces_of(weight)]
            if caches := [store.counters() for store in stores if store and store.cache_size]:
                total = sum(caches, Counter())
                rate = total["hits"] / max(total["hits"] + total["misses"], 1)
                found[config.name] = {name: total[name] for name in COUNTERS} | {"hit_rate": rate}
        return found

    def reset_parameters(self) -> None:
        """Draw new initial values. Sharded, it is collective, and follows rank 0's generator."""
        store = self.engine.store if hasattr(self, "engine") else None
        if not isinstance(store, ShardedStore):
            super().reset_parameters()
            return
        store.ranks.meet("reset_parameters()")
        self._seed = store.ranks.gather(weights.draw_seed())[0]
        initialise_shards(store.ranks, self.configs, self.table_weights(), self._seed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()  # A copy has tables of its own.

    def __prepare_scriptable__(self) -> Collection:
        if hasattr(self, "id_maps"):
            return super().__prepare_scriptable__()
        raise TypeError(_NO_GRAPH)

    def _check_wrappers(self) -> None:
        check_running_wrapper()  # The store notices FSDP when it binds.

    def _apply_to_children(self, fn: Any, recurse: bool) -> None:
        held = [piece for weight in self.table_weights() for piece, _ in pieces_of(weight)]
        if not held or not (held[0].is_meta or any(map(store_of, held))):
            return super()._apply_to_children(fn, recurse)
        samples = [piece.new_empty(0) for piece in held]
        changed = list(map(fn, samples))
        if held[0].is_meta and self._storage.is_offloaded(changed[0].device.type):
            shapes = [(tuple(w.shape), new.dtype) for w, new in zip(held, changed, strict=True)]
            made = weights.allocate_whole(shapes, changed[0].device, [self._storage] * len(held))
            for table, old, new in zip(
                self._tables().values(), self.table_weights(), made, strict=True
            ):
                table.weight = torch.nn.Parameter(new, old.requires_grad)
        elif held[0].is_meta:
            return super()._apply_to_children(fn, recurse)
        elif any(new is not old for new, old in zip(changed, samples, strict=True)):
            raise TypeError(
                "offloaded tables cannot be moved or converted. Build the collection with the "
                "device and data_type that you want, and load this one's state_dict into it."
            )
        for child in self.children():
            if child is not self._tables():
                torch_compat.convert_tensors(child, fn, recurse=True)

    def _start(
        self,
        optimizer_type: OptimizerType,
        optimizer_kwargs: Mapping[str, Any],
        device: Device,
        storage: StorageConfig,
        backend: BackendName,
        plain: Collection | None = None,
    ) -> None:
        """Allocate the tables, as copies of those of `plain` or with initial values."""
        optimizer = choose_optimizer(optimizer_type, optimizer_kwargs)
        place, self._storage = resolve_device(device), storage
        if plain is None:
            self._allocate(weights.weight_shapes(self.configs), place)
            self.reset_parameters()
        else:
            self._copy_tables(plain, place)
        store = TableStore(self.configs, self._tables(), optimizer, backend)
        if plain is not None:
            set_optimizers(store, optimizers_of(plain))
        self._attach(Engine(store, getattr(self, "_is_weighted", False), self._skips))
        self._optimizer_type, self._optimizer_kwargs = optimizer_type, dict(optimizer_kwargs)
        if place.type != "meta":
            store.bind()

    def _attach(self, engine: Engine) -> None:
        self.engine, self._optimizer = engine, FusedOptimizer(engine.store)
        engine.store.is_read_only = self._is_read_only
        self._connect()

    def _connect(self) -> None:
        self._handle, store = new_handle(self), self.engine.store
        if not self._is_read_only:
            watch_loss_scalers()
        for weight in self.table_weights():
            if isinstance(weight, Sharded) and isinstance(store, ShardedStore):
                weight.ranks = store.ranks

    def _allocate(self, shapes: Sequence[weights.Shape], device: torch.device) -> None:
        self._hold(weights.allocate_whole(shapes, device, [self._storage] * len(shapes)))

    def _copy_tables(self, plain: Collection, device: torch.device) -> None:
        sources = plain.table_weights()
        self._allocate([(tuple(w.shape), w.dtype) for w in sources], device)
        self._seed = plain._seed
        for config, source, weight in zip(self.configs, sources, self.table_weights(), strict=True):
            if source.is_meta:
                weights.initialise(config, weight, self._seed)
            else:
                weight.detach().copy_(source.detach())
            weight.requires_grad_(source.requires_grad)
        self.train(plain.training)

    def _run(self, stage: Any, features: KeyedJaggedTensor) -> Any:
        if torch.compiler.is_compiling():
            if is_exporting():
                raise TypeError(_NO_GRAPH)
            stage = torch.compiler.disable(stage)
        elif torch.jit.is_tracing():
            raise TypeError(_NO_GRAPH)
        output, skipped = stage(features)
        self._count_skipped(skipped)
        return output


class PooledOnEngine(PooledCollection, Fused):
    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """A [batch, sum of dims] tensor with a key for each feature, in declared order."""
        return self._through_maps(self._look_up, features)

    def _look_up(self, features: KeyedJaggedTensor) -> KeyedTensor:
        if torch.compiler.is_dynamo_compiling() and self._fits_in_a_graph(features):
            pooled = pool_in_graph(self, features)
        else:
            pooled = self._run(self.engine.pool, features)
        return self._keyed(pooled)

    def _fits_in_a_graph(self, features: KeyedJaggedTensor) -> bool:
        is_alone = type(self.engine) is Engine and not is_exporting()
        has_one_stride = not features.variable_stride_per_key()
        return is_alone and has_one_stride and features.inverse_indices_or_none() is None


class SequenceOnEngine(SequenceCollection, Fused):
    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """For each feature, a jagged tensor of its lengths with [ids, dim] values."""
        return self._through_maps(self._look_up, features)

    def _look_up(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        return self._by_name(features, self._run(self.engine.gather, features))


class FusedEmbeddingBagCollection(PooledOnEngine):
    """An EmbeddingBagCollection whose tables `optimizer_type` updates when backward() ends.

    Only the rows of the batch are touched, and no gradient of a table's size is made.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        optimizer_type: OptimizerType,
        optimizer_kwargs: Mapping[str, Any],
        is_weighted: bool = False,
        device: Device = None,
        location: EmbeddingLocation | None = None,
        *,
        out_of_range: OutOfRange = "raise",
        backend: BackendName = "auto",
        cache_params: CacheParams | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(tables, is_weighted, out_of_range)
        storage = StorageConfig.of(location, cache_params, offload_dir)
        self._start(optimizer_type, optimizer_kwargs, device, storage, backend)


class FusedEmbeddingCollection(SequenceOnEngine):
    """An EmbeddingCollection whose tables `optimizer_type` updates when backward() ends."""

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        optimizer_type: OptimizerType,
        optimizer_kwargs: Mapping[str, Any],
        device: Device = None,
        need_indices: bool = False,
        location: EmbeddingLocation | None = None,
        *,
        out_of_range: OutOfRange = "raise",
        backend: BackendName = "auto",
        cache_params: CacheParams | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(tables, need_indices, out_of_range)
        storage = StorageConfig.of(location, cache_params, offload_dir)
        self._start(optimizer_type, optimizer_kwargs, device, storage, backend)


def optimizers_of(collection: Collection) -> list[OptimizerChoice | None]:
    """Each table's, if it has been given one. Tables that share one have the same object."""
    if isinstance(collection, Fused):
        store = collection.engine.store
        return [store.optimizers[i] for i in store.optimizer_of]
    applied = [optimizer_applied_to(weight) for weight in collection.table_weights()]
    chosen = {key: choose_optimizer(*a) for key, a in {id(a): a for a in applied if a}.items()}
    return [chosen.get(id(one)) for one in applied]


def residence_of(collection: Collection) -> StorageConfig:
    return collection._storage if isinstance(collection, Fused) else StorageConfig()


def set_optimizers(store: TableStore, optimizers: Sequence[OptimizerChoice | None]) -> None:
    """Give the tables copies of these. Where there is None, a table keeps what it has."""
    groups: dict[int, tuple[OptimizerChoice, list[int]]] = {}
    for table, optimizer in enumerate(optimizers):
        if optimizer is not None:
            groups.setdefault(id(optimizer), (optimizer, []))[1].append(table)
    for (family, options), tables in groups.values():
        store.set_optimizer(tables, OptimizerChoice(family, {**options, "params": []}))

"""From a sharded model to an ordinary one."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.comm.communicator import Communicator
from jagrec.distributed.model_parallel import DistributedModelParallel, ranks_of
from jagrec.engine.engine import Engine
from jagrec.modules.collection import Collection, PooledCollection, SequenceCollection
from jagrec.modules.fused import Fused, optimizers_of, set_optimizers
from jagrec.modules.fusing import check_replaceable, shell_of
from jagrec.modules.id_maps import ManagedCollisionCollection, id_maps_in
from jagrec.modules.plain import EmbeddingBagCollection, EmbeddingCollection
from jagrec.optim.fused import gather_sharded
from jagrec.optim.in_backward import copy_optimizer
from jagrec.tables import weights
from jagrec.tables.offload.sparse import put_rows, restart
from jagrec.tables.offload.store import Initial
from jagrec.tables.offload.tensor import Offloaded
from jagrec.tables.sharded import Origin, Sharded, pieces_of, runs_of
from jagrec.tables.store import TableStore


def unshard(model: nn.Module, *, plain: bool = False) -> nn.Module:
    """A copy of a sharded model for one process, with whole tables and id maps.

    It is collective, and every rank gets a copy. `model` is left as it is. The copy has no
    DistributedModelParallel around it, and can be saved, quantized, trained or sharded again.

    Args:
        model: A sharded model. One that is not sharded is copied in the same way.
        plain: Whether to make the collections plain ones, which can be scripted and exported.
            Otherwise they are fused, and have their optimizers and those optimizers' state.
            Quantized collections stay quantized.

    Example:
        >>> whole = jagrec.unshard(model)
        >>> if torch.distributed.get_rank() == 0:
        ...     torch.save(whole.state_dict(), "weights.pt")
    """
    ranks = ranks_of(model)
    collections = [module for module in model.modules() if isinstance(module, Fused)]
    with ranks.together("unshard()"):
        check_replaceable(model, collections)
    ranks.agree({"plain": plain})
    copies: dict[int, Any] = {}  # What deepcopy takes in the place of each object.
    for maps in id_maps_in(model).values():
        _gather_id_maps(maps, copy.deepcopy(maps, copies))
    for collection in collections:
        whole = copies[id(collection)] = _gather_collection(collection, plain)
        if hasattr(collection, "id_maps"):
            whole.id_maps = copies[id(collection.id_maps)]
    for module in model.modules():
        if isinstance(module, DistributedModelParallel):
            copies[id(module)] = copy.deepcopy(module.module, copies)
    result = copy.deepcopy(model, copies)
    for parameter in model.parameters():
        if id(parameter) in copies:
            copy_optimizer(parameter, copies[id(parameter)])
    return result


def _gather_id_maps(sharded: ManagedCollisionCollection, whole: ManagedCollisionCollection) -> None:
    """`whole` starts as a copy of this rank's part."""
    state = gather_sharded(sharded._ranks, sharded.state_dict())
    whole._ranks = Communicator.alone()
    for id_map in whole._maps().values():
        id_map._held, id_map._ranks = range(id_map._buckets), None
        id_map._allocate(id_map.device)
    whole.load_state_dict(state)


def _gather_collection(source: Fused, plain: bool) -> Collection:
    ranks, store = ranks_of(source), source.engine.store
    is_plain = plain and not source._is_read_only
    with ranks.together("allocating whole tables"):
        whole = _empty_plain(source) if is_plain else _empty_fused(source)
    for old, new in zip(source.table_weights(), whole.table_weights(), strict=True):
        _collect(ranks, old.detach(), new.detach())
    if isinstance(whole, Fused):
        whole.engine.store.steps.copy_(store.steps)
        for old_state, new_state in zip(store.state(), whole.engine.store.state(), strict=True):
            for slot in new_state:
                _collect(ranks, old_state[slot], new_state[slot])
    for old, new in zip(source.table_weights(), whole.table_weights(), strict=True):
        new.requires_grad_(old.requires_grad)
    whole._seed, whole._output_dtype = source._seed, source._output_dtype
    return whole.train(source.training)


def _empty_fused(source: Fused) -> Fused:
    before = source.engine.store
    whole = shell_of(source, source.optimizer_type(), source.optimizer_kwargs())
    whole._storage = source._storage
    whole._allocate([(tuple(w.shape), w.dtype) for w in source.table_weights()], source.device)
    # A frozen table has state only if it was trained before.
    for weight, state in zip(whole.table_weights(), before.state(), strict=True):
        weight.requires_grad_(bool(state))
    store = TableStore(whole.configs, whole._tables(), before.optimizers[0], before._backend_name)
    set_optimizers(store, optimizers_of(source))
    store.deferred = before.deferred
    store.state()
    whole._attach(Engine(store, source.engine._weighted, source._skips))
    return whole


def _empty_plain(source: Fused) -> Collection:
    options: dict[str, Any] = {"device": "meta"}
    options["out_of_range"] = "skip" if source._skips else "raise"
    whole: Collection
    with torch.random.fork_rng(devices=[]):  # It draws a seed that it will not use.
        if isinstance(source, PooledCollection):
            whole = EmbeddingBagCollection(source.configs, source.is_weighted(), **options)
        else:
            assert isinstance(source, SequenceCollection)
            indices = source.need_indices()
            whole = EmbeddingCollection(source.configs, need_indices=indices, **options)
    shapes = [(tuple(weight.shape), weight.dtype) for weight in source.table_weights()]
    whole._hold(weights.allocate(shapes, source.device))
    return whole


class _Shard(NamedTuple):
    origin: Origin
    shape: torch.Size
    # Of an offloaded shard: the only rows that travel, and the values of the others.
    touched: np.ndarray | None = None
    initial: Initial | None = None


def _collect(ranks: Communicator, source: Tensor, target: Tensor) -> None:
    """Give `target` all shards of `source`, a block of rows at a time."""
    if not isinstance(source, Sharded):
        target.copy_(source)
        return
    by_rank: list[list[_Shard]] = ranks.gather([_shard(*pair) for pair in pieces_of(source)])
    if initial := next((shard.initial for shards in by_rank for shard in shards), None):
        restart(target, initial)  # The shards of a table have the same.
    for owner, shards in enumerate(by_rank):
        for i, ((row, *column), (height, *width), touched, _) in enumerate(shards):
            for rows in runs_of(np.arange(height) if touched is None else touched, target):
                if owner == ranks.rank:
                    block = source.pieces[i][torch.from_numpy(rows)].cpu()
                else:
                    block = torch.empty(len(rows), *width, dtype=source.dtype, device="cpu")
                ranks.broadcast(block, owner)
                put_rows(target, (0, 0), rows + row, block, sum(column))


def _shard(piece: Tensor, origin: Origin) -> _Shard:
    if isinstance(piece, Offloaded):
        return _Shard(origin, piece.shape, piece.touched_rows(), piece.array.initial)
    return _Shard(origin, piece.shape)

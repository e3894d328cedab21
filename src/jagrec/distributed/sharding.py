"""Turn a collection into a fused one that holds only this rank's shards."""

from collections.abc import Sequence
from typing import Any

import torch

from jagrec.comm.communicator import Communicator
from jagrec.engine.engine import Engine
from jagrec.engine.sharded.backward import Backward
from jagrec.engine.sharded.dispatch import Codecs
from jagrec.engine.sharded.engine import ShardedEngine
from jagrec.engine.sharded.moving import initialise_shards, spread
from jagrec.engine.sharded.store import ShardedStore, allocate_shards, stores_of_shards
from jagrec.modules.collection import Collection
from jagrec.modules.fused import Fused, optimizers_of, residence_of, set_optimizers
from jagrec.modules.fusing import shell_of
from jagrec.planning.grids import Grid, Hosts
from jagrec.tables import weights
from jagrec.tables.offload.config import StorageConfig
from jagrec.tables.optimizers import choose_optimizer
from jagrec.tables.store import TableStore


def describe(collection: Collection) -> dict[str, Any]:
    """What the ranks have to agree on."""
    found = zip(
        collection.configs, collection.table_weights(), optimizers_of(collection), strict=True
    )
    metadata: dict[str, Any] = {
        "the order of the tables": [config.name for config in collection.configs],
        "is_weighted": getattr(collection, "_is_weighted", None),
    }
    for config, weight, optimizer in found:
        metadata[f"table '{config.name}'"] = {
            **vars(config),
            "init_fn": config.init_fn is not None,
            "dtype": weight.dtype,
            "requires_grad": weight.requires_grad,
        }
        options = optimizer and {k: v for k, v in optimizer.options.items() if k != "params"}
        metadata[f"the optimizer of table '{config.name}'"] = optimizer and (
            optimizer.family,
            options,
        )
    return metadata


def shard(
    collection: Collection,
    name: str,
    grids: Sequence[Grid],
    storages: Sequence[StorageConfig],
    hosts: Hosts,
    codecs: Codecs,
    backward: Backward,
    device: torch.device,
) -> Fused:
    """Collective. On one rank the result is an ordinary fused collection."""
    ranks, configs, sources = backward.ranks, collection.configs, collection.table_weights()
    default: tuple[Any, Any] = torch.optim.SGD, {"lr": 0.01}
    before = None
    if isinstance(collection, Fused):
        default = collection.optimizer_type(), collection.optimizer_kwargs()
        before = collection.engine.store
    fused = shell_of(collection, *default)
    fused._storage = residence_of(collection)
    with ranks.together(f"allocating {name}"):
        shapes = [(tuple(source.shape), source.dtype) for source in sources]
        arguments: tuple[Any, Any] = (
            choose_optimizer(*default),
            before._backend_name if before else "auto",
        )
        if ranks.size == 1:
            fused._hold(weights.allocate_whole(shapes, device, storages))
            store = TableStore(configs, fused._tables(), *arguments)
        else:
            stores = stores_of_shards(storages, grids, ranks, device)
            fused._hold(allocate_shards(shapes, grids, ranks, device, stores))
            store = ShardedStore(configs, fused._tables(), *arguments, grids=grids, ranks=ranks)
        for source, weight in zip(sources, fused.table_weights(), strict=True):
            weight.requires_grad_(source.requires_grad)
        set_optimizers(store, optimizers_of(collection))
        store.deferred = before is not None and before.deferred
        store.bind()
    fused._seed = _fill(ranks, store, collection, before)

    weighted, skips = fused.engine._weighted, collection._skips
    if isinstance(store, ShardedStore):
        fused._attach(ShardedEngine(store, weighted, skips, name, hosts, codecs, backward))
    else:
        fused._attach(Engine(store, weighted, skips))
    return fused.train(collection.training)


def _fill(
    ranks: Communicator, store: TableStore, collection: Collection, before: TableStore | None
) -> int:
    """Weights and state are those of the first rank that has any. Returns rank 0's seed."""
    sources = collection.table_weights()
    everyone = ranks.gather((collection._seed, [not source.is_meta for source in sources]))
    seed, states = everyone[0][0], store.state()
    old_states = before.state() if before else []
    for t, (config, weight) in enumerate(zip(store.configs, store.weights(), strict=True)):
        holder = next((rank for rank, (_, has) in enumerate(everyone) if has[t]), None)
        if holder is None:
            initialise_shards(ranks, [config], [weight], seed)
            continue
        spread(ranks, holder, sources[t].detach(), weight)
        if before is not None:
            spread(ranks, holder, before.steps[t : t + 1], store.steps[t : t + 1])
            for slot, tensor in states[t].items():
                spread(ranks, holder, old_states[t].get(slot), tensor)
    return seed

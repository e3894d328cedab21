"""Replace a model's collections with quantized ones, a block of rows at a time."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from jagrec.comm.communicator import Communicator
from jagrec.distributed.model_parallel import DistributedModelParallel
from jagrec.distributed.planner import collections_of
from jagrec.engine.sharded.engine import ShardedEngine
from jagrec.engine.sharded.moving import geometry_of, stream_rows
from jagrec.engine.sharded.store import ShardedStore, allocate_shards
from jagrec.modules.collection import Collection
from jagrec.modules.fusing import check_replaceable, quantized_shell_of, replace_collections
from jagrec.modules.quantized import Quantized
from jagrec.planning.grids import Grid, even_grid
from jagrec.planning.placement import Placement
from jagrec.support.errors import InputError, suggest
from jagrec.tables import weights
from jagrec.tables.configs import BITS, DataType, TableConfig
from jagrec.tables.offload.config import StorageConfig
from jagrec.tables.offload.tensor import plain
from jagrec.tables.quantized import data_type_for, encode
from jagrec.tables.sharded import copy_overlap, pieces_of, row_blocks

Model = TypeVar("Model", bound=nn.Module)
Dtype = torch.dtype | DataType


def quantize_inference_model(
    model: Model,
    quantization_mapping: None = None,
    per_table_weight_dtype: Mapping[str, Dtype] | None = None,
    fp_weight_dtype: torch.dtype = torch.int8,
    quantization_dtype: Dtype = torch.int8,
    output_dtype: torch.dtype = torch.float32,
) -> Model:
    """Replace the model's plain, fused or sharded collections, and return the model.

    A model that is itself a collection is left as it is, and its quantized copy is returned. If a
    table is refused, nothing changes. Sharded, it is collective, and the tables stay sharded.
    """
    if quantization_mapping is not None or fp_weight_dtype is not torch.int8:
        raise ValueError(
            "quantization_mapping and fp_weight_dtype are not supported. All collections are "
            "quantized, to quantization_dtype or per_table_weight_dtype."
        )
    collections = list(collections_of(model).values())
    if not collections:
        raise ValueError(f"the {type(model).__name__} has no embedding collection to quantize.")
    check_replaceable(model, collections)
    names = dict.fromkeys(config.name for c in collections for config in c.configs)
    chosen = dict.fromkeys(names, data_type_for(quantization_dtype))
    for name, dtype in (per_table_weight_dtype or {}).items():
        if name not in names:
            raise ValueError(f"there is no table '{name}'. {suggest(name, names)}")
        chosen[name] = data_type_for(dtype)

    filled = {c: _filled(c, chosen, output_dtype) for c in collections}
    is_copied = isinstance(model, Collection)
    for source, (target, grids) in filled.items():
        _attach(source, target, grids, replaces=not is_copied)
    model = replace_collections(model, collections, lambda source: filled[source][0])
    if is_copied and hasattr(model, "id_maps"):
        model.id_maps = copy.deepcopy(model.id_maps)
    for wrapper in model.modules():
        if isinstance(wrapper, DistributedModelParallel):
            _update_plan(wrapper)
            wrapper._gather_optimizers()
    return model


@torch.no_grad()
def _filled(
    source: Collection, chosen: Mapping[str, DataType], output_dtype: torch.dtype
) -> tuple[Quantized, list[Grid]]:
    """The new collection with its rows; and their grids, if it is sharded."""
    configs = [replace(config, data_type=chosen[config.name]) for config in source.configs]
    target, shapes = (
        quantized_shell_of(source, configs, output_dtype),
        weights.weight_shapes(configs),
    )
    engine, ranks, grids = getattr(source, "engine", None), Communicator.alone(), []
    if isinstance(engine, ShardedEngine):
        ranks = engine.store.ranks
        ranks.meet("quantize_inference_model()")
        ranks.agree({f"the dtype of table '{c.name}'": c.data_type for c in configs})
        grids = list(map(_of_whole_rows, configs, engine.store.grids))
    with ranks.together("allocating quantized tables"):
        place = source.device
        held = allocate_shards(shapes, grids, ranks, place) if grids else None
        target._hold(held or weights.allocate(shapes, place))
    tables = zip(
        source.configs, configs, source.table_weights(), target.table_weights(), strict=True
    )
    for t, (old, new, rows, stored) in enumerate(tables):
        if old.data_type in BITS and old.data_type is not new.data_type:
            raise InputError(
                f"table '{old.name}' is {old.data_type.value} already, and what rounding "
                f"took is gone. Make {new.data_type.value} from the float weights."
            )
        if old.data_type in BITS:
            stored.detach().copy_(rows.detach())
        elif isinstance(engine, ShardedEngine) and grids[t] != engine.store.grids[t]:
            _encode_through_rank_0(new, rows.detach(), stored.detach(), ranks)
        elif not rows.is_meta:
            with ranks.together(f"quantizing table '{new.name}'"):
                _encode_in_place(new, rows, stored)
    return target.train(source.training), grids


def _of_whole_rows(config: TableConfig, grid: Grid) -> Grid:
    """A row's codes share a scale, so a table that was cut by columns is now cut by rows."""
    if config.data_type not in BITS or len(grid.column_cuts) == 2:
        return grid
    holders = sorted({rank for row in grid.ranks for rank in row})
    return even_grid(config.num_embeddings, config.embedding_dim, [[rank] for rank in holders])


def _encode_in_place(config: TableConfig, rows: Tensor, stored: Tensor) -> None:
    """Both are cut alike."""
    for (piece, at), (target, _) in zip(pieces_of(rows), pieces_of(stored), strict=True):
        for (first, _), (count, _) in row_blocks(piece):
            target[first : first + count] = encode(
                config, plain(piece[first:][:count]), at[0] + first
            )


def _encode_through_rank_0(
    config: TableConfig, rows: Tensor, stored: Tensor, ranks: Communicator
) -> None:
    blocks = stream_rows(ranks, rows, geometry_of(ranks, [rows])[0], yields_everywhere=True)
    for (origin, (count, _)), block in zip(row_blocks(rows), blocks, strict=True):
        encoded = torch.empty(count, stored.size(1), dtype=stored.dtype, device=stored.device)
        with ranks.together(f"quantizing table '{config.name}'"):
            if ranks.rank == 0:
                encoded = encode(config, block, origin[0])
        ranks.broadcast(encoded, 0)
        for piece, at in pieces_of(stored):
            copy_overlap(piece, at, encoded, origin)


def _attach(source: Collection, target: Quantized, grids: list[Grid], replaces: bool) -> None:
    old: Any = getattr(source, "engine", None)
    backend: Any = old.store._backend_name if old else "auto"
    if not grids:
        target._attach_whole(backend)
        return
    unused = target.engine.store.optimizers[0]
    store = ShardedStore(target.configs, target._tables(), unused, backend, grids, old.store.ranks)
    surroundings = old.name, old.hosts, old._codecs, old._backward
    target._attach(ShardedEngine(store, old._weighted, old._skip, *surroundings))
    if replaces:
        old._backward.engines.remove(old)  # Or it would keep the float tables alive.


def _update_plan(wrapper: DistributedModelParallel) -> None:
    plan = wrapper._plan = copy.deepcopy(wrapper.plan)
    for path, collection in collections_of(wrapper.module).items():
        engine: Any = collection.engine
        for t, config in enumerate(collection.configs):
            hosts, places = getattr(engine, "hosts", None), plan.plan[path]
            places[config.name] = places[config.name].living(StorageConfig())
            if hosts and plan.plan[path][config.name].grid(config, hosts) != engine.store.grids[t]:
                holders = [rank for (rank,) in engine.store.grids[t].ranks]
                plan.plan[path][config.name] = Placement("row_wise", holders)

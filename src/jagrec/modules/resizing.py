"""Change the number of rows of a table and its optimizer state. New rows are zeros."""

from dataclasses import replace

import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.engine.sharded.moving import geometry_of, stream_rows
from jagrec.engine.sharded.store import ShardedStore, allocate_shards, stores_of_shards
from jagrec.kernels import packed
from jagrec.kernels.growable import with_rows
from jagrec.modules.collection import Collection
from jagrec.modules.fused import Fused
from jagrec.planning.grids import Grid, even_cuts
from jagrec.tables.configs import BITS, TableConfig, list_table_features, stored_width
from jagrec.tables.offload.config import StorageConfig
from jagrec.tables.offload.tensor import Offloaded, store_of
from jagrec.tables.sharded import Origin, Sharded, copy_overlap, phantom, pieces_of, row_blocks
from jagrec.tables.weights import allocate, new_store


@torch.no_grad()
def resize_table(collection: Collection, table: int, rows: int, keeps_cuts: bool = False) -> None:
    """Collective if the collection is sharded. Row shards keep their shares of the table.

    Args:
        keeps_cuts: Give all new rows to the last row shard, since gradients are on their way.
    """
    config, weight = collection.configs[table], collection.table_weights()[table]
    store = collection.engine.store if isinstance(collection, Fused) else None
    state = store.state()[table] if store and not weight.is_meta else {}
    comm, grid, before = Communicator.single_process(), None, len(weight)
    if isinstance(store, ShardedStore):
        comm, grid = store.group, _resized(store.grids[table], rows, keeps_cuts)
        store.grids = [grid if t == table else old for t, old in enumerate(store.grids)]
    with torch.inference_mode(False):
        old = [weight.detach(), *state.values()]
        new = _grown(comm, old, rows, grid)
    gradient, weight.grad = weight.grad, None
    # The parameter stays the object that optimizers hold. A subclass's own setter keeps the shape.
    Tensor.data.__set__(weight, new[0])  # type: ignore[attr-defined]
    vars(weight).update(vars(new[0]))
    if gradient is not None and gradient.is_sparse and rows >= before:
        weight.grad = gradient.sparse_resize_(weight.shape, 1, 1)
    if config.data_type in BITS and rows > before and not weight.is_meta:
        for piece, (first, _) in pieces_of(weight):
            piece[max(before - first, 0) :] = blank_row(config, weight.dtype).to(piece.device)
    config.num_embeddings = vars(collection.table_modules()[config.name])["num_embeddings"] = rows
    collection.table_features = list_table_features(collection.configs)
    if isinstance(collection, Fused) and store:
        store.replace_state(table, dict(zip(state, new[1:], strict=True)))
        collection.engine.follow_resizing()
        collection.sharding = getattr(collection.engine, "sharding", None)
        if store.changes is not None:
            store.changes.resize([one.num_embeddings for one in collection.configs])


def blank_row(config: TableConfig, dtype: torch.dtype) -> Tensor:
    """Return [1, width]: a row of zeros as it is stored."""
    if config.data_type in BITS:
        return packed.pack(
            torch.zeros(1, config.embedding_dim, device="cpu"), BITS[config.data_type]
        )
    return torch.zeros(1, stored_width(config), dtype=dtype, device="cpu")


def _resized(grid: Grid, rows: int, keeps_cuts: bool) -> Grid:
    *cuts, before = grid.row_cuts
    if rows < len(cuts):
        raise ValueError(f"a table of {rows} rows cannot have {len(cuts)} row shards.")
    if rows < before:
        return replace(grid, row_cuts=even_cuts(rows, len(cuts)))
    return replace(grid, row_cuts=(*(c if keeps_cuts else c * rows // before for c in cuts), rows))


def _grown(comm: Communicator, old: list[Tensor], rows: int, grid: Grid | None) -> list[Tensor]:
    weight = old[0]
    if weight.is_meta:
        return [weight.new_empty(rows, weight.size(1))]
    storage = next((s.storage for piece, _ in pieces_of(weight) if (s := store_of(piece))), None)
    is_fresh = storage is not None and rows < len(weight)  # An offloaded shard cannot shrink.
    with comm.fail_together("growing a table"):
        if storage and is_fresh:
            new = _offloaded_like(old, rows, storage, grid, comm)
        else:
            new = [_over_the_same_memory(tensor, rows, grid, comm) for tensor in old]
    is_cut_anew = (
        isinstance(weight, Sharded) and grid and grid.row_cuts[:-1] != weight.grid.row_cuts[:-1]
    )
    if any(comm.all_gather_object(bool(is_fresh or is_cut_anew))):
        for source, target in zip(old, new, strict=True):
            _move_rows(comm, source, target)
    return new


def _offloaded_like(
    old: list[Tensor], rows: int, storage: StorageConfig, grid: Grid | None, comm: Communicator
) -> list[Tensor]:
    shapes, device = [((rows, *one.shape[1:]), one.dtype) for one in old], old[0].device
    if grid is None:
        return allocate(shapes, device, [new_store(storage, rows, device)] * len(old))
    stores = stores_of_shards([storage], [grid], comm, device)
    return [allocate_shards([shape], [grid], comm, device, stores)[0] for shape in shapes]


def _over_the_same_memory(old: Tensor, rows: int, grid: Grid | None, comm: Communicator) -> Tensor:
    if not isinstance(old, Sharded) or grid is None:
        return _piece_with_rows(old, rows, (0, 0))
    mine = [(i, j) for i, j, rank in grid.shards(comm.size) if rank == comm.rank]
    pieces = [
        _piece_with_rows(piece, grid.shape(*at)[0], grid.origin(*at))
        for piece, at in zip(old.pieces, mine, strict=True)
    ]
    whole = phantom((rows, *old.shape[1:]), old.dtype, old.device)
    new = Sharded(whole, pieces, [grid.origin(*at)[: old.dim()] for at in mine])
    new.ranks, new.grid = comm, grid
    return new


def _piece_with_rows(piece: Tensor, rows: int, origin: Origin) -> Tensor:
    if not isinstance(piece, Offloaded):
        return with_rows(piece, rows)
    store = piece.array.store
    if (store.height, store.origin) != (rows, origin):  # The weights and their state share it.
        store.grow(rows, origin)
    return Offloaded(piece.array, piece.dims)


def _move_rows(comm: Communicator, old: Tensor, new: Tensor) -> None:
    """A shard's first row only rises, so in ascending order no unread row is overwritten."""
    blocks = stream_rows(comm, old, geometry_of(comm, [old])[0], to_all=True)
    for (origin, _), block in zip(row_blocks(old), blocks, strict=True):
        for piece, at in pieces_of(new):
            copy_overlap(piece, at, block, origin)
    for (piece, (first, *_)), (before, _) in zip(pieces_of(new), pieces_of(old), strict=True):
        piece[max(len(old) - first, 0) : len(before)] = 0

"""Change the number of rows of a table and its optimizer state. New rows are zeros."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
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
from jagrec.tables.sharded import Sharded, copy_overlap, phantom, pieces_of, row_blocks
from jagrec.tables.weights import allocate, new_store


@torch.no_grad()
def resize_table(
    collection: Collection, table: int, rows: int, cuts: tuple[int, ...] | None = None
) -> None:
    """Collective if the collection is sharded. If memory or disk lacks, no row has changed.

    Args:
        cuts: The bounds of its row shards. By default they keep their shares of the table.
    """
    config, weight = collection.configs[table], collection.table_weights()[table]
    store = collection.engine.store if isinstance(collection, Fused) else None
    state = store.state()[table] if store and not weight.is_meta else {}
    comm, grid, before = Communicator.single_process(), None, len(weight)
    if isinstance(store, ShardedStore):
        comm, grid = store.group, store.grids[table]
        grid = replace(grid, row_cuts=cuts or _scaled(grid.row_cuts, rows))
    with torch.inference_mode(False):
        old = [weight.detach(), *state.values()]
        new = _resized(comm, old, rows, grid)
    if isinstance(store, ShardedStore) and grid:
        store.grids = [grid if t == table else own for t, own in enumerate(store.grids)]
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


def row_cuts_of(tensor: Tensor) -> tuple[int, ...] | None:
    return tuple(tensor.grid.row_cuts) if isinstance(tensor, Sharded) and tensor.grid else None


def _scaled(cuts: Sequence[int], rows: int) -> tuple[int, ...]:
    if rows < (shards := len(cuts) - 1):
        raise ValueError(f"a table of {rows} rows cannot have {shards} row shards.")
    return even_cuts(rows, shards) if rows < cuts[-1] else tuple(c * rows // cuts[-1] for c in cuts)


def _resized(comm: Communicator, old: list[Tensor], rows: int, grid: Grid | None) -> list[Tensor]:
    """Return the weights and their state. All that can fail comes before a row is moved."""
    weight = old[0]
    if weight.is_meta:
        return [weight.new_empty(rows, weight.size(1))]
    before = row_cuts_of(weight) or (0, len(weight))
    after = grid.row_cuts if grid and isinstance(weight, Sharded) else (0, rows)
    is_in_place = bool((np.diff(after) >= np.diff(before)).all())
    moves = not is_in_place or tuple(after[:-1]) != before[:-1]
    with comm.fail_together("resizing a table"):
        if is_in_place:
            new = [_over_the_same_memory(tensor, rows, grid, comm) for tensor in old]
        else:
            new = _allocated_like(old, rows, grid, comm)
        stores = [(store, at) for piece, at in pieces_of(new[0]) if (store := store_of(piece))]
        for store, (first, _) in stores if moves else ():
            store.reserve(max(len(weight) - first, 0))
    for store, origin in stores:
        store.origin = origin
    for source, target in zip(old, new, strict=True) if moves else ():
        _move_rows(comm, source, target)
    return new


def _allocated_like(
    old: list[Tensor], rows: int, grid: Grid | None, comm: Communicator
) -> list[Tensor]:
    shapes, device = [((rows, *one.shape[1:]), one.dtype) for one in old], old[0].device
    held = (store.storage for piece, _ in pieces_of(old[0]) if (store := store_of(piece)))
    storage = next(held, StorageConfig())
    if grid is None:
        return allocate(shapes, device, [new_store(storage, rows, device)] * len(old))
    stores = stores_of_shards([storage], [grid], comm, device)
    return [allocate_shards([shape], [grid], comm, device, stores)[0] for shape in shapes]


def _over_the_same_memory(old: Tensor, rows: int, grid: Grid | None, comm: Communicator) -> Tensor:
    if not isinstance(old, Sharded) or grid is None:
        return _piece_with_rows(old, rows)
    mine = [(i, j) for i, j, rank in grid.shards(comm.size) if rank == comm.rank]
    pairs = zip(old.pieces, mine, strict=True)
    pieces = [_piece_with_rows(piece, grid.shape(*at)[0]) for piece, at in pairs]
    whole = phantom((rows, *old.shape[1:]), old.dtype, old.device)
    new = Sharded(whole, pieces, [grid.origin(*at)[: old.dim()] for at in mine])
    new.ranks, new.grid = comm, grid
    return new


def _piece_with_rows(piece: Tensor, rows: int) -> Tensor:
    if not isinstance(piece, Offloaded):
        return with_rows(piece, rows)
    array = piece.array
    array.store.grow(rows)
    window = None if array.store.height == rows else (range(rows), piece.spans[1])
    return Offloaded(array, piece.dims, window)


def _move_rows(comm: Communicator, old: Tensor, new: Tensor) -> None:
    """In place a shard's first row only rises, so ascending order overwrites no unread row."""
    blocks = stream_rows(comm, old, geometry_of(comm, [old])[0], to_all=True)
    for (origin, _), block in zip(row_blocks(old), blocks, strict=True):
        for piece, at in pieces_of(new):
            copy_overlap(piece, at, block, origin)
    for (piece, (first, *_)), (before, _) in zip(pieces_of(new), pieces_of(old), strict=True):
        piece[max(len(old) - first, 0) : len(before)] = 0

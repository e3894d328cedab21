"""Move tables between their whole form and their shards, a block of rows at a time."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.support.errors import PerformanceWarning
from jagrec.tables import weights
from jagrec.tables.configs import TableConfig
from jagrec.tables.offload.sparse import put_rows, restart
from jagrec.tables.offload.tensor import Offloaded, plain
from jagrec.tables.sharded import (
    Origin,
    Sharded,
    copy_overlap,
    pieces_of,
    row_blocks,
    runs_of,
    window,
)

Geometry = list[list[tuple[Origin, torch.Size]]]  # Of each rank's pieces.
_WORTH_A_WARNING = 1 << 30


def initialise_shards(
    ranks: Communicator, configs: Sequence[TableConfig], tables: Sequence[Tensor], seed: int
) -> None:
    """`seed` must be equal on all ranks."""
    for config, table in zip(configs, tables, strict=True):
        if config.init_fn is None:
            weights.initialise(config, table, seed)
            continue
        # An init_fn may depend on the whole shape, or copy a whole matrix in.
        whole = None
        with ranks.together(f"the init_fn of table '{config.name}'"):
            if ranks.rank == 0:
                if table.nbytes >= _WORTH_A_WARNING:
                    warnings.warn(
                        f"rank 0 has to hold all of table '{config.name}' to run its init_fn. "
                        "weight_init_min and weight_init_max need no such memory.",
                        PerformanceWarning,
                        stacklevel=1,
                    )
                whole = torch.zeros(table.shape, dtype=table.dtype, device="cpu")
                weights.initialise(config, whole, seed)
        spread(ranks, 0, whole, table)


@torch.no_grad()
def spread(ranks: Communicator, source: int, whole: Tensor | None, target: Tensor) -> None:
    """Give `target`, on every rank, its part of what `source` has in `whole`."""
    if ranks.gather(isinstance(whole, Offloaded))[source]:
        _spread_touched(ranks, source, whole if ranks.rank == source else None, target)
        return
    for origin, shape in row_blocks(target):
        block = torch.empty(shape, dtype=target.dtype, device="cpu")
        if ranks.rank == source:
            assert whole is not None
            copy_overlap(block, origin, whole, (0,) * whole.dim())
        ranks.broadcast(block, source)
        for piece, at in pieces_of(target):
            copy_overlap(piece, at, block, origin)


def _spread_touched(ranks: Communicator, source: int, whole: Any, target: Tensor) -> None:
    found = None if whole is None else (whole.array.initial, whole.touched_rows())
    initial, touched = ranks.gather(found)[source]
    restart(target, initial)
    for rows in runs_of(touched, target):
        block = torch.empty(len(rows), *target.shape[1:], dtype=target.dtype, device="cpu")
        ranks.broadcast(block if whole is None else block.copy_(whole[torch.tensor(rows)]), source)
        for piece, at in pieces_of(target):
            put_rows(piece, at, rows, block, 0)


def geometry_of(ranks: Communicator, tensors: Sequence[Tensor]) -> list[Geometry]:
    mine = [[(origin, piece.shape) for piece, origin in pieces_of(t)] for t in tensors]
    return [list(by_rank) for by_rank in zip(*ranks.gather(mine), strict=True)]


@torch.no_grad()
def gather_whole(ranks: Communicator, tensor: Sharded, geometry: Geometry) -> Tensor:
    """On every rank."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    for owner, pieces in enumerate(geometry):
        for i, (origin, shape) in enumerate(pieces):
            piece = (
                plain(tensor.pieces[i]).contiguous()
                if owner == ranks.rank
                else whole.new_empty(shape)
            )
            ranks.broadcast(piece, owner)
            copy_overlap(whole, (0,) * whole.dim(), piece, origin)
    return whole


def stream_rows(
    ranks: Communicator, tensor: Tensor, geometry: Geometry, yields_everywhere: bool = False
) -> Iterator[Tensor]:
    """Yields the whole's blocks of rows on rank 0. Every rank has to run it to its end.

    With `yields_everywhere`, the others get an empty block for each of a sharded tensor's.
    """
    if not isinstance(tensor, Sharded):
        yield from (
            plain(tensor[window(*block)]) for block in row_blocks(tensor) * (ranks.rank == 0)
        )
        return
    to_first = np.arange(ranks.size) == 0
    for origin, shape in row_blocks(tensor):
        parts = [[_rows_within(origin[0], shape[0], *piece) for piece in held] for held in geometry]
        sizes = np.array([sum(size.numel() for _, size in held) for held in parts])
        mine = [
            plain(piece[max(origin[0] - at[0], 0) :][: size[0]]).reshape(-1)
            for (piece, at), (_, size) in zip(pieces_of(tensor), parts[ranks.rank], strict=True)
        ]
        outgoing = torch.cat([torch.empty(0, dtype=tensor.dtype, device=tensor.device), *mine])
        received = sizes * (ranks.rank == 0)
        incoming = outgoing.new_empty(int(received.sum()))
        ranks.exchange("weights", outgoing, len(outgoing) * to_first, incoming, received)
        if ranks.rank == 0:
            block, arrived = incoming.new_empty(shape), [part for held in parts for part in held]
            values = incoming.split([size.numel() for _, size in arrived])
            for flat, (at, size) in zip(values, arrived, strict=True):
                copy_overlap(block, origin, flat.view(size), at)
            yield block
        elif yields_everywhere:
            yield incoming


def _rows_within(
    first: int, count: int, origin: Origin, shape: torch.Size
) -> tuple[Origin, torch.Size]:
    low, high = max(first, origin[0]), min(first + count, origin[0] + shape[0])
    return (low, *origin[1:]), torch.Size([max(high - low, 0), *shape[1:]])

"""Copy tables between any two ways of sharding them, a block of rows at a time."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.support.errors import PerformanceWarning
from jagrec.tables import weights
from jagrec.tables.configs import TableConfig
from jagrec.tables.offload.sparse import put_rows, restart
from jagrec.tables.offload.store import Initial
from jagrec.tables.offload.tensor import Offloaded
from jagrec.tables.offload.window import plain
from jagrec.tables.sharded import (
    Origin,
    Sharded,
    copy_overlap,
    phantom,
    pieces_of,
    row_blocks,
    runs_of,
    window,
)

Geometry = list[list[tuple[Origin, torch.Size]]]  # Of each rank's pieces.
_WORTH_A_WARNING = 1 << 30


class _Shard(NamedTuple):
    origin: Origin
    shape: torch.Size
    # Of an offloaded shard: the rows that were touched, and the values of the others.
    touched: np.ndarray | None = None
    initial: Initial | None = None


@torch.no_grad()
def copy_table(comm: Communicator, source: Tensor | None, target: Tensor, holder: int = 0) -> None:
    """Copy `source` into what each rank holds of `target`. It is collective.

    Either may be sharded, and either offloaded. A source that is not sharded is rank `holder`'s.
    """
    mine = []
    if source is not None and (isinstance(source, Sharded) or comm.rank == holder):
        mine = pieces_of(source)
    by_rank: list[list[_Shard]] = comm.all_gather_object([_describe(*pair) for pair in mine])
    targets = [] if mine and source is target else pieces_of(target)
    # If the untouched rows of all shards follow one rule, only the touched ones have to travel.
    initials = {shard.initial for shards in by_rank for shard in shards}
    initial = initials.pop() if len(initials) == 1 else None
    if initial is not None and targets:
        restart(target, initial)

    def broadcast(owner: int, i: int, index: Any, shape: Sequence[int]) -> Tensor:
        if owner == comm.rank:
            block = plain(mine[i][0][index]).to(target.device, target.dtype).contiguous()
        else:
            block = torch.empty(shape, dtype=target.dtype, device=target.device)
        comm.broadcast(block, owner)
        return block

    for owner, shards in enumerate(by_rank):
        for i, ((row, *column), shape, touched, _) in enumerate(shards):
            if initial is not None and touched is not None:
                for rows in runs_of(touched, target):
                    block = broadcast(owner, i, torch.tensor(rows), (len(rows), *shape[1:]))
                    for piece, origin in targets:
                        put_rows(piece, origin, rows + row, block, sum(column))
                continue
            for at, size in row_blocks(phantom(shape, target.dtype, target.device)):
                block = broadcast(owner, i, window(at, size), size)
                for piece, origin in targets:
                    copy_overlap(piece, origin, block, (row + at[0], *column))


def _describe(piece: Tensor, origin: Origin) -> _Shard:
    if isinstance(piece, Offloaded):
        return _Shard(origin, piece.shape, piece.touched_rows(), piece.array.initial)
    return _Shard(origin, piece.shape)


def gather_sharded(comm: Communicator, state: dict[str, Any]) -> dict[str, Any]:
    """Replace the sharded tensors in `state` with whole ones, and return it. It is collective."""
    for key, value in state.items():
        if isinstance(value, Sharded):
            state[key] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
            copy_table(comm, value, state[key])
    return state


def initialise_table(comm: Communicator, config: TableConfig, table: Tensor, seed: int) -> None:
    """Give a table its initial values. It is collective, and `seed` must be equal on all ranks."""
    if config.init_fn is None or table.is_meta:
        weights.initialise(config, table, seed)
        return
    whole = None  # An init_fn may depend on the whole shape, or copy a whole matrix in.
    with comm.fail_together(f"the init_fn of table '{config.name}'"):
        if comm.rank == 0:
            if table.nbytes >= _WORTH_A_WARNING:
                warnings.warn(
                    f"rank 0 has to hold all of table '{config.name}' to run its init_fn. "
                    "weight_init_min and weight_init_max need no such memory.",
                    PerformanceWarning,
                    stacklevel=1,
                )
            whole = torch.zeros(table.shape, dtype=table.dtype, device="cpu")
            weights.initialise(config, whole, seed)
    copy_table(comm, whole, table)


def geometry_of(comm: Communicator, tensors: Sequence[Tensor]) -> list[Geometry]:
    """Return where each rank's pieces of each tensor lie. It is collective."""
    mine = [[(origin, piece.shape) for piece, origin in pieces_of(t)] for t in tensors]
    return [list(by_rank) for by_rank in zip(*comm.all_gather_object(mine), strict=True)]


def stream_rows(
    comm: Communicator, tensor: Tensor, geometry: Geometry, to_all: bool = False
) -> Iterator[Tensor]:
    """Yield the whole tensor's blocks of rows on rank 0, or with `to_all` on every rank.

    Every rank has to run it to its end.
    """
    receives = np.full(comm.size, True) if to_all else np.arange(comm.size) == 0
    for origin, shape in row_blocks(tensor):
        if not isinstance(tensor, Sharded):
            if receives[comm.rank]:
                yield plain(tensor[window(origin, shape)])
            continue
        parts = [[_rows_within(origin[0], shape[0], *piece) for piece in held] for held in geometry]
        sizes = np.array([sum(size.numel() for _, size in held) for held in parts])
        mine = [
            plain(piece[max(origin[0] - at[0], 0) :][: size[0]]).reshape(-1)
            for (piece, at), (_, size) in zip(pieces_of(tensor), parts[comm.rank], strict=True)
        ]
        nothing = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        outgoing = torch.cat([nothing, *mine * int(receives.sum())])
        received = sizes * receives[comm.rank]
        incoming = outgoing.new_empty(int(received.sum()))
        comm.all_to_all("weights", outgoing, sizes[comm.rank] * receives, incoming, received)
        if receives[comm.rank]:
            block, arrived = incoming.new_empty(shape), [part for held in parts for part in held]
            values = incoming.split([size.numel() for _, size in arrived])
            for flat, (at, size) in zip(values, arrived, strict=True):
                copy_overlap(block, origin, flat.view(size), at)
            yield block


def _rows_within(
    first: int, count: int, origin: Origin, shape: torch.Size
) -> tuple[Origin, torch.Size]:
    low, high = max(first, origin[0]), min(first + count, origin[0] + shape[0])
    return (low, *origin[1:]), torch.Size([max(high - low, 0), *shape[1:]])

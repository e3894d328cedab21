"""Copy listed rows between tensors, on any devices."""

from collections.abc import Sequence

import numpy as np

from jagrec.kernels.interface import Move
from jagrec.support.devices import fetch, staging, upload


def move_rows(moves: Sequence[Move]) -> None:
    """Carry out the moves, with one launch on the host, and a wait only if rows come to it."""
    moves = [move for move in moves if len(move.target_rows)]
    within_host = [move for move in moves if move.target.is_cpu and move.source.is_cpu]
    if len(within_host) < len(moves):
        _move_across([m for m in moves if not (m.target.is_cpu and m.source.is_cpu)], within_host)
    else:
        _move_within_host(within_host)


def _move_across(moves: list[Move], within_host: list[Move]) -> None:
    """Rows pass through pinned memory. One side of each move is the host."""
    device = (moves[0].source if moves[0].target.is_cpu else moves[0].target).device
    listed = [m.source_rows if m.target.is_cpu else m.target_rows for m in moves]
    places = upload(np.concatenate(listed), device).split(list(map(len, listed)))
    leaving, arriving = [], []
    for move, rows in zip(moves, places, strict=True):
        if move.target.is_cpu:
            leaving.append((move, move.source.index_select(0, rows)))
        else:
            staged = staging((len(rows), *move.source.shape[1:]), move.source.dtype, device)
            within_host.append(move._replace(target=staged, target_rows=np.arange(len(rows))))
            arriving.append((move.target, rows, staged))
    for (move, _), values in zip(leaving, fetch(*(v for _, v in leaving)), strict=True):
        within_host.append(move._replace(source=values, source_rows=np.arange(len(values))))
    _move_within_host(within_host)
    for target, rows, staged in arriving:
        target.index_copy_(0, rows, staged.to(device, non_blocking=True))


def _move_within_host(moves: Sequence[Move]) -> None:
    if moves:
        from jagrec.kernels.cpu.moves import move_rows

        move_rows(moves)

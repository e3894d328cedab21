"""Copy listed rows between tensors, on any devices."""

from collections.abc import Sequence

import torch

from jagrec.kernels.interface import Move


def move_rows(moves: Sequence[Move]) -> None:
    """Carry out the moves. Those within host memory share one launch."""
    within_host = []
    for move in moves:
        if len(move.target_rows):
            if move.target.is_cpu and move.source.is_cpu:
                within_host.append(move)
            else:
                move_between_devices(move)
    if within_host:
        from jagrec.kernels.cpu.moves import move_rows

        move_rows(within_host)


def move_between_devices(move: Move) -> None:
    """Copy through pinned memory. Only rows that come to the host are waited for."""
    target, source = move.target, move.source
    into = torch.from_numpy(move.target_rows).to(target.device, non_blocking=True)
    out_of = torch.from_numpy(move.source_rows).to(source.device, non_blocking=True)
    shape = len(into), *source.shape[1:]
    is_pinned = target.is_cuda or source.is_cuda
    staged = torch.empty(shape, dtype=source.dtype, device="cpu", pin_memory=is_pinned)
    if source.is_cpu:
        torch.index_select(source, 0, out_of, out=staged)
    else:
        staged.copy_(source.index_select(0, out_of))
    target.index_copy_(0, into, staged.to(target.device, non_blocking=True))

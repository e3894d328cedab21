"""Fill rows of tables with initial values that depend only on (key, row, column)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels import rng, runs_triton
from jagrec.kernels.interface import Fill
from jagrec.support.devices import upload

_BLOCK_VALUES = 1 << 20
# Both back ends give the same bits. Below this size, compiling a kernel takes longer than it saves.
_WORTH_A_KERNEL = 1 << 18


def fill_uniform(
    weight: Tensor, key: int, origin: tuple[int, ...], low: float, high: float
) -> None:
    """Fill `weight`, which is the part of its table that starts at `origin`."""
    block_rows = max(1, _BLOCK_VALUES // weight.size(1))
    for first in range(0, len(weight), block_rows):
        block, at = weight.detach()[first : first + block_rows], (origin[0] + first, origin[1])
        rows = np.arange(at[0], at[0] + len(block))
        fill_rows([Fill(block, at, rows, key, low, high)], weight.numel() >= _WORTH_A_KERNEL)


def fill_rows(fills: Sequence[Fill], may_compile: bool = True) -> None:
    """Carry out the fills. Those of float32 share a launch on the host, and one on the GPU."""
    direct, on_gpu = list[Fill](), list[Fill]()
    for fill in fills:
        shard, (_, first_column), rows = fill[:3]
        if not len(rows):
            continue
        is_in_memory = type(shard) is Tensor and shard.is_contiguous()
        has_kernel = may_compile and (shard.is_cpu or runs_triton(shard.device))
        if has_kernel and is_in_memory and shard.dtype == torch.float32:
            (direct if shard.is_cpu else on_gpu).append(fill)
            continue
        places = upload(fill.targets(), shard.device)
        if fill.low == fill.high:
            shard.index_fill_(0, places, fill.low)
            continue
        values = shard.new_empty(len(rows), shard.size(1), dtype=torch.float32)
        if may_compile and shard.is_cpu:
            _kernel([fill._replace(shard=values, places=np.arange(len(rows)))])
        else:
            chosen = upload(rows, shard.device)
            rng.fill_uniform(values, fill.key, chosen, first_column, fill.low, fill.high)
        shard.index_copy_(0, places, values.to(shard.dtype))
    if direct:
        _kernel(direct)
    if on_gpu:
        from jagrec.kernels.gpu.fills import fill_rows as fill_on_gpu

        fill_on_gpu(on_gpu)


def _kernel(fills: Sequence[Fill]) -> None:
    from jagrec.kernels.cpu.rng import fill_rows

    fill_rows(fills)

"""Fill rows of tables with initial values that depend only on (key, row, column)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels import rng
from jagrec.kernels.interface import Fill

_BLOCK_VALUES = 1 << 20
# Both back ends give the same bits. Below this size, loading Numba takes longer than it saves.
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
    """Carry out the fills. Those of float32 in host memory share one launch."""
    direct = []
    for fill in fills:
        shard, (_, first_column), rows = fill[:3]
        if not len(rows):
            continue
        is_in_memory = type(shard) is Tensor and shard.is_cpu and shard.is_contiguous()
        if may_compile and is_in_memory and shard.dtype == torch.float32:
            direct.append(fill)
            continue
        places = torch.from_numpy(fill.targets()).to(shard.device)
        if fill.low == fill.high:
            shard.index_fill_(0, places, fill.low)
            continue
        values = shard.new_empty(len(rows), shard.size(1), dtype=torch.float32)
        if may_compile and shard.is_cpu:
            _kernel([fill._replace(shard=values, places=np.arange(len(rows)))])
        else:
            chosen = torch.from_numpy(rows).to(shard.device)
            rng.fill_uniform(values, fill.key, chosen, first_column, fill.low, fill.high)
        shard.index_copy_(0, places, values.to(shard.dtype))
    if direct:
        _kernel(direct)


def _kernel(fills: Sequence[Fill]) -> None:
    from jagrec.kernels.cpu.rng import fill_rows

    fill_rows(fills)

"""Fill a table with initial values that depend only on (key, row, column)."""

import torch
from torch import Tensor

from jagrec.kernels.reference import noise

_BLOCK_VALUES = 1 << 20
# Both back ends give the same bits. Below this size, loading Numba takes longer than it saves.
_WORTH_A_KERNEL = 1 << 18


def fill_uniform(
    weight: Tensor, key: int, origin: tuple[int, ...], low: float, high: float
) -> None:
    """`weight` is the part of its table that starts at `origin`."""
    fill = noise.fill_uniform
    if weight.device.type == "cpu" and weight.numel() >= _WORTH_A_KERNEL:
        from jagrec.kernels.cpu.noise import fill_uniform as fill

    block_rows = max(1, _BLOCK_VALUES // weight.size(1))
    for first_row in range(0, len(weight), block_rows):
        block = weight.detach()[first_row : first_row + block_rows]
        at = (origin[0] + first_row, origin[1])
        if block.dtype == torch.float32 and block.is_contiguous():
            fill(block, key, at, low, high)
        else:
            values = block.new_empty(block.shape, dtype=torch.float32)
            fill(values, key, at, low, high)
            block.copy_(values)

"""Fill a table with initial values that depend only on (key, row, column)."""

from collections.abc import Callable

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
    fill = _filler(weight.is_cpu and weight.numel() >= _WORTH_A_KERNEL)
    block_rows = max(1, _BLOCK_VALUES // weight.size(1))
    for first_row in range(0, len(weight), block_rows):
        block = weight.detach()[first_row : first_row + block_rows]
        rows = torch.arange(len(block), device=block.device) + (origin[0] + first_row)
        if block.dtype == torch.float32 and block.is_contiguous():
            fill(block, key, rows, origin[1], low, high)
        else:
            values = block.new_empty(block.shape, dtype=torch.float32)
            fill(values, key, rows, origin[1], low, high)
            block.copy_(values)


def uniform_rows(
    rows: Tensor, first_column: int, width: int, key: int, low: float, high: float
) -> Tensor:
    """The float32 values that fill_uniform gives to these rows."""
    values = rows.new_empty(len(rows), width, dtype=torch.float32)
    _filler(rows.is_cpu)(values, key, rows.contiguous(), first_column, low, high)
    return values


def _filler(uses_kernel: bool) -> Callable[..., None]:
    if not uses_kernel:
        return noise.fill_uniform
    from jagrec.kernels.cpu.noise import fill_uniform

    return fill_uniform

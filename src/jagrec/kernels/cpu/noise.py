"""Initial values: reference/noise.py's fill_uniform, bit for bit."""

import functools

import numpy as np
from torch import Tensor

from jagrec.jit import inlined
from jagrec.kernels.counters import GOLDEN_64, MULTIPLIERS_64
from jagrec.kernels.cpu.spans import Span
from jagrec.kernels.cpu.threads import Driver, count_workers


def fill_uniform(block: Tensor, key: int, origin: tuple[int, int], low: float, high: float) -> None:
    """Fill the contiguous float32 `block`, which starts at this row and column of its table."""
    workers = count_workers(block.nbytes)
    scaling = block.new_tensor([(high - low) / 2**24, low])
    _driver().complete(workers, workers, block, block.size(1), key, *origin, scaling)


@inlined
def next_key(key: int, counter: int) -> int:
    x = key + counter * GOLDEN_64
    x = (x ^ (x >> 30 & 2**34 - 1)) * MULTIPLIERS_64[0]
    x = (x ^ (x >> 27 & 2**37 - 1)) * MULTIPLIERS_64[1]
    return x ^ (x >> 31 & 2**33 - 1)


@functools.cache
def _driver() -> Driver:
    return Driver(_fill, "float32[] int64 int64 int64 int64 float32[]")


def _fill(
    task: int,
    tasks: int,
    _worker: int,
    block: Span,
    dim: int,
    key: int,
    first_row: int,
    first_column: int,
    scaling: Span,
) -> bool:
    rows, step, low = len(block) // dim, scaling[0], scaling[1]
    for row in range(rows * task // tasks, rows * (task + 1) // tasks):
        row_key = next_key(key, first_row + row)
        for column in range(dim):
            bits = np.int32(next_key(row_key, first_column + column) >> 40 & 2**24 - 1)
            block[row * dim + column] = np.float32(bits) * step + low
    return True

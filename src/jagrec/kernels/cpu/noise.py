"""Initial values: reference/noise.py's fill_uniform, bit for bit."""

import functools

import numpy as np
from torch import Tensor

from jagrec.jit import inlined
from jagrec.kernels.counters import GOLDEN_64, MULTIPLIERS_64
from jagrec.kernels.cpu.spans import Span
from jagrec.kernels.cpu.threads import Driver, count_workers


def fill_uniform(
    block: Tensor, key: int, rows: Tensor, first_column: int, low: float, high: float
) -> None:
    """`block` and `rows` are contiguous."""
    workers = count_workers(block.nbytes)
    scaling = block.new_tensor([(high - low) / 2**24, low])
    _driver().complete(workers, workers, block, block.size(1), key, rows, first_column, scaling)


@inlined
def next_key(key: int, counter: int) -> int:
    x = key + counter * GOLDEN_64
    x = (x ^ (x >> 30 & 2**34 - 1)) * MULTIPLIERS_64[0]
    x = (x ^ (x >> 27 & 2**37 - 1)) * MULTIPLIERS_64[1]
    return x ^ (x >> 31 & 2**33 - 1)


@functools.cache
def _driver() -> Driver:
    return Driver(_fill, "float32[] int64 int64 int64[] int64 float32[]")


def _fill(
    task: int,
    tasks: int,
    _worker: int,
    block: Span,
    dim: int,
    key: int,
    rows: Span,
    first_column: int,
    scaling: Span,
) -> bool:
    step, low = scaling[0], scaling[1]
    for row in range(len(rows) * task // tasks, len(rows) * (task + 1) // tasks):
        row_key = next_key(key, rows[row])
        for column in range(dim):
            bits = np.int32(next_key(row_key, first_column + column) >> 40 & 2**24 - 1)
            block[row * dim + column] = np.float32(bits) * step + low
    return True

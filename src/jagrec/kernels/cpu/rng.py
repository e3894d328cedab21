"""Initial values: kernels/rng.py's fill_uniform, bit for bit."""

from collections.abc import Sequence

import numpy as np
import torch

from jagrec.kernels.cpu.language import Span, prefetch, span_at
from jagrec.kernels.cpu.threads import count_workers, driver
from jagrec.kernels.interface import Fill
from jagrec.kernels.rng import GOLDEN_64, MULTIPLIERS_64
from jagrec.support.jit import inlined

_AHEAD = 8  # Rows between a prefetch and its use.


def fill_rows(fills: Sequence[Fill]) -> None:
    """Fill rows of contiguous float32 shards."""
    records, scalings, end, values = [], [], 0, 0
    for shard, origin, rows, key, low, high, _ in fills:
        dim, start, end = shard.shape[1:].numel(), end, end + len(rows)
        records.append((shard.data_ptr(), shard.numel(), dim, origin[1], key, start, end))
        scalings.append(((high - low) / 2**24, low))
        values += dim * len(rows)
    rows = np.concatenate([fill.rows for fill in fills])
    places = np.concatenate([fill.targets() for fill in fills])
    arrays = np.array(records, np.int64), np.array(scalings, np.float32), rows, places
    workers = count_workers(4 * values + 64 * end)
    _fill.complete(workers, workers, *map(torch.from_numpy, arrays))


@inlined
def next_key(key: int, counter: int) -> int:
    x = key + counter * GOLDEN_64
    x = (x ^ (x >> 30 & 2**34 - 1)) * MULTIPLIERS_64[0]
    x = (x ^ (x >> 27 & 2**37 - 1)) * MULTIPLIERS_64[1]
    return x ^ (x >> 31 & 2**33 - 1)


@driver("Fill[] float32[] int64[] int64[]")
def _fill(
    task: int, tasks: int, _worker: int, fills: Span, scalings: Span, rows: Span, places: Span
) -> bool:
    for f in range(len(fills)):
        fill, step, low = fills[f], scalings[2 * f], scalings[2 * f + 1]
        shard = span_at(fill.shard, fill.values, "float32")
        dim, count = fill.dim, fill.end - fill.start
        first, first_column = fill.start, fill.first_column
        end = first + count * (task + 1) // tasks
        for i in range(first + count * task // tasks, end):
            prefetch(shard, places[min(i + _AHEAD, end - 1)] * dim, 16)
            at = places[i] * dim
            row_key = next_key(fill.key, rows[i])
            for column in range(dim):
                bits = np.int32(next_key(row_key, first_column + column) >> 40 & 2**24 - 1)
                shard[at + column] = np.float32(bits) * step + low
    return True

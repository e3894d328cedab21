"""Pool bags of rows, and find the gradient of each id's weight."""

import functools

import numpy as np

from jagrec.kernels.cpu.compiler import compile_kernel
from jagrec.kernels.cpu.language import (
    Record,
    Span,
    call,
    load,
    part,
    prefetch,
    span_at,
    store,
    total,
    width_of,
    zeros,
)
from jagrec.kernels.cpu.threads import driver
from jagrec.support.jit import inlined

_BAG_PARAMETERS = "Table int64[] int64[] float32[] float32[] int64 int64"


def ids_ahead(dim: int) -> int:
    """How far to prefetch: enough to cover the latency of memory, and little enough for L1."""
    return max(2, min(96, 3072 // dim))


@functools.cache
def pool_kernel(dim: int, dtype: str) -> int:
    ahead, width = ids_ahead(dim), width_of(dtype, dim)

    def pool(
        table: Record, rows: Span, offsets: Span, weights: Span, out: Span, start: int, stride: int
    ) -> bool:
        pitch = table.pitch
        values = span_at(table.weight, (table.rows - 1) * pitch + width, dtype)
        mean, last = table.mean, offsets[len(offsets) - 1] - 1
        end = offsets[0]
        for i in range(end, min(end + ahead, last)):
            prefetch(values, rows[i] * pitch, width)
        for bag in range(len(offsets) - 1):
            begin, end = end, offsets[bag + 1]
            pooled = zeros(dim)
            for i in range(begin, end):
                prefetch(values, rows[min(i + ahead, last)] * pitch, width)
                row = load(values, rows[i] * pitch, dim)
                if len(weights):
                    row *= weights[i]
                pooled += row
            if mean and end - begin > 1:
                pooled /= end - begin
            store(out, start + bag * stride, pooled)
        return True

    return compile_kernel(pool, _BAG_PARAMETERS)


@functools.cache
def dot_kernel(dim: int, dtype: str) -> int:
    ahead, width = ids_ahead(dim), width_of(dtype, dim)

    def dot(
        table: Record, rows: Span, offsets: Span, out: Span, grads: Span, start: int, stride: int
    ) -> bool:
        pitch = table.pitch
        values = span_at(table.weight, (table.rows - 1) * pitch + width, dtype)
        last = offsets[len(offsets) - 1] - 1
        for bag in range(len(offsets) - 1):
            begin, end = offsets[bag], offsets[bag + 1]
            gradient = load(grads, start + bag * stride, dim)
            divisor = np.float32(end - begin if table.mean else 1)
            for i in range(begin, end):
                prefetch(values, rows[min(i + ahead, last)] * pitch, width)
                out[i] = total(load(values, rows[i] * pitch, dim) * gradient) / divisor
        return True

    return compile_kernel(dot, _BAG_PARAMETERS)


@inlined
def _bag_at(offsets: Span, work: int) -> int:
    """The first bag with at least `work` before it, where each id and each bag count as one."""
    low, high = 0, len(offsets) - 1
    while low < high:
        middle = (low + high) // 2
        if offsets[middle] - offsets[0] + middle < work:
            low = middle + 1
        else:
            high = middle
    return low


@driver("Table[] Lookup[] int64[] int64[] float32[] float32[] int64")
def run_bags(
    task: int,
    tasks: int,
    _worker: int,
    tables: Span,
    lookups: Span,
    rows: Span,
    offsets: Span,
    per_id: Span,
    vectors: Span,
    backward: int,
) -> bool:
    """Run the pool or the dot kernel on this task's bags. Tasks get equal numbers of bytes."""
    whole = 0
    for i in range(len(lookups)):
        lookup = lookups[i]
        ids = offsets[lookup.first_bag + lookup.bags] - offsets[lookup.first_bag]
        whole += (ids + lookup.bags) * tables[lookup.table].pool_cost
    # Counted from the start of the lookup at hand.
    low, high = whole * task // tasks, whole * (task + 1) // tasks

    for i in range(len(lookups)):
        lookup = lookups[i]
        table = tables[lookup.table]
        bounds = part(offsets, lookup.first_bag, lookup.first_bag + lookup.bags + 1)
        cost = (bounds[lookup.bags] - bounds[0] + lookup.bags) * table.pool_cost
        if low < cost and high > 0:
            first = 0 if low <= 0 else _bag_at(bounds, low // table.pool_cost)
            end = lookup.bags if high >= cost else _bag_at(bounds, high // table.pool_cost)
            start = lookup.start + first * lookup.stride
            mine = part(bounds, first, end + 1)
            kernel = table.dot_kernel if backward else table.pool_kernel
            if not call(kernel, (table, rows, mine, per_id, vectors, start, lookup.stride)):
                return False
        low, high = low - cost, high - cost
    return True

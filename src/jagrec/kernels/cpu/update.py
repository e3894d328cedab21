"""Row kernels that write to tables: scatter gradients, and apply an optimizer to distinct rows."""

import functools
from typing import Any

import numpy as np

from jagrec.kernels.cpu.compiler import compile_kernel
from jagrec.kernels.cpu.formulas import WholeRow, formula_of
from jagrec.kernels.cpu.language import (
    Record,
    Span,
    load,
    prefetch,
    prefetch_to_write,
    span_at,
    store,
    zeros,
)
from jagrec.kernels.cpu.lookup import ids_ahead
from jagrec.kernels.cpu.rng import next_key
from jagrec.kernels.cpu.summing import own_row
from jagrec.kernels.optimizers.base import OptimizerKind, factors_at
from jagrec.kernels.optimizers.primitives import with_globals
from jagrec.kernels.rng import GOLDEN_32
from jagrec.support.jit import inlined

_BEYOND_THE_TLB = 1 << 23  # Values: a few times what a TLB covers with small pages.
_BURST = 64
_factors_at = inlined(factors_at)
_formula: Any = None  # Each update kernel is compiled with its own.


@functools.cache
def scatter_kernel(dim: int) -> int:
    ahead = ids_ahead(dim)

    def scatter(
        target: Span,
        factor: float,
        rows: Span,
        offsets: Span,
        weights: Span,
        mean: bool,
        grads: Span,
        start: int,
        stride: int,
    ) -> bool:
        """Add factor times its gradient to the row of each id."""
        last_bag, last = len(offsets) - 2, offsets[len(offsets) - 1] - 1
        end = offsets[0]
        for i in range(end, min(end + ahead, last)):
            prefetch_to_write(target, rows[i] * dim, dim)
        for bag in range(last_bag + 1):
            begin, end = end, offsets[bag + 1]
            prefetch(grads, start + min(bag + ahead // 2, last_bag) * stride, dim)
            gradient = factor * load(grads, start + bag * stride, dim)
            scale = np.float32(1) / np.float32(end - begin) if mean else np.float32(1)
            change = scale * gradient
            for i in range(begin, end):
                prefetch_to_write(target, rows[min(i + ahead, last)] * dim, dim)
                if len(weights):
                    change = scale * weights[i] * gradient
                store(target, rows[i] * dim, load(target, rows[i] * dim, dim) + change)
        return True

    bags = "int64[] int64[] float32[] boolean"
    return compile_kernel(scatter, f"float32[] float32 {bags} float32[] int64 int64")


@functools.cache
def fold_kernel(dim: int) -> int:
    ahead = ids_ahead(2 * dim)

    def fold(sums: Span, uses: Span, folded: Span, grads: Span) -> bool:
        """Sum the gradients of the listed uses of hot rows."""
        for i in range(len(sums)):
            sums[i] = -0.0  # Adding to it changes no bit of any value.
        for i in range(len(folded)):
            prefetch(grads, uses[folded[min(i + ahead, len(folded) - 1)]].position, dim)
            use = uses[folded[i]]
            change = use.scale * load(grads, use.position, dim)
            store(sums, ~use.before, load(sums, ~use.before, dim) + change)
        return True

    return compile_kernel(fold, "float32[] Use[] int32[] float32[]")


@functools.cache
def update_kernel(
    dim: int, dtype: str, kind: OptimizerKind, is_cut: bool, only_measures: bool
) -> int:
    ahead, corrects_bias = ids_ahead(2 * dim), kind.corrects_bias  # Gradients are fetched too.
    width0, width1, width2 = [*(1 if slot.per_row else dim for slot in kind.state), 0, 0, 0][:3]
    needs_own_rows = is_cut or dtype != "float32"
    reads_state = not only_measures or kind.statistics > 1  # Or only the gradient is measured.

    def update(table: Record, h: Record, step: int, uses: Span, firsts: Span, grads: Span) -> bool:
        """Update the row of each first use, by the gradients along its chain of uses."""
        values = span_at(table.weight, table.rows * dim, dtype)
        state0 = span_at(table.state0, table.rows * width0, "float32")
        state1 = span_at(table.state1, table.rows * width1, "float32")
        state2 = span_at(table.state2, table.rows * width2, "float32")
        pitch = table.statistics_pitch
        statistics = span_at(table.statistics, table.own_rows * pitch, "float32")
        factors, key = _factors_at(h, step, corrects_bias), next_key(table.key, step)
        first_row, column_key = table.first_row, table.first_column * GOLDEN_32
        adjusts, fetched = h.sign < 0 or h.l2 != 0, -1
        reads_weights = reads_state or adjusts
        for i in range(-ahead, len(firsts)):
            # A prefetch waits for its page walk, and this loop is too long for the CPU to overlap
            # many of them. So a large table's pages are looked up in bursts.
            if reads_weights and len(values) > _BEYOND_THE_TLB and i % _BURST == 0:
                for j in range(i + ahead, min(i + ahead + _BURST, len(firsts))):
                    prefetch_to_write(values, uses[firsts[j]].row * dim, 1)
                    prefetch_to_write(state0, uses[firsts[j]].row * width0, 1)
            coming = uses[firsts[min(i + ahead, len(firsts) - 1)]]
            if reads_weights:
                prefetch_to_write(values, coming.row * dim, dim)
            if coming.position != fetched:
                fetched = coming.position
                prefetch(grads, fetched, dim)
            prefetch(grads, uses[coming.next].position, dim)
            if reads_state:
                prefetch_to_write(state0, coming.row * width0, width0)
                prefetch_to_write(state1, coming.row * width1, width1)
                prefetch_to_write(state2, coming.row * width2, width2)
            if is_cut:
                prefetch(statistics, own_row(table, coming.row) * pitch, 1)
            if i < 0:
                continue
            use = uses[firsts[i]]
            row = use.row
            own = own_row(table, row) if needs_own_rows else row
            g = use.scale * load(grads, use.position, dim)
            while use.next:
                use = uses[use.next]
                g += use.scale * load(grads, use.position, dim)
            w = load(values, row * dim, dim) if reads_weights else g
            if adjusts:
                g = factors.sign * g + factors.l2 * w
            state = (
                load(state0, row * width0, width0),
                load(state1, row * width1, width1),
                load(state2, row * width2, width2),
            )
            whole_dim = table.whole_dim if is_cut else dim
            whole = WholeRow(g, whole_dim, is_cut, only_measures, statistics, own * pitch)
            # Padded with vectors of no columns, for the state that the optimizer does not have.
            new = (*_formula(w, g, state, factors, whole), zeros(0), zeros(0), zeros(0))
            if not only_measures:
                store(state0, row * width0, new[1])
                store(state1, row * width1, new[2])
                store(state2, row * width2, new[3])
                store(values, row * dim, new[0], next_key(key, first_row + own) + column_key)
        return True

    kernel = with_globals(update, {"_formula": formula_of(kind)})
    return compile_kernel(kernel, "Table Hyperparameters int64 Use[] int32[] float32[]")

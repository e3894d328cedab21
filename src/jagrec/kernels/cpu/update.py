"""Row kernels that write to tables: scatter gradients, and apply a formula to distinct rows."""

import functools

import numpy as np

from jagrec.kernels.counters import GOLDEN_32
from jagrec.kernels.cpu.compiler import compile_kernel
from jagrec.kernels.cpu.formulas import Given, apply_formula, factors_at, foresee_lamb
from jagrec.kernels.cpu.lookup import ids_ahead
from jagrec.kernels.cpu.noise import next_key
from jagrec.kernels.cpu.spans import Record, Span, span_at
from jagrec.kernels.cpu.summing import own_row
from jagrec.kernels.cpu.vectors import load, prefetch, store, total
from jagrec.kernels.interface import STATE_SLOTS, OptimizerKind

_BEYOND_THE_TLB = 1 << 23  # Values: a few times what a TLB covers with small pages.
_BURST = 64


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
            prefetch(target, rows[i] * dim, dim)
        for bag in range(last_bag + 1):
            begin, end = end, offsets[bag + 1]
            prefetch(grads, start + min(bag + ahead // 2, last_bag) * stride, dim)
            gradient = factor * load(grads, start + bag * stride, dim)
            scale = np.float32(1) / np.float32(end - begin) if mean else np.float32(1)
            change = scale * gradient
            for i in range(begin, end):
                prefetch(target, rows[min(i + ahead, last)] * dim, dim)
                if len(weights):
                    change = scale * weights[i] * gradient
                store(target, rows[i] * dim, load(target, rows[i] * dim, dim) + change)
        return True

    bags = "int64[] int64[] float32[] boolean"
    return compile_kernel(scatter, f"float32[] float32 {bags} float32[] int64 int64")


@functools.cache
def update_kernel(
    dim: int, dtype: str, formula: OptimizerKind, is_cut: bool, only_measures: bool
) -> int:
    name, ahead = formula.value, ids_ahead(2 * dim)  # Gradients are fetched too.
    widths = [1 if slot.per_row else dim for slot in STATE_SLOTS[formula]]
    is_adam, is_lamb = len(widths) > 1, formula is OptimizerKind.LAMB
    needs_own_rows = is_cut or dtype != "float32"
    reads_state = is_lamb or not only_measures
    width0, width1, width2 = [*(widths if reads_state else []), 0, 0, 0][:3]

    def update(
        table: Record, rule: Record, step: int, uses: Span, firsts: Span, grads: Span
    ) -> bool:
        """Update the row of each first use, by the gradients along its chain of uses."""
        values = span_at(table.weight, table.rows * dim, dtype)
        state = (
            span_at(table.state0, table.rows * width0, "float32"),
            span_at(table.state1, table.rows * width1, "float32"),
            span_at(table.state2, table.rows * width2, "float32"),
        )
        pitch = table.statistics_pitch
        statistics = span_at(table.statistics, table.own_rows * pitch, "float32")
        factors, key = factors_at(rule, step, is_adam), next_key(table.key, step)
        first_row, column_key = table.first_row, table.first_column * GOLDEN_32
        adjusts, fetched = rule.sign < 0 or rule.l2 != 0, -1
        reads_weights = reads_state or adjusts
        for i in range(-ahead, len(firsts)):
            # A prefetch waits for its page walk, and this loop is too long for the CPU to overlap
            # many of them. So a large table's pages are looked up in bursts.
            if reads_weights and len(values) > _BEYOND_THE_TLB and i % _BURST == 0:
                for j in range(i + ahead, min(i + ahead + _BURST, len(firsts))):
                    prefetch(values, uses[firsts[j]].row * dim, 1)
            coming = uses[firsts[min(i + ahead, len(firsts) - 1)]]
            if reads_weights:
                prefetch(values, coming.row * dim, dim)
            if coming.position != fetched:
                fetched = coming.position
                prefetch(grads, fetched, dim)
            prefetch(grads, uses[coming.next].position, dim)
            prefetch(state[0], coming.row * width0, width0)
            prefetch(state[1], coming.row * width1, width1)
            prefetch(state[2], coming.row * width2, width2)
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
            if only_measures:
                if is_lamb:
                    direction = foresee_lamb(w, g, state, row, dim, factors)
                    statistics[own * pitch + 1] = total(direction * direction) / table.whole_dim
                    g = w
                statistics[own * pitch] = total(g * g) / table.whole_dim
                continue
            given = Given(False, np.float32(0), np.float32(0))
            if is_cut:
                given = Given(True, statistics[own * pitch], statistics[own * pitch + pitch - 1])
            w = apply_formula(name, w, g, state, row, dim, factors, given)
            store(values, row * dim, w, next_key(key, first_row + own) + column_key)
        return True

    return compile_kernel(update, "Table Rule int64 Use[] int32[] float32[]")

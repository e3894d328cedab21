"""Update the rows of a batch.

Each row has one owner among the tasks, which sums its gradients in the order of the batch. So the
result is the same for any number of threads, and no update needs an atomic operation.
"""

import functools

import numpy as np

from jagrec.kernels.counters import GOLDEN_64
from jagrec.kernels.cpu.compiler import call, compile_kernel, inlined
from jagrec.kernels.cpu.formulas import apply_formula, factors_at
from jagrec.kernels.cpu.lookup import ids_ahead
from jagrec.kernels.cpu.noise import next_key
from jagrec.kernels.cpu.spans import Record, Span, part, span_at
from jagrec.kernels.cpu.threads import Driver
from jagrec.kernels.cpu.vectors import load, prefetch, store
from jagrec.kernels.interface import STATE_SLOTS, Formula

SLOTS_PER_USE = 16  # The most that _link takes.
_SHARES = 1 << 16  # A table's rows fall into this many shares, which tasks own in runs.


@functools.cache
def update_driver() -> Driver:
    route = "Lookup[] int64[] int64[] float32[]"
    return Driver(_divide_rows, f"Table[] Rule[] int64[] {route} float32[] Use[] int32[] int32[]")


@functools.cache
def update_kernel(dim: int, dtype: str, formula: Formula) -> int:
    name, ahead = formula.value, ids_ahead(dim) // 2 + 1
    widths = [1 if slot.per_row else dim for slot in STATE_SLOTS[formula]]
    is_adam = len(widths) > 1
    width0, width1, width2 = [*widths, 0, 0, 0][:3]

    def update(table: Record, rule: Record, step: int, uses: Span, firsts: Span, grads: Span) -> bool:
        values = span_at(table.weight, table.rows * dim, dtype)
        state = (
            span_at(table.state0, table.rows * width0, "float32"),
            span_at(table.state1, table.rows * width1, "float32"),
            span_at(table.state2, table.rows * width2, "float32"),
        )
        factors, key = factors_at(rule, step, is_adam), next_key(table.key, step)
        for i in range(len(firsts)):
            coming = uses[firsts[min(i + ahead, len(firsts) - 1)]]
            prefetch(values, coming.row * dim, dim)
            prefetch(grads, coming.position, dim)
            prefetch(state[0], coming.row * width0, width0)
            prefetch(state[1], coming.row * width1, width1)
            prefetch(state[2], coming.row * width2, width2)

            use = uses[firsts[i]]
            row = use.row
            g = use.scale * load(grads, use.position, dim)
            while use.next:
                use = uses[use.next]
                g += use.scale * load(grads, use.position, dim)
            w = load(values, row * dim, dim)
            g = factors.sign * g + factors.l2 * w
            w = apply_formula(name, w, g, state, row, dim, factors)
            store(values, row * dim, w, next_key(key, row))
        return True

    return compile_kernel(update, "Table Rule int64 Use[] int32[] float32[]")


@inlined
def _share_at(position: int, cost: int, slack: int) -> int:
    """The share at which a border between tasks cuts a table.

    Every owner reads all of a table's ids, so a border within `slack` of an end moves there.
    """
    if position < slack and 2 * position < cost:
        return 0
    if cost - position < slack:
        return _SHARES
    return int(position / cost * _SHARES)


@inlined
def _collect(
    table: Record, lookups: Span, rows: Span, offsets: Span, weights: Span, low: int, high: int, uses: Span
) -> int:
    """List the uses of rows in shares low to high, from uses[1] on. Returns where they end."""
    count = 1
    for i in range(len(lookups)):
        lookup = lookups[i]
        for bag in range(lookup.bags):
            begin, end = offsets[lookup.first_bag + bag], offsets[lookup.first_bag + bag + 1]
            position = lookup.start + bag * lookup.stride
            scale = np.float32(1) / np.float32(end - begin) if table.mean else np.float32(1)
            for j in range(begin, end):
                use = uses[count]
                use.row, use.position, use.next = rows[j], position, 0
                use.scale = scale * weights[j] if len(weights) else scale
                # Runs of 16 rows have one owner, so that threads share no cache line.
                share = (rows[j] >> 4) * GOLDEN_64 >> 48 & _SHARES - 1
                count += (low <= share) & (share < high)
    return count


@inlined
def _link(table: Record, uses: Span, firsts: Span, slots: Span) -> int:
    """Chain the uses of each row, and list the first of each chain. Returns how many there are."""
    bits = 2
    while 1 << bits < 4 * len(uses):
        bits += 1
    direct = table.rows <= 2 << bits
    for slot in range(table.rows if direct else 1 << bits):
        slots[slot] = 0
    count = 0
    for i in range(1, len(uses)):
        row = slot = uses[i].row
        if not direct:
            slot = row * GOLDEN_64 >> 64 - bits & (1 << bits) - 1
            while (slots[slot] != 0) & (uses[slots[slot]].row != row):
                slot = slot + 1 & (1 << bits) - 1
        # uses[0] is a dummy, which saves a branch that could not be predicted.
        previous = slots[slot]
        uses[previous].next = i
        slots[slot] = i
        firsts[count] = i
        count += previous == 0
    return count


def _divide_rows(
    task: int,
    tasks: int,
    worker: int,
    tables: Span,
    rules: Span,
    steps: Span,
    lookups: Span,
    rows: Span,
    offsets: Span,
    weights: Span,
    grads: Span,
    all_uses: Span,
    all_firsts: Span,
    all_slots: Span,
) -> bool:
    """Update the rows that this task owns. Tasks get about equal numbers of bytes."""
    room = len(rows) + 2
    uses = part(all_uses, worker * room, (worker + 1) * room)
    firsts = part(all_firsts, worker * room, (worker + 1) * room)
    slots = part(all_slots, worker * room * SLOTS_PER_USE, (worker + 1) * room * SLOTS_PER_USE)
    whole = 0
    for i in range(len(lookups)):
        lookup = lookups[i]
        ids = offsets[lookup.first_bag + lookup.bags] - offsets[lookup.first_bag]
        whole += ids * tables[lookup.table].update_cost
    # Counted from the start of the table at hand.
    low, high = whole * task // tasks, whole * (task + 1) // tasks
    slack = whole // (4 * tasks) + 1

    first, cost = 0, 0
    for i in range(len(lookups)):
        lookup = lookups[i]
        table = tables[lookup.table]
        ids = offsets[lookup.first_bag + lookup.bags] - offsets[lookup.first_bag]
        cost += ids * table.update_cost
        if i + 1 < len(lookups) and lookups[i + 1].table == lookup.table:
            continue
        low_share, high_share = _share_at(low, cost, slack), _share_at(high, cost, slack)
        if cost > 0 and low_share < high_share:
            mine = part(lookups, first, i + 1)
            end = _collect(table, mine, rows, offsets, weights, low_share, high_share, uses)
            chains = part(firsts, 0, _link(table, part(uses, 0, end), firsts, slots))
            rule, step = rules[table.rule], steps[lookup.table]
            if not call(table.update_kernel, (table, rule, step, uses, chains, grads)):
                return False
        low, high, first, cost = low - cost, high - cost, i + 1, 0
    return True

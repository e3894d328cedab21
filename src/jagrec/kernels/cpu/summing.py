"""Update one table: bring the gradients of each row together, and call its row kernels.

Plain SGD is linear, and scatters gradients straight into the table. Other formulas need each
row's sum. A table with fewer rows than ids scatters into a buffer of its own size. A larger one
lists the first use of each row, and scatters only the *repeats*, into a buffer for the rows that
have any.
"""

import functools

import numpy as np

from jagrec.kernels.counters import GOLDEN_64
from jagrec.kernels.cpu.compiler import call, compile_kernel, inlined
from jagrec.kernels.cpu.spans import Record, Span, part, span_at
from jagrec.kernels.cpu.vectors import prefetch

BAGS = "int64[] int64[] float32[]"  # Rows, offsets, and weights or nothing.
SCRATCH = f"{BAGS} Use[] int32[] float32[]"
SLOTS_PER_USE = 8
_SLOTS_AHEAD = 24


@functools.cache
def table_kernel(linear: bool) -> int:
    def update_table(
        table: Record,
        rule: Record,
        step: int,
        ids: int,
        lookups: Span,
        rows: Span,
        offsets: Span,
        weights: Span,
        mean: bool,
        grads: Span,
        repeat_rows: Span,
        repeat_offsets: Span,
        repeat_weights: Span,
        uses: Span,
        slots: Span,
        sums: Span,
    ) -> bool:
        """`ids` counts those of all owners, so that all take one path and add in one order.

        `sums` is zero before and after.
        """
        bags = (rows, offsets, weights, mean)
        if linear:
            values = span_at(table.weight, table.rows * table.dim, "float32")
            return _scatter(table, values, -rule.sign * rule.lr, lookups, bags, grads)
        if table.rows <= ids:
            count = _list_rows(table, lookups, rows, offsets, uses, slots)
            firsts = sums
        else:
            repeats = (repeat_rows, repeat_offsets, repeat_weights)
            count, repeat_count = _split_repeats(table, lookups, bags, uses, slots, repeats)
            scales = part(repeat_weights, 0, repeat_count if mean or len(weights) else 0)
            bags, firsts = (repeat_rows, repeat_offsets, scales, False), grads
        if not _scatter(table, sums, 1.0, lookups, bags, grads):
            return False
        return call(table.update_kernel, (table, rule, step, part(uses, 1, count), firsts, sums))

    parameters = f"Table Rule int64 int64 Lookup[] {BAGS} boolean float32[] {SCRATCH}"
    return compile_kernel(update_table, parameters)


Bags = tuple[Span, Span, Span, bool]


@inlined
def count_ids(lookup: Record, offsets: Span) -> int:
    return offsets[lookup.first_bag + lookup.bags] - offsets[lookup.first_bag]


@inlined
def bag_scale(mean: bool, length: int) -> float:
    return np.float32(1) / np.float32(length) if mean else np.float32(1)


@inlined
def _scatter(table: Record, target: Span, factor: float, lookups: Span, bags: Bags, grads: Span) -> bool:
    rows, offsets, weights, mean = bags
    done = True
    for i in range(len(lookups)):
        lookup = lookups[i]
        if count_ids(lookup, offsets):
            bounds = part(offsets, lookup.first_bag, lookup.first_bag + lookup.bags + 1)
            source = (rows, bounds, weights, mean, grads, lookup.start, lookup.stride)
            done &= call(table.scatter_kernel, (target, np.float32(factor), *source))
    return done


@inlined
def _list_rows(table: Record, lookups: Span, rows: Span, offsets: Span, uses: Span, seen: Span) -> int:
    """List the rows that occur, from uses[1] on, with their whole gradient in their row of sums."""
    for row in range(table.rows):
        seen[row] = 0
    for i in range(len(lookups)):
        first = lookups[i].first_bag
        for j in range(offsets[first], offsets[first + lookups[i].bags]):
            seen[rows[j]] = 1
    count = 1
    for row in range(table.rows):
        use = uses[count]
        use.row, use.position, use.scale, use.repeats = row, row * table.dim, 0, row
        count += seen[row]
    return count


@inlined
def _split_repeats(
    table: Record, lookups: Span, bags: Bags, uses: Span, slots: Span, repeats: tuple[Span, Span, Span]
) -> tuple[int, int]:
    """List first uses from uses[1] on, and write the repeats as bags of rows of sums.

    Returns where both end. uses[0] and row 0 of sums stand for "none". Whether an id is new cannot
    be predicted, so this writes to both lists, and counts where it could branch.
    """
    rows, offsets, weights, mean = bags
    repeat_rows, repeat_offsets, repeat_weights = repeats
    ids = 1
    for i in range(len(lookups)):
        ids += count_ids(lookups[i], offsets)
    # A small table has a slot for each row. A large one hashes, into at least 4 slots an id.
    multiplier, shift, mask = 1, 0, -1
    size = table.rows
    if size > SLOTS_PER_USE * ids:
        multiplier, shift, size = GOLDEN_64, 64, 1
        while size < 4 * ids:
            shift, size = shift - 1, 2 * size
        mask = size - 1
    for slot in range(size):
        slots[slot] = 0

    use_count, sum_count, repeat_count = 1, 1, 0
    for i in range(len(lookups)):
        lookup = lookups[i]
        last = offsets[lookup.first_bag + lookup.bags] - 1
        position, end = lookup.start, offsets[lookup.first_bag]
        repeat_offsets[lookup.first_bag] = repeat_count
        for bag in range(lookup.first_bag, lookup.first_bag + lookup.bags):
            begin, end = end, offsets[bag + 1]
            scale = whole_bag = bag_scale(mean, end - begin)
            for j in range(begin, end):
                prefetch(slots, rows[min(j + _SLOTS_AHEAD, last)] * multiplier >> shift & mask, 1)
                row = rows[j]
                if len(weights):
                    scale = whole_bag * weights[j]
                use = uses[use_count]
                use.row, use.position, use.scale, use.repeats = row, position, scale, 0
                slot = row * multiplier >> shift & mask
                first = slots[slot] or use_count
                while uses[first].row != row:
                    slot = slot + 1 & mask
                    first = slots[slot] or use_count
                slots[slot] = first
                is_repeat = first != use_count
                use_count += not is_repeat

                sum_row = uses[first].repeats
                needs_sum = is_repeat & (sum_row == 0)
                repeat_rows[repeat_count] = uses[first].repeats = sum_row + needs_sum * sum_count
                repeat_weights[repeat_count] = scale
                sum_count += needs_sum
                repeat_count += is_repeat
            repeat_offsets[bag + 1] = repeat_count
            position += lookup.stride
    return use_count, repeat_count

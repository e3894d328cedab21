"""Update one table: bring the gradients of each row together, and call its row kernels.

A tiny table with more ids than rows sums its gradients in a buffer. In any other, the uses of each
row are chained, and summed as the row is updated. If the ids are many for the rows, the uses are
sorted by row. If not, they are linked through a hash table; and since such links are slow to
follow, hot rows are folded into the buffer while it has room. The sums are the same on either path.
Plain SGD is linear, and can instead scatter gradients into the table, if no row is used often.
"""

import functools

import numpy as np

from jagrec.kernels.cpu.compiler import compile_kernel
from jagrec.kernels.cpu.language import Record, Span, call, part, prefetch, span_at
from jagrec.kernels.rng import GOLDEN_64
from jagrec.support.jit import inlined

BAGS = "int64[] int64[] float32[]"  # Rows, offsets, and weights or nothing.
SCRATCH = "Use[] int32[] int32[] float32[]"
SLOTS_PER_USE = 8
SUMS = 1 << 17  # Floats in the buffer, which is only quick while it stays in L2.
_SLOTS_AHEAD = 24
_SORTED_ROWS_AN_ID = 2
# Each addition to a weight can lose half a unit in its last place, and so all of a tiny gradient.
_MOST_SCATTERED_USES = 32


@functools.cache
def table_kernel() -> int:
    table = "Table Hyperparameters int64 int64 boolean"
    return compile_kernel(_update_table, f"{table} Lookup[] {BAGS} boolean float32[] {SCRATCH}")


def _update_table(
    table: Record,
    h: Record,
    step: int,
    ids: int,
    linear: bool,
    lookups: Span,
    rows: Span,
    offsets: Span,
    weights: Span,
    mean: bool,
    grads: Span,
    uses: Span,
    firsts: Span,
    slots: Span,
    sums: Span,
) -> bool:
    """Update a table. `ids` and `linear` are the whole table's, so all owners take one path."""
    bags = (rows, offsets, weights, mean)
    if linear:
        values = span_at(table.weight, table.rows * table.dim, "float32")
        return _scatter(table, values, -h.sign * h.lr, lookups, bags, grads)
    if table.rows <= ids and table.rows * table.dim <= SUMS:
        for i in range(table.rows * table.dim):
            sums[i] = 0
        if not _scatter(table, sums, 1.0, lookups, bags, grads):
            return False
        count, source = _list_rows(table, lookups, rows, offsets, uses, firsts, slots), sums
    elif table.rows <= _SORTED_ROWS_AN_ID * ids:
        count, source = _sort_uses(table, lookups, bags, uses, firsts, slots), grads
    else:
        end, hot = _link_uses(table, lookups, bags, uses, slots)
        count, source = _chain_uses(part(uses, 0, end), firsts), grads
        if hot:
            folded = part(slots, 0, _list_folded(part(uses, 0, end), slots))
            if not call(table.fold_kernel, (part(sums, 0, hot * table.dim), uses, folded, grads)):
                return False
            for k in range(hot):
                slots[k] = end + k
            if not call(table.update_kernel, (table, h, step, uses, part(slots, 0, hot), sums)):
                return False
    listed = (uses, part(firsts, 0, count), source)
    return count == 0 or call(table.update_kernel, (table, h, step, *listed))


Bags = tuple[Span, Span, Span, bool]


@inlined
def count_ids(lookup: Record, offsets: Span) -> int:
    return offsets[lookup.first_bag + lookup.bags] - offsets[lookup.first_bag]


@inlined
def own_row(table: Record, slot: int) -> int:
    return span_at(table.row_of, table.rows, "int64")[slot] if table.row_of else slot


@inlined
def bag_scale(mean: bool, length: int) -> np.float32:
    return np.float32(1) / np.float32(length) if mean else np.float32(1)


@inlined
def has_hot_rows(
    table: Record, ids: int, lookups: Span, rows: Span, offsets: Span, counts: Span
) -> bool:
    """Whether a row may have too many uses to scatter. Rows share counters, so none is missed."""
    if ids <= _MOST_SCATTERED_USES or ids > _MOST_SCATTERED_USES * table.own_rows:
        return ids > _MOST_SCATTERED_USES
    size = 16
    while 2 * size < ids and size < table.own_rows:
        size *= 2
    for slot in range(size):
        counts[slot] = 0
    for i in range(len(lookups)):
        first = lookups[i].first_bag
        for j in range(offsets[first], offsets[first + lookups[i].bags]):
            slot = own_row(table, rows[j]) & size - 1
            counts[slot] += 1
            if counts[slot] > _MOST_SCATTERED_USES:
                return True
    return False


@inlined
def _scatter(
    table: Record, target: Span, factor: float, lookups: Span, bags: Bags, grads: Span
) -> bool:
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
def _list_rows(
    table: Record, lookups: Span, rows: Span, offsets: Span, uses: Span, firsts: Span, seen: Span
) -> int:
    """Give each row that occurs one use, of its row of the sums. Returns how many do."""
    for row in range(table.rows):
        seen[row] = 0
    for i in range(len(lookups)):
        first = lookups[i].first_bag
        for j in range(offsets[first], offsets[first + lookups[i].bags]):
            seen[rows[j]] = 1
    count = 0
    for row in range(table.rows):
        use = uses[row]
        use.row, use.position, use.scale, use.next = row, row * table.dim, 1, 0
        firsts[count] = row
        count += seen[row]
    return count


@inlined
def _sort_uses(
    table: Record, lookups: Span, bags: Bags, uses: Span, firsts: Span, ends: Span
) -> int:
    """Chain the uses in the order of their rows, by counting. Returns how many rows occur."""
    rows, offsets, weights, mean = bags
    for row in range(table.rows):
        ends[row] = 0
    for i in range(len(lookups)):
        first = lookups[i].first_bag
        for j in range(offsets[first], offsets[first + lookups[i].bags]):
            ends[rows[j]] += 1
    start, count = 1, 0
    for row in range(table.rows):
        size = ends[row]
        ends[row] = firsts[count] = start
        start, count = start + size, count + (size > 0)
    firsts[count] = start
    for i in range(len(lookups)):
        lookup = lookups[i]
        last = offsets[lookup.first_bag + lookup.bags] - 1
        position, end = lookup.start, offsets[lookup.first_bag]
        for bag in range(lookup.first_bag, lookup.first_bag + lookup.bags):
            begin, end = end, offsets[bag + 1]
            scale = bag_scale(mean, end - begin)
            for j in range(begin, end):
                prefetch(ends, rows[min(j + 2 * _SLOTS_AHEAD, last)], 1)
                prefetch(uses, ends[rows[min(j + _SLOTS_AHEAD, last)]], 1)
                row = rows[j]
                ends[row] += 1
                use = uses[ends[row] - 1]
                use.row, use.position, use.next = row, position, ends[row]
                use.scale = scale * weights[j] if len(weights) else scale
            position += lookup.stride
    for k in range(count):
        uses[firsts[k + 1] - 1].next = 0
    return count


@inlined
def _link_uses(
    table: Record, lookups: Span, bags: Bags, uses: Span, slots: Span
) -> tuple[int, int]:
    """Give each id a use, which points to its row's one before. Returns their end, and hot rows.

    A row's slot holds its latest use, or 0. uses[0] is a dummy that new rows point to, since a
    branch on whether a row is new could not be predicted. At its third use a row becomes hot: it
    gets a place among the sums, and after the ids' uses one that reads from there.
    """
    rows, offsets, weights, mean = bags
    ids = 1
    for i in range(len(lookups)):
        ids += count_ids(lookups[i], offsets)
    # Either a slot for each row, or a hash table with at least 4 slots an id.
    multiplier, shift, mask, size = 1, 0, -1, table.rows
    if size > SLOTS_PER_USE * ids:
        multiplier, shift, size = GOLDEN_64, 64, 1
        while size < 4 * ids:
            shift, size = shift - 1, 2 * size
        mask = size - 1
    for slot in range(size):
        slots[slot] = 0

    latest = hot = uses[0].before = 0
    most_hot = SUMS // table.dim
    for i in range(len(lookups)):
        lookup = lookups[i]
        last = offsets[lookup.first_bag + lookup.bags] - 1
        position, end = lookup.start, offsets[lookup.first_bag]
        for bag in range(lookup.first_bag, lookup.first_bag + lookup.bags):
            begin, end = end, offsets[bag + 1]
            scale = bag_scale(mean, end - begin)
            for j in range(begin, end):
                prefetch(slots, rows[min(j + _SLOTS_AHEAD, last)] * multiplier >> shift & mask, 1)
                latest += 1
                row, use = rows[j], uses[latest]
                use.row, use.position, use.next = row, position, 0
                use.scale = scale * weights[j] if len(weights) else scale
                uses[0].row = row  # So that the search also ends at an empty slot.
                slot = row * multiplier >> shift & mask
                while uses[slots[slot]].row != row:
                    slot = slot + 1 & mask
                previous, slots[slot] = slots[slot], latest
                mark = uses[previous].before
                if mark > 0 and hot < most_hot:
                    whole = uses[ids + hot]
                    whole.row, whole.position, whole.scale, whole.next = row, hot * table.dim, 1, 0
                    uses[mark].before = uses[previous].before = ~whole.position
                    mark, hot = ~whole.position, hot + 1
                use.before = previous + (mark - previous & mark >> 63)  # `mark`, if it is negative.
            position += lookup.stride
    return ids, hot


@inlined
def _chain_uses(uses: Span, firsts: Span) -> int:
    """Chain the uses of rows that are not hot, and list the first of each. Returns how many."""
    count = 0
    for u in range(1, len(uses)):
        before = uses[u].before
        firsts[count] = uses[before & ~(before >> 63)].next = u
        count += before == 0
    uses[0].next = 0
    return count


@inlined
def _list_folded(uses: Span, folded: Span) -> int:
    count = 0
    for u in range(1, len(uses)):
        folded[count] = u
        count += uses[u].before < 0
    return count

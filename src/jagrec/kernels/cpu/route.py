"""Check a batch while copying it into a route. The kernel only says whether it is good."""

import functools

from jagrec.kernels.cpu.language import Span, part, piece
from jagrec.kernels.cpu.threads import Driver
from jagrec.support.jit import inlined


@functools.cache
def route_driver(length_type: str, id_type: str) -> Driver:
    batch = f"{length_type}[] {length_type}[] {id_type}[] int64[]"
    return Driver(_route, f"Table[] Lookup[] {batch} int64[] int64[] int64[]")


@inlined
def _measure(lengths: Span, offsets: Span, id_count: int, key_bags: Span, key_ids: Span) -> bool:
    """Check the lengths, and the offsets if there are any. Write where each key's ids start."""
    total = 0
    faults = 0  # Negative once any difference that must not be negative is.
    key_ids[0] = 0
    for key in range(len(key_bags) - 1):
        for bag in range(key_bags[key], key_bags[key + 1]):
            total += lengths[bag]
            faults |= lengths[bag] | (id_count - lengths[bag])
        key_ids[key + 1] = total
    for bag in range(len(offsets) - 1):
        faults |= offsets[bag + 1] | -(offsets[bag + 1] - offsets[bag] != lengths[bag])
    return faults >= 0 and total == id_count and (len(offsets) == 0 or offsets[0] == 0)


def _route(
    task: int,
    tasks: int,
    _worker: int,
    tables: Span,
    lookups: Span,
    lengths: Span,
    given_offsets: Span,
    ids: Span,
    key_bags: Span,
    all_key_ids: Span,
    offsets: Span,
    rows: Span,
) -> bool:
    """Copy this task's share of the ids, checking each, and the offsets of lookups it starts."""
    # Every task measures for itself, which is quicker than waiting for one that does.
    key_ids = piece(all_key_ids, task, tasks)
    if not _measure(lengths, given_offsets, len(ids), key_bags, key_ids):
        return False
    total = 0
    for i in range(len(lookups)):
        total += key_ids[lookups[i].key + 1] - key_ids[lookups[i].key]
    # One more than the ids, so that some task starts the empty lookups at the very end.
    low, high = (total + 1) * task // tasks, (total + 1) * (task + 1) // tasks

    faults = 0
    start = 0
    for i in range(len(lookups)):
        lookup = lookups[i]
        source = part(ids, key_ids[lookup.key], key_ids[lookup.key + 1])
        target = part(rows, start, start + len(source))
        last_row = tables[lookup.table].rows - 1
        for j in range(max(low - start, 0), min(high - start, len(source))):
            row = source[j]
            target[j] = row
            faults |= row | (last_row - row)
        if low <= start < high:
            bag_lengths = part(lengths, key_bags[lookup.key], key_bags[lookup.key + 1])
            ends = part(offsets, lookup.first_bag + 1, lookup.first_bag + 1 + lookup.bags)
            end = start
            for bag in range(len(ends)):
                end += bag_lengths[bag]
                ends[bag] = end
        start += len(source)
    if task == 0:
        offsets[0] = 0
    return faults >= 0

"""Cut each bag at its table's row cuts, by counting and not by sorting."""

from jagrec.kernels.cpu.language import Span, part
from jagrec.kernels.cpu.threads import driver
from jagrec.support.jit import inlined


@inlined
def _shard_of(cuts: Span, row: int) -> int:
    low, size = 0, len(cuts) - 1
    while size > 1:  # With no branch on the row, which could not be predicted.
        half = size // 2
        low += half * (cuts[low + half] <= row)
        size -= half
    return low


@driver("Lookup[] int64[] int64[] int64[] int64[] int64[] int64[] int64[] int64[]")
def cut_bags(
    task: int,
    tasks: int,
    _worker: int,
    lookups: Span,
    rows: Span,
    offsets: Span,
    all_cuts: Span,
    first_cuts: Span,
    first_bags: Span,
    new_rows: Span,
    new_ends: Span,
    order: Span,
) -> bool:
    for i in range(task, len(lookups), tasks):
        cuts, bags = part(all_cuts, first_cuts[i], first_cuts[i + 1]), lookups[i].bags
        bounds = part(offsets, lookups[i].first_bag, lookups[i].first_bag + bags + 1)
        ends = part(new_ends, first_bags[i], first_bags[i + 1])
        for new in range(len(ends)):
            ends[new] = 0
        for bag in range(bags):
            for j in range(bounds[bag], bounds[bag + 1]):
                ends[_shard_of(cuts, rows[j]) * bags + bag] += 1
        start = bounds[0]
        for new in range(len(ends)):
            start, ends[new] = start + ends[new], start
        for bag in range(bags):
            for j in range(bounds[bag], bounds[bag + 1]):
                shard = _shard_of(cuts, rows[j])
                place = ends[shard * bags + bag]
                ends[shard * bags + bag] = place + 1
                new_rows[place] = rows[j] - cuts[shard]
                if len(order):
                    order[place] = j
    return True

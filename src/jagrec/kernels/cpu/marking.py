"""Set a bit for each row of a route."""

from jagrec.kernels.cpu.language import Span, prefetch_to_write
from jagrec.kernels.cpu.threads import driver
from jagrec.kernels.interface import BAGS, FIRST_BAG, TABLE, Lookup

_WORDS, _AHEAD = len(Lookup._fields), 32


@driver("int64[] int64[] int64[] int64[] int64[]")
def mark_rows(
    task: int,
    tasks: int,
    _worker: int,
    lookups: Span,
    offsets: Span,
    rows: Span,
    shards: Span,
    bits: Span,
) -> bool:
    """`shards` has the table and the first bit of each. One task takes all of a table's."""
    for at in range(0, len(lookups), _WORDS):
        shard, bag = lookups[at + TABLE], lookups[at + FIRST_BAG]
        if shards[2 * shard] % tasks == task:
            first, end = shards[2 * shard + 1], offsets[bag + lookups[at + BAGS]]
            for k in range(offsets[bag], end):
                prefetch_to_write(bits, first + rows[min(k + _AHEAD, end - 1)] >> 6, 1)
                bits[first + rows[k] >> 6] |= 1 << (first + rows[k] & 63)
    return True

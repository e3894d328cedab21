"""The hash table of a growing id map's bucket: [slots, 2], an id and a word, probed linearly.

The word is 0 in an empty slot. For an id with a row it is stamp << ROW_BITS | the row's number in
the bucket, and for any other -1 - how often it has occurred.
"""

import numpy as np

from jagrec.kernels.cpu.language import Span, prefetch, prefetch_to_write, span_at
from jagrec.kernels.cpu.threads import driver
from jagrec.support.jit import array_kernel, inlined
from jagrec.support.murmur import finish

ROW_BITS = 31
ROW_MASK = (1 << ROW_BITS) - 1
FORGOTTEN = -1  # The word of an id with neither a row nor a count.
RUN_WORDS = 6  # Start, end, bucket 0's place among the tables, buckets, writes, and stamp or -1.
_BLOCK, _AHEAD = 48, 24


@inlined
def _home(raw: int, mask: int) -> int:
    return np.int64(finish(np.uint64(raw)) >> np.uint64(1)) & mask  # type: ignore[return-value]


@inlined
def _slot_of(slots: np.ndarray, raw: int) -> int:
    """The id's slot, or the empty one that it would take."""
    mask = len(slots) - 1
    at = _home(raw, mask)
    while slots[at, 0] != raw and slots[at, 1]:
        at = at + 1 & mask
    return at


@inlined
def _prefetch_ahead(slots: np.ndarray, ids: np.ndarray, i: int) -> None:
    words = span_at(np.int64(slots.ctypes.data), 2 * len(slots), "int64")
    at = 2 * _home(ids[min(i + _AHEAD, len(ids) - 1)], len(slots) - 1)
    prefetch_to_write(words, at, 1)
    prefetch_to_write(words, at + 4, 1)  # Most searches end within three slots.


@driver("int64[] int64[] int64 int64[] int64[]")
def find(
    task: int, tasks: int, _worker: int, tables: Span, runs: Span, total: int, ids: Span, rows: Span
) -> bool:
    """Fill in the rows. An id with none gets its bucket's shared one, or in a write -1 - that.

    `tables` has the address and the number of slots of each bucket.
    """
    low, high, passed = total * task // tasks, total * (task + 1) // tasks, 0
    for r in range(0, len(runs), RUN_WORDS):
        start = runs[r] + max(low - passed, 0)
        end, passed = min(runs[r] + high - passed, runs[r + 1]), passed + runs[r + 1] - runs[r]
        first, buckets, writes, stamp = runs[r + 2], runs[r + 3], runs[r + 4], runs[r + 5]
        for block in range(start, end, _BLOCK):
            for i in range(block, min(block + _BLOCK, end)):
                rows[i] = bucket = ids[i] % buckets if buckets > 1 else 0
                size = tables[2 * (first + bucket) + 1]
                slots = span_at(tables[2 * (first + bucket)], 2 * size, "int64")
                prefetch(slots, 2 * _home(ids[i], size - 1), 1)
            for i in range(block, min(block + _BLOCK, end)):
                raw, bucket = ids[i], rows[i]
                size = tables[2 * (first + bucket) + 1]
                slots = span_at(tables[2 * (first + bucket)], 2 * size, "int64")
                at = _home(raw, size - 1)
                while slots[2 * at] != raw and slots[2 * at + 1]:
                    at = at + 1 & size - 1
                word = slots[2 * at + 1]
                if word > 0 and word >> ROW_BITS < stamp:  # Other threads write the same.
                    slots[2 * at + 1] = stamp << ROW_BITS | word & ROW_MASK
                missed = -1 - bucket if writes else bucket
                rows[i] = (word & ROW_MASK) * buckets + bucket if word > 0 else missed
    return True


@array_kernel("int64[,]! int64[] int64 int64[]! int64[]!")
def count(
    slots: np.ndarray, ids: np.ndarray, least: int, places: np.ndarray, ripe: np.ndarray
) -> tuple[int, int, int]:
    """Count ids that have no row, and note each one's slot. `ripe` gets those that reach `least`.

    Returns how many do, how many slots were empty, and how many ids had no count.
    """
    found, filled, fresh = 0, 0, 0
    for i in range(len(ids)):
        _prefetch_ahead(slots, ids, i)
        at = _slot_of(slots, ids[i])
        word = slots[at, 1]
        filled, fresh = filled + (word == 0), fresh + (word >= -1)
        places[i], ripe[found] = at, ids[i]
        slots[at, 0], slots[at, 1] = ids[i], min(word, -1) - 1
        found += slots[at, 1] == -1 - least
    return found, filled, fresh


@array_kernel("int64[,] int64[,]!")
def put(entries: np.ndarray, slots: np.ndarray) -> int:
    """Write the entries that have a row or a count. Returns how many took an empty slot."""
    filled = 0
    for i in range(len(entries)):
        if entries[i, 1] > 0 or entries[i, 1] < -1:
            at = _slot_of(slots, entries[i, 0])
            filled += slots[at, 1] == 0
            slots[at, 0], slots[at, 1] = entries[i, 0], entries[i, 1]
    return filled


@array_kernel("int64[,]! int64[] int64[]! int64[]")
def swap(slots: np.ndarray, ids: np.ndarray, words: np.ndarray, only: np.ndarray) -> None:
    """Exchange the words of ids that have slots for `words`; with `only`, where they are those."""
    for i in range(len(ids)):
        _prefetch_ahead(slots, ids, i)
        at = _slot_of(slots, ids[i])
        old = slots[at, 1]
        if old and (not len(only) or old == only[i]):
            slots[at, 1] = words[i]
        words[i] = old


@array_kernel("int64[,] int64 int64[]!")
def words_below(slots: np.ndarray, limit: int, words: np.ndarray) -> int:
    """List the words of rows that are below `limit`. `words` has room for one more."""
    found = 0
    for i in range(len(slots)):
        words[found] = slots[i, 1]
        found += (slots[i, 1] > 0) & (slots[i, 1] < limit)
    return found


@array_kernel("int64[,]! int64 boolean[] int64[]!")
def expire(slots: np.ndarray, limit: int, is_pinned: np.ndarray, rows: np.ndarray) -> int:
    """Take the rows from the ids whose words are below `limit`, and list them.

    `rows` has room for one more.
    """
    idle = found = 0
    for i in range(len(slots)):  # It has no branch, which would often be mispredicted.
        rows[idle] = i
        idle += (slots[i, 1] > 0) & (slots[i, 1] < limit)
    for k in range(idle):
        at = rows[k]
        row = slots[at, 1] & ROW_MASK
        if not is_pinned[row]:
            slots[at, 1], rows[found] = FORGOTTEN, row
            found += 1
    return found

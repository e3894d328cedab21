"""An id's window in a multi-probe map: where it is, and the searches through it.

Slots count from the first that is held here. A window wraps around at the end of its bucket.
"""

import numpy as np

from jagrec.kernels.cpu.language import LANES, Record, Span, compare, prefetch, span_at
from jagrec.kernels.slots import EMPTY
from jagrec.support.jit import inlined, lowest_bit
from jagrec.support.murmur import murmur

NOT_FULL, FULL = -1, -2  # What a search says of a window that does not have the id.


@inlined
def home_slot(slots: Record, raw: int) -> int:
    return _first_slot(slots, raw) + _hash_below(raw, slots.bucket_size - slots.reserved)


@inlined
def shared_row(slots: Record, raw: int) -> int:
    span = slots.bucket_size - slots.reserved
    first = slots.first_row + _first_slot(slots, raw) + (span if slots.reserved else 0)
    return first + _hash_below(raw, slots.reserved or span)


@inlined
def prefetch_window(slots: Record, words: Span, slot: int) -> None:
    for ahead in range(0, min(slots.probes, 128), 32):
        prefetch(words, slot + ahead, 32)


@inlined
def own_slot(slots: Record, owners: Span, stamps: Span, raw: int, slot: int) -> int:
    """Find the id's slot, from `slot` on. No slot is ever emptied, so an empty one ends that."""
    first = _first_slot(slots, raw)
    end, left = first + slots.bucket_size - slots.reserved, slots.probes
    while left:
        count = min(left, end - slot, LANES)
        near = (1 << count) - 1
        if slot + LANES <= len(owners):
            near &= compare(owners, slot, "==", raw) | compare(owners, slot, "==", EMPTY)
        while near:
            k, near = slot + lowest_bit(near), near & near - 1
            if owners[k] == EMPTY and stamps[k] == EMPTY:
                return NOT_FULL
            if owners[k] == raw:
                return k
        slot, left = slot + count if slot + count < end else first, left - count
    return FULL


@inlined
def free_slot(slots: Record, stamps: Span, raw: int, home: int, was_full: bool) -> int:
    """The slot for a new id, or -1. Only an empty slot has a stamp below 0."""
    first = _first_slot(slots, raw)
    end, found = first + slots.bucket_size - slots.reserved, -1
    limit = slots.now * slots.evicts
    for turn in range(1 if was_full or not slots.takes_oldest else 0, 2):
        # An empty slot comes first. After that, only the oldest one is worth a look.
        if turn and slots.takes_oldest and not slots.pins:
            wrapped = max(home + slots.probes - end, 0)
            for k in range(home, home + slots.probes - wrapped):
                limit = min(limit, stamps[k] + 1)
            for k in range(first, first + wrapped):
                limit = min(limit, stamps[k] + 1)
        found = _slot_below(slots, stamps, limit * turn, first, end, home)
        if found >= 0:
            break
    return found


@inlined
def _slot_below(slots: Record, stamps: Span, limit: int, first: int, end: int, slot: int) -> int:
    pinned, left, best = span_at(slots.pinned, slots.pins, "int64"), slots.probes, -1
    while left:
        count = min(left, end - slot, LANES)
        near = (1 << count) - 1
        if slot + LANES <= len(stamps):
            near &= compare(stamps, slot, "<", limit)
        while near:
            k, near = slot + lowest_bit(near), near & near - 1
            if stamps[k] == EMPTY:
                return k
            if stamps[k] < limit and not _is_among(pinned, k + slots.first_row):
                if not (slots.takes_oldest and slots.pins):
                    return k
                best, limit = k, stamps[k]
        slot, left = slot + count if slot + count < end else first, left - count
    return best


@inlined
def _first_slot(slots: Record, raw: int) -> int:
    return (raw % slots.buckets * slots.bucket_size if slots.buckets > 1 else 0) - slots.first_row


@inlined
def _hash_below(raw: int, limit: int) -> int:
    return np.int64(murmur(np.uint64(raw)) % np.uint64(limit))  # type: ignore[return-value]


@inlined
def _is_among(ascending: Span, value: int) -> bool:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low < len(ascending) and ascending[low] == value

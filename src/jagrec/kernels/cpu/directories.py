"""Find rows in the directories of offloaded shards, and give those that are missing a place.

Directories are independent, so each is a task. Slot s has entry s + 1 of the book. Misses write
to the first, which saves a branch.
"""

import functools

from jagrec.kernels.cpu.spans import Record, Span, piece, span_at
from jagrec.kernels.cpu.threads import Driver
from jagrec.kernels.cpu.vectors import prefetch
from jagrec.kernels.directories import ENTRY, HOME, IS_DIRTY, STAMP, USES
from jagrec.support.jit import inlined

_CANDIDATES = 16  # A victim is the worst of this many slots, which the hand then passes.
_CALLS_IN_A_STEP = 2  # LFU spares rows this recent: they were fetched for a step that is not over.
_AHEAD = 32  # Ids between a prefetch and its use.
_SHARED = "Visit[] int64[] int64[] int64[] int64 int64"


@functools.cache
def finder() -> Driver:
    return Driver(_find, f"{_SHARED} int64[] int64")


@functools.cache
def admitter() -> Driver:
    return Driver(_admit, f"{_SHARED} int64[]")


def _find(
    task: int,
    _tasks: int,
    _worker: int,
    visits: Span,
    ids: Span,
    slots: Span,
    missed: Span,
    counts: int,
    writes: int,
    runs: Span,
    last_tick: int,
) -> bool:
    visit = visits[task]
    own = span_at(visit.directory, 1, "Directory")[0]
    places = span_at(own.places_at, own.height, "int32")
    book = span_at(own.book_at, (own.capacity + 1) * ENTRY, "int32")
    tick, count, held = own.tick + 1, visit.start, 0
    if tick == last_tick:
        tick //= 2
        for at in range(STAMP, len(book), ENTRY):
            book[at] = max(book[at] - tick, 0)
    book[STAMP] = tick
    for run in range(visit.first_run, visit.end_run):
        first, end = runs[2 * run], runs[2 * run + 1]
        sign = -1 if own.capacity else 1
        for i in range(first, end):
            prefetch(places, ids[min(i + _AHEAD, end - 1)], 1)
            slots[i] = slot = sign * places[ids[i]] - 1
            missed[count] = i
            count += slot < 0
        for i in range(first, end if own.capacity else first):
            prefetch(book, max(slots[min(i + _AHEAD, end - 1)] + 1, 0) * ENTRY, 1)
            at = max(slots[i] + 1, 0) * ENTRY
            held += book[at + STAMP] != tick
            book[at + STAMP] = tick
            book[at + USES] = min(book[at + USES] + counts, last_tick)
            book[at + IS_DIRTY] |= writes
    own.tick, own.missed, own.held = tick, count - visit.start, held
    return True


def _admit(
    task: int,
    _tasks: int,
    _worker: int,
    visits: Span,
    ids: Span,
    slots: Span,
    missed: Span,
    counts: int,
    writes: int,
    lists: Span,
) -> bool:
    visit = visits[task]
    own = span_at(visit.directory, 1, "Directory")[0]
    places = span_at(own.places_at, own.height, "int32")
    row_of = span_at(own.row_of_at, own.capacity or own.height, "int64")
    book = span_at(own.book_at, (own.capacity + 1) * ENTRY, "int32")
    written = loaded = born = visit.start
    for j in range(visit.start, visit.start + own.missed):
        row = ids[missed[j]]
        home = places[row]
        if not own.capacity:
            if not home:
                row_of[own.homes], born = row, _list(lists, 2, born, own.homes, row)
                own.homes += 1
                places[row] = own.homes
            slots[missed[j]] = places[row] - 1
            continue
        if home < 0:  # It came earlier in this batch.
            slots[missed[j]] = -1 - home
            book[-home * ENTRY + USES] += counts
            continue
        slot = own.filled if own.filled < own.capacity else _victim(own, book)
        at = (slot + 1) * ENTRY
        if slot == own.filled:
            own.filled += 1
        else:
            if book[at + IS_DIRTY]:
                if not book[at + HOME]:
                    own.homes += 1
                    book[at + HOME] = own.homes
                written = _list(lists, 0, written, slot, book[at + HOME] - 1)
            places[row_of[slot]] = book[at + HOME]
            own.evictions += 1
        if home:
            loaded = _list(lists, 1, loaded, slot, home - 1)
        else:
            born = _list(lists, 2, born, slot, row)
        places[row], row_of[slot], slots[missed[j]] = -1 - slot, row, slot
        book[at + HOME], book[at + STAMP] = home, own.tick
        book[at + USES], book[at + IS_DIRTY] = counts, writes
    own.written, own.loaded, own.born = written, loaded, born
    return True


@inlined
def _victim(own: Record, book: Span) -> int:
    least, slot, seen, hand = 2**63 - 1, -1, 0, own.hand
    while seen < _CANDIDATES or slot < 0:
        hand = hand + 1 if hand + 1 < own.capacity else 0
        at = (hand + 1) * ENTRY
        score = stamp = book[at + STAMP] + 0
        if own.by_frequency:
            score |= book[at + USES] << 31 | (own.tick - stamp <= _CALLS_IN_A_STEP) << 62
        is_worse = (score < least) & (stamp != own.tick)
        least, slot = score if is_worse else least, hand if is_worse else slot
        seen += 1
    own.hand = hand
    return slot


@inlined
def _list(lists: Span, kind: int, at: int, slot: int, other: int) -> int:
    piece(lists, 2 * kind, 6)[at], piece(lists, 2 * kind + 1, 6)[at] = slot, other
    return at + 1

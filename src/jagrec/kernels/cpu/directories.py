"""Find rows in the directories of offloaded shards, and give those that are missing a place.

Directories are independent, so each is a task. Slot s has entry s + 1. Misses write to the
first entry, which saves a branch.
"""

from jagrec.kernels.cpu.language import Record, Span, piece, prefetch, span_at
from jagrec.kernels.cpu.threads import driver
from jagrec.kernels.records import ENTRY, HOME, IS_DIRTY, STAMP, USES
from jagrec.support.jit import inlined

_CANDIDATES = 16  # A victim is the worst of this many slots, which the hand then passes.
_CALLS_IN_A_STEP = 2  # LFU spares rows this recent: they were fetched for a step that is not over.
_AHEAD = 32  # Ids between a prefetch and its use.
_SHARED = "Visit[] int64[] int64[] int64[] int64 int64"


@driver(f"{_SHARED} int64[] int64")
def find_rows(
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
    """Write the slot of each id that has one, and list the positions of the others in `missed`."""
    visit = visits[task]
    directory = span_at(visit.directory, 1, "Directory")[0]
    places = span_at(directory.places_at, directory.height, "int32")
    entries = span_at(directory.entries_at, (directory.capacity + 1) * ENTRY, "int32")
    tick, count, held = directory.tick + 1, visit.start, 0
    if tick == last_tick:
        tick //= 2
        for at in range(STAMP, len(entries), ENTRY):
            entries[at] = max(entries[at] - tick, 0)
    entries[STAMP] = tick
    for run in range(visit.first_run, visit.end_run):
        first, end = runs[2 * run], runs[2 * run + 1]
        sign = -1 if directory.capacity else 1
        for i in range(first, end):
            prefetch(places, ids[min(i + _AHEAD, end - 1)], 1)
            slots[i] = slot = sign * places[ids[i]] - 1
            missed[count] = i
            count += slot < 0
        for i in range(first, end if directory.capacity else first):
            prefetch(entries, max(slots[min(i + _AHEAD, end - 1)] + 1, 0) * ENTRY, 1)
            at = max(slots[i] + 1, 0) * ENTRY
            held += entries[at + STAMP] != tick
            entries[at + STAMP] = tick
            entries[at + USES] = min(entries[at + USES] + counts, last_tick)
            entries[at + IS_DIRTY] |= writes
    directory.tick, directory.missed, directory.held = tick, count - visit.start, held
    return True


@driver(f"{_SHARED} int64[]")
def admit_rows(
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
    """Give the misses slots, and list the write-backs, loads and fills that this needs."""
    visit = visits[task]
    directory = span_at(visit.directory, 1, "Directory")[0]
    places = span_at(directory.places_at, directory.height, "int32")
    row_of = span_at(directory.row_of_at, directory.capacity or directory.height, "int64")
    entries = span_at(directory.entries_at, (directory.capacity + 1) * ENTRY, "int32")
    written = loaded = initialised = visit.start
    for j in range(visit.start, visit.start + directory.missed):
        row = ids[missed[j]]
        home = places[row]
        if not directory.capacity:
            if not home:
                row_of[directory.homes] = row
                initialised = _list(lists, 2, initialised, directory.homes, row)
                directory.homes += 1
                places[row] = directory.homes
            slots[missed[j]] = places[row] - 1
            continue
        if home < 0:  # It came earlier in this batch.
            slots[missed[j]] = -1 - home
            entries[-home * ENTRY + USES] += counts
            continue
        is_full = directory.filled >= directory.capacity
        slot = _victim(directory, entries) if is_full else directory.filled
        at = (slot + 1) * ENTRY
        if not is_full:
            directory.filled += 1
        else:
            if entries[at + IS_DIRTY]:
                if not entries[at + HOME]:
                    directory.homes += 1
                    entries[at + HOME] = directory.homes
                written = _list(lists, 0, written, slot, entries[at + HOME] - 1)
            places[row_of[slot]] = entries[at + HOME]
            directory.evictions += 1
        if home:
            loaded = _list(lists, 1, loaded, slot, home - 1)
        else:
            initialised = _list(lists, 2, initialised, slot, row)
        places[row], row_of[slot], slots[missed[j]] = -1 - slot, row, slot
        entries[at + HOME], entries[at + STAMP] = home, directory.tick
        entries[at + USES], entries[at + IS_DIRTY] = counts, writes
    directory.written, directory.loaded, directory.initialised = written, loaded, initialised
    return True


@inlined
def _victim(directory: Record, entries: Span) -> int:
    least, slot, seen, hand = 2**63 - 1, -1, 0, directory.hand
    while seen < _CANDIDATES or slot < 0:
        hand = hand + 1 if hand + 1 < directory.capacity else 0
        at = (hand + 1) * ENTRY
        score = stamp = entries[at + STAMP] + 0
        if directory.by_frequency:
            score |= entries[at + USES] << 31 | (directory.tick - stamp <= _CALLS_IN_A_STEP) << 62
        is_worse = (score < least) & (stamp != directory.tick)
        least, slot = score if is_worse else least, hand if is_worse else slot
        seen += 1
    directory.hand = hand
    return slot


@inlined
def _list(lists: Span, kind: int, at: int, slot: int, other: int) -> int:
    piece(lists, 2 * kind, 6)[at], piece(lists, 2 * kind + 1, 6)[at] = slot, other
    return at + 1

"""The multi-probe map: one launch finds the hits of all maps, and a second places the new ids.

The first splits the ids among threads, and the second the buckets, so no two write one owner.
Between the two, a miss has a code in the place of its row: see `_miss_code`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels import slots as outcomes
from jagrec.kernels.cpu.language import (
    Record,
    Span,
    part,
    piece,
    prefetch,
    raise_to,
    span_at,
)
from jagrec.kernels.cpu.probe_windows import (
    FULL,
    free_slot,
    home_slot,
    own_slot,
    prefetch_window,
    shared_row,
)
from jagrec.kernels.cpu.rng import next_key
from jagrec.kernels.cpu.threads import count_workers, driver
from jagrec.kernels.slots import CERTAIN, DROPPED, EMPTY, Probed, Run, Slots
from jagrec.support.jit import inlined, lowest_bit

_BYTES_AN_ID = 128
_WINDOWS_AHEAD = 3  # Between a prefetch and its use.
_BLOCK = 62  # Ids whose home slots are tried together. A mask has a bit for each.
_COUNTS = len(outcomes.OUTCOMES)
_DIGITS, _SIGN = 256, np.uint64(1 << 63)
_RUN_SHIFT = 40  # A miss is listed as its run, and under that its position.
_POSITION = (1 << _RUN_SHIFT) - 1


def probe(maps: Sequence[Slots], runs: Sequence[Run], ids: Tensor, rows: Tensor) -> list[Probed]:
    records = _words([(*how, *_spans(*tensors)) for how, *tensors in maps])
    sizes, listed = [0] * len(maps), _words(runs)
    for run in runs:
        sizes[run.map] += run.end - run.start
    total = sum(sizes)
    workers = count_workers(total * _BYTES_AN_ID)
    _find.complete(4 * workers, workers, records, listed, total, ids, rows)

    # A task is a map, a range of its slots, and where it lists those that were taken over.
    tasks, room = [], 0
    for m, (how, owners, *_) in enumerate(maps):
        held = len(owners) // how.bucket_size
        parts = min(held, -(-sizes[m] * workers // max(total, 1))) * how.writes
        for p in range(parts):
            ends = (held * i // parts * how.bucket_size for i in (p, p + 1))
            tasks.append((m, *ends, room))
            room += sizes[m] * how.evicts
    counts, taken = np.zeros((len(maps), _COUNTS), np.int64), np.empty(room, np.int64)
    lists: list[list[np.ndarray]] = [[taken[:0]] for _ in maps]
    if tasks:
        by_task = np.zeros((len(tasks), _COUNTS), np.int64)
        scratch = np.empty(workers * (2 * max(sizes) + _DIGITS), np.int64)
        outputs = map(torch.from_numpy, (by_task, taken, scratch))
        inputs = records, listed, _words(tasks), ids, rows
        _place.complete(len(tasks), workers, *inputs, *outputs, workers)
        for (m, _, _, start), found in zip(tasks, by_task, strict=True):
            counts[m] += found
            lists[m].append(taken[start : start + found[outcomes.TOOK_OVER]])
        counts[:, outcomes.HIT] = np.array(sizes) * [m.probing.writes for m in maps] - counts.sum(1)
    return list(map(Probed, counts, map(np.concatenate, lists)))


def _words(records: Sequence[Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.array(records, np.int64))


def _spans(owners: Tensor, stamps: Tensor, pinned: Tensor) -> tuple[int, ...]:
    return owners.data_ptr(), stamps.data_ptr(), len(owners), pinned.data_ptr(), len(pinned)


@inlined
def _miss_code(home: int, is_full: bool) -> int:
    """A number below DROPPED that holds the home slot, and in its lowest bit `is_full`."""
    return -2 * home - 4 + is_full


@inlined
def _home_in(code: int) -> int:
    return (~code >> 1) - 1


@driver("Slots[] Run[] int64 int64[] int64[]")
def _find(
    task: int, tasks: int, _worker: int, maps: Span, runs: Span, total: int, ids: Span, rows: Span
) -> bool:
    low, high, passed = total * task // tasks, total * (task + 1) // tasks, 0
    for r in range(len(runs)):
        run, slots = runs[r], maps[runs[r].map]
        start = run.start + max(low - passed, 0)
        end, passed = min(run.start + high - passed, run.end), passed + run.end - run.start
        for first in range(start, end, _BLOCK):
            last = min(first + _BLOCK, end)
            _find_block(slots, run.stamp, part(ids, first, last), part(rows, first, last))
    return True


@inlined
def _find_block(slots: Record, stamp: int, ids: Span, rows: Span) -> None:
    """Find some ids. Seeing one at its home slot takes no branch, and most are there."""
    owners = span_at(slots.owners, slots.held, "int64")
    stamps = span_at(slots.stamps, slots.held, "int64")
    stamping, away = slots.writes and slots.evicts, 0
    for i in range(len(ids)):
        rows[i] = home_slot(slots, ids[i])
        prefetch(owners, rows[i], 1)
        if stamping:
            prefetch(stamps, rows[i], 1)
    for i in range(len(ids) if slots.probes else 0):
        away |= ((owners[rows[i]] != ids[i]) | (ids[i] == EMPTY)) << i
    waiting = away
    for turn in range(-_WINDOWS_AHEAD, _BLOCK):
        if waiting:
            slot, waiting = rows[lowest_bit(waiting)], waiting & waiting - 1
            prefetch(owners, slot + 8, 8)
            if slots.is_crowded:
                prefetch_window(slots, owners, slot)
        if not away:
            break
        if turn >= 0:
            i, away = lowest_bit(away), away & away - 1
            slot = own_slot(slots, owners, stamps, ids[i], rows[i])
            rows[i] = slot if slot >= 0 else _miss_code(rows[i], slot == FULL)
    for i in range(len(ids)):
        if rows[i] >= 0:
            if stamping and stamps[rows[i]] < stamp:
                raise_to(stamps, rows[i], stamp)
            rows[i] += slots.first_row
        elif not slots.writes:
            rows[i] = shared_row(slots, ids[i]) if slots.falls_back else DROPPED


@inlined
def _sorted_by_id(misses: Span, spare: Span, counts: Span, ids: Span) -> Span:
    """A radix sort, which skips the bytes in which no two differ.

    It first tries the highest of those alone. For hashed ids, a few insertions then do the rest.
    """
    differing = 0
    for k in range(len(misses)):
        differing |= ids[misses[k] & _POSITION] ^ ids[misses[0] & _POSITION]
    lowest = 64
    while lowest and not differing >> lowest - 1 & 1:
        lowest -= 1
    enough = 1
    while lowest > 0 and enough < 2 * len(misses):
        lowest, enough = lowest - 8, enough << 8
    for attempt in range(2):
        for shift in range(0 if attempt else max(lowest, 0), 64, 8):
            if differing >> shift & 255:
                _sort_by_digit(misses, spare, counts, ids, shift)
                misses, spare = spare, misses
        if _insertions_sort(misses, ids):
            break
    return misses


@inlined
def _sort_by_digit(misses: Span, into: Span, counts: Span, ids: Span, shift: int) -> None:
    start = 0
    for digit in range(_DIGITS):
        counts[digit] = 0
    for k in range(len(misses)):
        counts[_digit(ids[misses[k] & _POSITION], shift)] += 1
    for digit in range(_DIGITS):
        start, counts[digit] = start + counts[digit], start
    for k in range(len(misses)):
        digit = _digit(ids[misses[k] & _POSITION], shift)
        into[counts[digit]] = misses[k]
        counts[digit] += 1


@inlined
def _digit(raw: int, shift: int) -> int:
    return np.int64((np.uint64(raw) ^ _SIGN) >> np.uint64(shift)) & 255  # type: ignore[return-value]


@inlined
def _insertions_sort(misses: Span, ids: Span) -> bool:
    """Sort by insertion, and give up if that takes more moves than there are misses."""
    moves = 0
    for k in range(1, len(misses)):
        miss, at = misses[k], k
        while at and ids[misses[at - 1] & _POSITION] > ids[miss & _POSITION]:
            misses[at], at = misses[at - 1], at - 1
        misses[at], moves = miss, moves + k - at
        if moves > len(misses):
            return False
    return True


@driver("Slots[] Run[] int64[] int64[] int64[] int64[] int64[] int64[] int64")
def _place(
    task: int,
    _tasks: int,
    worker: int,
    maps: Span,
    runs: Span,
    tasks: Span,
    ids: Span,
    rows: Span,
    all_counts: Span,
    taken: Span,
    all_scratch: Span,
    workers: int,
) -> bool:
    m, low, high, listed = tasks[4 * task], tasks[4 * task + 1], tasks[4 * task + 2], 0
    slots, scratch = maps[m], piece(all_scratch, worker, workers)
    counts = part(all_counts, _COUNTS * task, _COUNTS * (task + 1))
    for r in range(len(runs)):
        for i in range(runs[r].start, runs[r].end if runs[r].map == m else runs[r].start):
            scratch[_DIGITS + listed] = r << _RUN_SHIFT | i
            listed += np.uint64(_home_in(rows[i]) - low) < np.uint64(high - low)  # type: ignore[assignment]
    lists = part(scratch, _DIGITS, _DIGITS + 2 * listed)
    misses = piece(lists, 0, 2)
    if slots.chance == CERTAIN and not slots.evicts:  # Then a full window is the end of it.
        listed = 0
        for k in range(len(misses)):
            i, misses[listed] = misses[k] & _POSITION, misses[k]
            if rows[i] & 1:
                rows[i] = shared_row(slots, ids[i]) if slots.falls_back else DROPPED
            else:
                listed += 1
        counts[outcomes.COLLIDED] = len(misses) - listed
    misses = _sorted_by_id(
        part(misses, 0, listed), part(piece(lists, 1, 2), 0, listed), scratch, ids
    )

    owners = span_at(slots.owners, slots.held, "int64")
    stamps = span_at(slots.stamps, slots.held, "int64")
    raw, row, slot, outcome = 0, 0, -1, outcomes.HIT
    for k in range(listed):
        ahead = rows[misses[min(k + 2 * _WINDOWS_AHEAD, listed - 1)] & _POSITION]
        prefetch(owners, _home_in(ahead), 1)
        prefetch(stamps, _home_in(ahead), 16)
        if ahead & slots.takes_oldest:
            prefetch_window(slots, stamps, _home_in(ahead))
        i, stamp = misses[k] & _POSITION, runs[misses[k] >> _RUN_SHIFT].stamp
        if k == 0 or ids[i] != raw:
            raw, slot, outcome = ids[i], -1, outcomes.NOT_ADMITTED
            if (
                slots.chance == CERTAIN
                or next_key(slots.key, raw) >> 40 & CERTAIN - 1 < slots.chance
            ):
                slot = free_slot(slots, stamps, raw, _home_in(rows[i]), rows[i] & 1)
                outcome = outcomes.COLLIDED
            if slot < 0:
                has_row = slots.falls_back if outcome == outcomes.COLLIDED else slots.reserved
                row = shared_row(slots, raw) if has_row else DROPPED
            else:
                row = slot + slots.first_row
                if stamps[slot] != EMPTY:
                    taken[tasks[4 * task + 3] + counts[outcomes.TOOK_OVER]] = row
                counts[outcomes.INSERTED if stamps[slot] == EMPTY else outcomes.TOOK_OVER] += 1
                owners[slot] = raw
        if slot < 0:
            counts[outcome] += 1
        else:
            stamps[slot] = max(stamps[slot], stamp)
        rows[i] = row
    return True

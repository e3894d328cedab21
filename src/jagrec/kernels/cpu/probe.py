"""The multi-probe map: one launch finds the hits of all maps, and a second places the new ids.

The first splits the ids among threads, and the second the buckets, so no two write one owner.
Between the two, a miss has -2 - (the first row of its window) in the place of its row.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.jit import inlined
from jagrec.kernels.cpu.noise import next_key
from jagrec.kernels.cpu.spans import Record, Span, part, piece, raise_to, span_at
from jagrec.kernels.cpu.threads import Driver, count_workers
from jagrec.kernels.cpu.vectors import prefetch
from jagrec.kernels.slots import (
    CERTAIN,
    COLLIDED,
    DROPPED,
    EMPTY,
    HIT,
    INSERTED,
    NOT_ADMITTED,
    OUTCOMES,
    TOOK_OVER,
    Probed,
    Run,
    Slots,
)
from jagrec.murmur import murmur

_BYTES_AN_ID = 128
_AHEAD = 16  # Ids between a prefetch and its use.
_SCANNED = 16  # Slots that are compared without a branch.
_COUNTS = len(OUTCOMES)
_DIGITS = 256
_RUN_SHIFT = 40  # A miss is listed as its run, and under that its position.
_POSITION = (1 << _RUN_SHIFT) - 1


def probe(maps: Sequence[Slots], runs: Sequence[Run], ids: Tensor, rows: Tensor) -> list[Probed]:
    records = _words([(*how, *_spans(*tensors)) for how, *tensors in maps])
    sizes, listed = [0] * len(maps), _words(runs)
    for run in runs:
        sizes[run.map] += run.end - run.start
    total = sum(sizes)
    workers = count_workers(total * _BYTES_AN_ID)
    _find_driver().complete(4 * workers, workers, records, listed, total, ids, rows)

    # A task is a map, a range of its rows, and where it lists those that were taken over.
    tasks, room = [], 0
    for m, (how, owners, *_) in enumerate(maps):
        held = len(owners) // how.bucket_size
        parts = min(held, -(-sizes[m] * workers // max(total, 1))) * how.writes
        for p in range(parts):
            ends = (how.first_row + held * i // parts * how.bucket_size for i in (p, p + 1))
            tasks.append((m, *ends, room))
            room += sizes[m] * how.evicts
    counts, taken = np.zeros((len(maps), _COUNTS), np.int64), np.empty(room, np.int64)
    lists: list[list[np.ndarray]] = [[taken[:0]] for _ in maps]
    if tasks:
        by_task = np.zeros((len(tasks), _COUNTS), np.int64)
        scratch = np.empty(workers * (2 * max(sizes) + _DIGITS), np.int64)
        outputs = map(torch.from_numpy, (by_task, taken, scratch))
        inputs = records, listed, _words(tasks), ids, rows
        _place_driver().complete(len(tasks), workers, *inputs, *outputs, workers)
        for (m, _, _, start), found in zip(tasks, by_task, strict=True):
            counts[m] += found
            lists[m].append(taken[start : start + found[TOOK_OVER]])
        counts[:, HIT] = np.array(sizes) * [m.probing.writes for m in maps] - counts.sum(1)
    return list(map(Probed, counts, map(np.concatenate, lists)))


def _words(records: Sequence[Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.array(records, np.int64))


def _spans(owners: Tensor, stamps: Tensor, pinned: Tensor) -> tuple[int, ...]:
    return owners.data_ptr(), stamps.data_ptr(), len(owners), pinned.data_ptr(), len(pinned)


@functools.cache
def _find_driver() -> Driver:
    return Driver(_find, "Slots[] Run[] int64 int64[] int64[]")


@functools.cache
def _place_driver() -> Driver:
    return Driver(_place, "Slots[] Run[] int64[] int64[] int64[] int64[] int64[] int64[] int64")


@inlined
def _hash_below(raw: int, limit: int) -> int:
    return np.int64(murmur(np.uint64(raw)) % np.uint64(limit))  # type: ignore[return-value]


@inlined
def _bucket_start(slots: Record, raw: int) -> int:
    return raw % slots.buckets * slots.bucket_size if slots.buckets > 1 else 0


@inlined
def _shared_row(slots: Record, raw: int) -> int:
    span = slots.bucket_size - slots.reserved
    after = span if slots.reserved else 0
    return _bucket_start(slots, raw) + after + _hash_below(raw, slots.reserved or span)


@inlined
def _slot_of(slots: Record, owners: Span, stamps: Span, raw: int, slot: int) -> int:
    """From `slot` on, or -1. Slots never become empty again, so an empty one ends the search."""
    first = _bucket_start(slots, raw) - slots.first_row
    end, left = first + slots.bucket_size - slots.reserved, slots.probes
    while left:
        count = min(left, end - slot, _SCANNED)
        is_near = count < _SCANNED or left == slots.probes
        if not is_near:
            for k in range(_SCANNED):
                is_near |= (owners[slot + k] == raw) | (owners[slot + k] == EMPTY)
        for k in range(slot, slot + count if is_near else slot):
            if owners[k] == EMPTY and stamps[k] == EMPTY:
                return -1
            if owners[k] == raw:
                return k
        slot, left = slot + count if slot + count < end else first, left - count
    return -1


def _find(
    task: int, tasks: int, _worker: int, maps: Span, runs: Span, total: int, ids: Span, rows: Span
) -> bool:
    low, high, passed = total * task // tasks, total * (task + 1) // tasks, 0
    for r in range(len(runs)):
        run, slots = runs[r], maps[runs[r].map]
        start = run.start + max(low - passed, 0)
        end, passed = min(run.start + high - passed, run.end), passed + run.end - run.start
        owners = span_at(slots.owners, slots.held, "int64")
        stamps = span_at(slots.stamps, slots.held, "int64")
        span, stamping = slots.bucket_size - slots.reserved, slots.writes and slots.evicts
        for i in range(start - _AHEAD, end if start < end else start - _AHEAD):
            if i + _AHEAD < end:
                raw = ids[i + _AHEAD]
                row = rows[i + _AHEAD] = _bucket_start(slots, raw) + _hash_below(raw, span)
                prefetch(owners, row - slots.first_row, 1)
                if stamping:
                    prefetch(stamps, row - slots.first_row, 1)
            if i < start:
                continue
            slot = _slot_of(slots, owners, stamps, ids[i], rows[i] - slots.first_row)
            if slot >= 0:
                rows[i] = slot + slots.first_row
                if stamping and stamps[slot] < run.stamp:
                    raise_to(stamps, slot, run.stamp)
            elif slots.writes:
                rows[i] = -2 - rows[i]
            elif not slots.falls_back:
                rows[i] = DROPPED
            elif slots.reserved:
                rows[i] = _shared_row(slots, ids[i])
    return True


@inlined
def _sorted_by_id(misses: Span, spare: Span, counts: Span, ids: Span) -> Span:
    """A radix sort, which skips the bytes in which no two differ."""
    differing = 0
    for k in range(len(misses)):
        differing |= ids[misses[k] & _POSITION] ^ ids[misses[0] & _POSITION]
    for shift in range(0, 64, 8):
        if differing >> shift & 255:
            sign, start = 128 if shift == 56 else 0, 0
            for digit in range(_DIGITS):
                counts[digit] = 0
            for k in range(len(misses)):
                counts[(ids[misses[k] & _POSITION] >> shift & 255) ^ sign] += 1
            for digit in range(_DIGITS):
                start, counts[digit] = start + counts[digit], start
            for k in range(len(misses)):
                digit = (ids[misses[k] & _POSITION] >> shift & 255) ^ sign
                spare[counts[digit]] = misses[k]
                counts[digit] += 1
            misses, spare = spare, misses
    return misses


@inlined
def _is_among(ascending: Span, value: int) -> bool:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low < len(ascending) and ascending[low] == value


@inlined
def _free_slot(slots: Record, stamps: Span, raw: int, slot: int) -> int:
    """From `slot` on, or -1. An empty one's stamp is older than any other."""
    pinned = span_at(slots.pinned, slots.pins, "int64")
    first = _bucket_start(slots, raw) - slots.first_row
    end, left = first + slots.bucket_size - slots.reserved, slots.probes
    best, limit = -1, slots.now * slots.evicts
    while left:
        count = min(left, end - slot, _SCANNED)
        is_near = count < _SCANNED
        if not is_near:
            for k in range(_SCANNED):
                is_near |= stamps[slot + k] < limit
        for k in range(slot, slot + count if is_near else slot):
            if stamps[k] == EMPTY:
                return k
            if stamps[k] < limit and not _is_among(pinned, k + slots.first_row):
                if not slots.takes_oldest:
                    return k
                best, limit = k, stamps[k]
        slot, left = slot + count if slot + count < end else first, left - count
    return best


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
            listed += np.uint64(-2 - rows[i] - low) < np.uint64(high - low)  # type: ignore[assignment]
    lists = part(scratch, _DIGITS, _DIGITS + 2 * listed)
    misses = _sorted_by_id(piece(lists, 0, 2), piece(lists, 1, 2), scratch, ids)

    owners = span_at(slots.owners, slots.held, "int64")
    stamps = span_at(slots.stamps, slots.held, "int64")
    raw, row, slot, outcome = 0, 0, -1, HIT
    for k in range(listed):
        ahead = -2 - rows[misses[min(k + _AHEAD, listed - 1)] & _POSITION] - slots.first_row
        prefetch(stamps, ahead, 16)
        prefetch(owners, ahead, 1)
        i, stamp = misses[k] & _POSITION, runs[misses[k] >> _RUN_SHIFT].stamp
        if k == 0 or ids[i] != raw:
            raw, slot, outcome = ids[i], -1, NOT_ADMITTED
            if (
                slots.chance == CERTAIN
                or next_key(slots.key, raw) >> 40 & CERTAIN - 1 < slots.chance
            ):
                slot = _free_slot(slots, stamps, raw, -2 - rows[i] - slots.first_row)
                outcome = COLLIDED
            if slot < 0:
                has_row = slots.falls_back if outcome == COLLIDED else slots.reserved
                row = _shared_row(slots, raw) if has_row else DROPPED
            else:
                row = slot + slots.first_row
                if stamps[slot] != EMPTY:
                    taken[tasks[4 * task + 3] + counts[TOOK_OVER]] = row
                counts[INSERTED if stamps[slot] == EMPTY else TOOK_OVER] += 1
                owners[slot] = raw
        if slot < 0:
            counts[outcome] += 1
        else:
            stamps[slot] = max(stamps[slot], stamp)
        rows[i] = row
    return True

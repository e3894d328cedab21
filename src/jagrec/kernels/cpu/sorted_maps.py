"""The heavy steps of a sorted id map. Its columns are int64, and in the order of its ids."""

import math

import numpy as np

from jagrec.kernels.cpu.language import (
    LANES,
    Span,
    compare,
    copy_span,
    part,
    prefetch,
    span_at,
)
from jagrec.kernels.cpu.threads import driver
from jagrec.support.jit import array_kernel, inlined, lowest_bit

BY_COUNT, BY_AGE, BY_BOTH = range(3)  # The scores that `list_below` knows.
_SEARCHES = 32  # Run in step, so that their cache misses overlap.
_SCANNED = 64  # Scores that are compared at once.


@driver("int64[] int64[] int64[] int64[] int64[] int64[]")
def find_ids(
    task: int,
    tasks: int,
    _worker: int,
    ids: Span,
    counts: Span,
    column: Span,
    wanted: Span,
    places: Span,
    values: Span,
) -> bool:
    """Write each id's entry, or the complement of where it would go; and its value in `column`."""
    last, end = len(ids) - 1, len(wanted) * (task + 1) // tasks
    for first in range(len(wanted) * task // tasks, end, _SEARCHES):
        stop = min(first + _SEARCHES, end)
        keys, found, size = part(wanted, first, stop), part(places, first, stop), len(ids)
        for i in range(len(keys)):
            found[i] = 0
        while size > LANES:
            half = size >> 1
            for i in range(len(keys)):
                at, key = found[i], keys[i]
                middle = ids[at + half]
                # The sign of middle - key, whatever overflows. A comparison would become a branch.
                is_below = (middle - key ^ (middle ^ key) & (middle - key ^ middle)) >> 63
                found[i] = at = at + (size - half & is_below)
                prefetch(ids, at + (half >> 1), 1)
            size = half
        for i in range(len(keys)):
            if found[i] + LANES <= len(ids):
                found[i] += lowest_bit(~compare(ids, found[i], "<", keys[i]))
            else:
                while found[i] <= last and ids[found[i]] < keys[i]:
                    found[i] += 1
        for i in range(len(keys)):
            prefetch(counts, found[i], 1)
            prefetch(column, found[i], 1)
        for i in range(len(keys)):
            at = min(found[i], last)
            is_own = (ids[at] == keys[i]) & (counts[at] > 0)
            values[first + i] = column[last + (at - last) * is_own]
            found[i] ^= np.int64(is_own) - 1
    return True


@array_kernel("int64[]! int64[]! int64[]!")
def count_runs(ids: np.ndarray, steps: np.ndarray, counts: np.ndarray) -> int:
    """Keep each of the sorted ids once, with its count and last step. Returns how many are left."""
    kept = -1
    for i in range(len(ids)):
        is_same = kept >= 0 and ids[i] == ids[kept]
        count, step = counts[max(kept, 0)] * is_same, steps[max(kept, 0)] * is_same
        kept += not is_same
        ids[kept], counts[kept], steps[kept] = ids[i], count + 1, max(step, steps[i])
    return kept + 1


@inlined
def _score(kind: int, count: int, age: int) -> float:
    score = float(count) if kind == BY_COUNT else -float(age) if kind == BY_AGE else count / age
    return -math.inf if count == 0 else score


@array_kernel("int64 int64[] int64[] int64 int64 float64[] int64[]! float64[]!")
def list_below(
    kind: int,
    counts: np.ndarray,
    steps: np.ndarray,
    step: int,
    end: int,
    limit: np.ndarray,
    places: np.ndarray,
    scores: np.ndarray,
) -> tuple[int, int]:
    """List the entries before `end` that score below limit[0], last first, while there is room.

    Returns how many it has listed, and where it has stopped.
    """
    listed, most = 0, limit[0]
    while end and listed + _SCANNED <= len(places):
        start, is_any = max(end - _SCANNED, 0), False
        some, last = counts[start:end], steps[start:end]
        for i in range(len(some) if kind == BY_COUNT else 0):  # One loop each, to be vectorized.
            is_any |= _score(BY_COUNT, some[i], 1) < most
        for i in range(len(some) if kind == BY_AGE else 0):
            is_any |= _score(BY_AGE, some[i], step + 1 - last[i]) < most
        for i in range(len(some) if kind == BY_BOTH else 0):
            is_any |= _score(BY_BOTH, some[i], step + 1 - last[i]) < most
        for i in range(len(some) - 1 if is_any else -1, -1, -1):
            places[listed], scores[listed] = start + i, _score(kind, some[i], step + 1 - last[i])
            listed += scores[listed] < most
        end = start
    return listed, end


@driver("int64[] int64 int64[] int64[] int64[]")
def replace_entries(
    task: int,
    _tasks: int,
    _worker: int,
    columns: Span,
    size: int,
    leaving: Span,
    before: Span,
    all_new: Span,
) -> bool:
    """In one column, remove the entries at `leaving`, and insert new[i] before entry before[i].

    Both ascend. An entry moves once, by what was inserted less what was removed ahead of it. Those
    that move down go first to last, and the others last to first, so none is overwritten too soon.
    """
    column, count = span_at(columns[task], size, "int64"), len(leaving)
    new, gone, come, start = part(all_new, task * count, (task + 1) * count), 0, 0, 0
    while gone < count or come < count:
        is_arrival = gone == count or (come < count and before[come] <= leaving[gone])
        end = before[come] if is_arrival else leaving[gone]
        if come < gone:
            copy_span(
                part(column, start + come - gone, end + come - gone), part(column, start, end)
            )
        start, come, gone = end + 1 - is_arrival, come + is_arrival, gone + 1 - is_arrival
    end = size
    while gone or come:
        is_arrival = gone == 0 or (come > 0 and before[come - 1] > leaving[gone - 1])
        start = before[come - 1] if is_arrival else leaving[gone - 1] + 1
        if come > gone:
            copy_span(
                part(column, start + come - gone, end + come - gone), part(column, start, end)
            )
        end, come, gone = start - 1 + is_arrival, come - is_arrival, gone - 1 + is_arrival
        if is_arrival:
            column[start + come - gone] = new[come]
    return True

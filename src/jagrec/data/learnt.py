"""What a run remembers of its data, to notice a file that comes again, or comes too late."""

import datetime
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jagrec.data.columns.schema import Column
from jagrec.data.reading.sources import Source
from jagrec.data.values.hashing import mixed

# A source is known by the values of its first rows, whatever its name and format.
_MARKED_ROWS, _FEWEST_ROWS = 1000, 5
_ODD_TIMES = 20  # Of the latest, which may be typing errors.
Learnt = dict[str, Any]  # "marks": the source that had each; and "latest": a time, or None.


def marks_of(bounds: Sequence[int], words: Callable[[int, int], np.ndarray]) -> list[str | None]:
    """Return a mark for the rows between each two bounds, unless they are so few as to recur.

    Args:
        words: Returns [rows, values] integers that stand for the rows from one to another.
    """
    marks: list[str | None] = []
    for first, end in itertools.pairwise(bounds):
        if end - first < _FEWEST_ROWS:
            marks.append(None)
            continue
        rows = words(first, min(end, first + _MARKED_ROWS)).astype(np.uint64)
        salted = mixed(mixed(rows) + np.arange(rows.shape[1], dtype=np.uint64))
        marks.append(f"{mixed(salted.sum(axis=1)).sum():016x}")
    return marks


def learnt_from(
    sources: Sequence[Source],
    marks: Sequence[str | None],
    times: np.ndarray | None,
    earlier: Mapping[str, Any] | None = None,
) -> Learnt:
    earlier = earlier or {"marks": {}, "latest": None}
    named = {mark: one.origin for mark, one in zip(marks, sources, strict=True) if mark}
    latest = [one for one in (earlier["latest"], _latest(times)) if one is not None]
    return {"marks": earlier["marks"] | named, "latest": max(latest, default=None)}


def mistakes_in(
    sources: Sequence[Source],
    marks: Sequence[str | None],
    times: Sequence[np.ndarray],
    column: Column | None,
    earlier: Mapping[str, Any],
) -> list[str]:
    """Return what shows that a source is not the model's next. `times` are of each, if any."""
    found, seen = [], dict[str, str]()
    for source, mark in zip(sources, marks, strict=True):
        if mark in earlier["marks"]:
            same = earlier["marks"][mark]
            found.append(f"{source.origin} has been learnt already: it starts as {same} did.")
        elif mark in seen:
            found.append(f"{source.origin} has the same rows as {seen[mark]}.")
        elif mark:
            seen[mark] = source.origin
    for source, own in zip(sources, times, strict=False):
        own, latest = own[np.isfinite(own)], earlier["latest"]
        if column and latest is not None and len(own) and (middle := np.median(own)) < latest:
            found.append(
                f"{source.origin} is out of order: half of its rows are from "
                f"{_shown(middle, column)} or before, and the model has learnt up to "
                f"{_shown(latest, column)}."
            )
    return found


def _latest(times: np.ndarray | None) -> float | None:
    if times is None:
        return None
    count = min(_ODD_TIMES, len(times) // 100) + 1
    parts = (times[first : first + (1 << 20)] for first in range(0, len(times), 1 << 20))
    tops = [_largest(part[np.isfinite(part)], count) for part in parts]
    found = _largest(np.concatenate([times[:0], *tops]), count)
    return float(found.min()) if len(found) else None


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.partition(values, -count)[-count:] if len(values) > count else values


def _shown(time: float, column: Column) -> str:
    if not column.is_date or not 0 <= time < 2e11:
        return f"{column.name} {time:g}"
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%d %H:%M:%S}"

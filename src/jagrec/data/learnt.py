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
_ODD_TIMES, _SAMPLED_TIMES = 20, 100_000
Learnt = dict[str, Any]  # "marks": the source that had each; and "latest": a time, or None.


def marks_of(bounds: Sequence[int], words: Callable[[int, int], np.ndarray]) -> list[np.ndarray]:
    """Return, for the rows between each two bounds, a hash of the first 5, the first 6, and so on.

    The last is the source's mark. The others find a shorter source that it starts with. Fewer rows
    could recur by chance.

    Args:
        words: Returns [rows, values] integers that stand for the rows from one to another.
    """
    marks = []
    for first, end in itertools.pairwise(bounds):
        if end - first < _FEWEST_ROWS:
            marks.append(np.empty(0, np.uint64))
            continue
        rows = words(first, min(end, first + _MARKED_ROWS)).astype(np.uint64)
        salted = mixed(mixed(rows) + np.arange(rows.shape[1], dtype=np.uint64))
        marks.append(mixed(salted.sum(axis=1)).cumsum()[_FEWEST_ROWS - 1 :])
    return marks


def learnt_from(
    sources: Sequence[Source],
    marks: Sequence[np.ndarray],
    times: np.ndarray | None,
    earlier: Mapping[str, Any] | None = None,
) -> Learnt:
    earlier = earlier or {"marks": {}, "latest": None}
    pairs = zip(marks, sources, strict=True)
    named = {f"{own[-1]:016x}": one.origin for own, one in pairs if len(own)}
    # The new time holds also if it is earlier, so that --force gets past a wrong one.
    latest = None if times is None else _latest(times)
    return {
        "marks": earlier["marks"] | named,
        "latest": earlier["latest"] if latest is None else latest,
    }


def mistakes_in(
    sources: Sequence[Source],
    marks: Sequence[np.ndarray],
    times: Sequence[np.ndarray],
    column: Column | None,
    earlier: Mapping[str, Any],
) -> list[str]:
    """Return what shows that a source is not the model's next. `times` are of each, if any."""
    found, seen = [], dict[str, str]()
    for source, own in zip(sources, marks, strict=True):
        starts = [f"{mark:016x}" for mark in own.tolist()]
        if same := next(filter(None, map(earlier["marks"].get, starts)), None):
            found.append(f"{source.origin} has been learnt already: it starts as {same} did.")
        elif same := next(filter(None, map(seen.get, starts)), None):
            found.append(f"{source.origin} starts with the same rows as {same}.")
        seen |= dict.fromkeys(starts[-1:], source.origin)
    for source, own in zip(sources, times, strict=False):
        own, latest = own[np.isfinite(own)], earlier["latest"]
        if column and latest is not None and len(own) and (middle := np.median(own)) < latest:
            found.append(
                f"{source.origin} is out of order: half of its rows are from "
                f"{_shown(middle, column)} or before, and the model has learnt up to "
                f"{_shown(latest, column)}."
            )
    return found


def _latest(times: np.ndarray) -> float | None:
    """Times far beyond the others, and the very latest few, may be typing errors."""
    sample = times[:: len(times) // _SAMPLED_TIMES + 1]
    if not len(sample := sample[np.isfinite(sample)]):
        return None
    early, late = np.quantile(sample, [0.1, 0.9], method="nearest")
    count, limit = min(_ODD_TIMES, len(times) // 100) + 1, 2 * late - early
    parts = (times[first : first + (1 << 20)] for first in range(0, len(times), 1 << 20))
    tops = [_largest(part[np.isfinite(part) & (part <= limit)], count) for part in parts]
    return float(_largest(np.concatenate(tops), count).min())


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.partition(values, -count)[-count:] if len(values) > count else values


def _shown(time: float, column: Column) -> str:
    if not column.is_date or not 0 <= time < 2e11:
        return f"{column.name} {time:g}"
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%d %H:%M:%S}"

"""Fit the features on the training rows alone, and write both parts with them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jagrec.data.arrays import Arrays, take_rows
from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, WEIGHT, Label
from jagrec.data.columns.survey import Report
from jagrec.data.dense import DenseInputs
from jagrec.data.features import Features
from jagrec.data.preparing.array_files import ArrayFiles
from jagrec.data.preparing.newcomers import REFIT, Newcomers, packed
from jagrec.data.preparing.splits import Split
from jagrec.data.preparing.staging import Staged
from jagrec.data.reading.joins import Lookup
from jagrec.data.reading.sources import prefetched
from jagrec.data.vocabulary import Vocabulary, VocabularyIndex
from jagrec.support.errors import InputError, quoted
from jagrec.support.jit import array_kernel

PARTS = "train", "valid"
_FEW_ROWS, _MANY_ROWS = 50_000, 1_000_000
_MANY_VALUES, _MANY_RARE = 100, 0.1


class Fitted(NamedTuple):
    features: Features
    min_count: int | None
    rows: np.ndarray  # Of each code, with the columns' codes end to end.
    newcomers: dict[int, Newcomers]  # By column.
    refit_rows: np.ndarray | None  # As `rows`, with the newcomers, if there are any.


class Tally(NamedTuple):
    """What one pass finds. Counts are for each code, with the columns' codes end to end."""

    bases: np.ndarray  # Where each column's start.
    counts: np.ndarray
    held_counts: np.ndarray
    arrivals: np.ndarray
    moments: dict[str, "Moments"]  # Of the training rows' numbers, labels and weights.


def tally(staged: Staged, split: Split, report: Report) -> Tally:
    bases = _bases(staged)
    counts, arrivals = np.zeros((2, bases[-1]), np.int64)
    held_counts = np.zeros(bases[-1], np.int32)
    moments: dict[str, Moments] = {}
    arrived, can_validate = 0, "weights" not in staged.files.index
    for done, run, is_valid in _runs(staged, split):
        part, held = _part(run, ~is_valid), _part(run, is_valid)
        if "weights" in part:  # A row with no weight teaches nothing, of its ids either.
            can_validate = can_validate or bool(run["weights"][is_valid].any())
            part, held = _part(part, part["weights"] > 0), _part(held, held["weights"] > 0)
        for name in {"numbers", "labels", "weights"} & set(part):
            values = _columns(part[name])
            moments.setdefault(name, Moments(values.shape[1])).add(values)
        for name, first in _coded(staged) if staged.hasher is None else ():
            arrived = _count(_columns(part[name]), bases[first:], counts, arrivals, arrived)
            codes = _columns(held[name])
            np.add.at(held_counts, codes + bases[first : first + codes.shape[1]], np.int32(1))
        report("Counting", done)
    if not can_validate:
        origin = staged.valid.origin or staged.train.origin
        name = quoted(staged.schema.names(WEIGHT)[0])
        raise InputError(f"{origin}: {name} is 0 in all validation rows. Hold out other rows.")
    return Tally(bases, counts, held_counts, arrivals, moments)


def fit(staged: Staged, split: Split, lookups: Sequence[Lookup], report: Report) -> Fitted:
    bases, counts, held_counts, arrivals, moments = tally(staged, split, report)
    least, most, *statistics = moments["labels"].scaling().tolist()
    for about in zip(staged.schema.labels, least, most, moments["labels"].count, strict=True):
        _check_label(staged, *about)
    statistics.append(moments["weights"].scaling()[2].item() if "weights" in moments else 1.0)

    # Values that are seen once fill large tables, and end the learning after one epoch. That is
    # worth what they tell only where they are few, or where there is little else to learn from.
    training_rows = split.rows - split.valid_rows
    is_sparse = 4 * np.count_nonzero(counts == 1) > training_rows
    most_rows = _FEW_ROWS if is_sparse else _MANY_ROWS
    min_count = staged.config.min_count or (1 if training_rows <= most_rows else 3)
    vocabularies, popularity, rows = [], {}, np.empty(bases[-1], np.int32)
    newcomers, refit_rows = {}, np.empty_like(rows)
    for i, dictionary in enumerate(staged.dictionaries):
        mine = slice(bases[i], bases[i + 1])
        vocabulary = _vocabulary(
            staged, i, counts[mine] * (counts[mine] >= min_count), arrivals[mine]
        )
        rows[mine] = VocabularyIndex([vocabulary]).rows(dictionary.values())  # As in prediction.
        vocabularies.append(vocabulary)
        totals = (counts[mine] + held_counts[mine]) * (held_counts[mine] > 0)
        is_new = (rows[mine] < vocabulary.unknown_rows) & (totals >= min_count)
        new = _most_frequent(totals * is_new, arrivals[mine], _free_rows(staged, len(vocabulary)))
        refit_rows[mine] = rows[mine]
        refit_rows[bases[i] + new] = len(vocabulary) + np.arange(len(new))
        is_single, new_popularity = i < len(staged.schema.of_kind(CATEGORICAL)), None
        if is_single and len(vocabulary.values) >= _MANY_VALUES and not is_sparse:
            both = _popularity(vocabulary, rows[mine], counts[mine], totals[new])
            popularity[i], new_popularity = np.split(both, [len(vocabulary)])
        if len(new):
            newcomers[i] = Newcomers(dictionary.values()[new], new_popularity)
    numbers = moments["numbers"]
    inputs = staged.schema.number_inputs  # A vector is missing as a whole, so it has one flag.
    is_first = [i == 0 or inputs[i - 1] != one for i, one in enumerate(inputs)]
    flagged = np.flatnonzero(numbers.missing * numbers.count * is_first)
    dense = DenseInputs(numbers.scaling(), flagged, **packed(popularity))
    features = Features(staged.schema, dense, vocabularies, lookups, *statistics)
    limit = None if staged.hasher else min_count
    return Fitted(features, limit, rows, newcomers, refit_rows if newcomers else None)


def write(
    staged: Staged,
    split: Split,
    fitted: Fitted,
    time: int | None,
    files: ArrayFiles,
    report: Report,
) -> dict[str, Any]:
    """Write both parts, and return for each the share of each column's ids that are unknown.

    Args:
        time: Among the time columns, that of the events.
    """
    bases = _bases(staged)
    shared = np.array([one.unknown_rows for one in fitted.features.vocabularies], np.int32)
    unknown, totals = np.zeros((2, len(PARTS), len(shared)))
    written = [len(history.clock) if (history := fitted.features.history) else 0, 0]

    def encoded(part: Arrays, p: int) -> Arrays:
        if "actors" in part and time is None:  # Held-out rows come after all, as later ones will.
            rows = written[p] + np.arange(len(part["ids"]), dtype=np.float64)
            part["clock"] = rows if PARTS[p] == "train" else rows * np.nan
            written[p] += len(rows)
        for name, first in _coded(staged):
            codes = _columns(part[name])
            mine = slice(first, first + codes.shape[1])
            if fitted.refit_rows is not None and PARTS[p] == "valid":
                refit_rows = fitted.refit_rows[codes + bases[mine]]
                part[REFIT + name] = refit_rows.reshape(part[name].shape)
            if staged.hasher is None:
                _look_up(codes, bases[mine], fitted.rows, shared[mine], unknown[p, mine])
            totals[p, mine] += len(codes)
        return part

    for done, parts in prefetched(
        (done, [encoded(_part(run, is_valid == p), p) for p in range(len(PARTS))])
        for done, run, is_valid in _runs(staged, split, time)
    ):
        for prefix, part in zip(PARTS, parts, strict=True):
            files.append_rows(part, f"{prefix}-")
        report("Writing", done)
    for column, newcomers in fitted.newcomers.items():
        newcomers.write(files, column)
    return dict(zip(PARTS, (unknown / np.maximum(totals, 1)).tolist(), strict=True))


def _vocabulary(
    staged: Staged, column: int, counts: np.ndarray, arrivals: np.ndarray
) -> Vocabulary:
    """Make a vocabulary of as many of the values that have a count as fit."""
    if staged.hasher is not None:
        return staged.hasher
    unknown_rows = staged.config.unknown_rows
    assert unknown_rows is not None
    known = _most_frequent(counts, arrivals, _free_rows(staged, unknown_rows))
    return Vocabulary.ranked(staged.dictionaries[column].values()[known], unknown_rows)


def _most_frequent(counts: np.ndarray, arrivals: np.ndarray, most: int | None) -> np.ndarray:
    codes = np.flatnonzero(counts)
    return codes[np.lexsort([arrivals[codes], -counts[codes]])][:most]


def _free_rows(staged: Staged, taken: int) -> int | None:
    """Return the rows that a table has left, if there is a limit."""
    return staged.config.table_rows and staged.config.table_rows - taken


def _popularity(
    vocabulary: Vocabulary, rows: np.ndarray, counts: np.ndarray, new_counts: np.ndarray
) -> np.ndarray:
    """Return the standardised log of each row's count, and then of each newcomer's.

    It says something of a value whose vector has learned little, and how far to trust that vector.
    Where rare values are common, an unknown one is likely rare too, and counts as seen once. Where
    they are not, it is likely new, and its popularity is taken to be the usual one.
    """
    uses, shared = np.bincount(rows, counts, len(vocabulary)), vocabulary.unknown_rows
    logs = np.concatenate([np.zeros(shared), np.log(uses[shared:])])
    rare_share = (uses[:shared].sum() + np.count_nonzero(uses[shared:] == 1)) / uses.sum()
    logs[:shared] = np.average(logs, weights=uses) * max(1 - rare_share / _MANY_RARE, 0)
    mean = np.average(logs, weights=uses)
    scale = max(np.sqrt(np.average((logs - mean) ** 2, weights=uses)), 1)
    return ((np.r_[logs, np.log(new_counts)] - mean) / scale).astype(np.float32)


def _check_label(staged: Staged, column: Label, label: float, largest: float, rows: float) -> None:
    schema, origin, name = staged.schema, staged.train.origin, quoted(column.name)
    if not rows and schema.labels[1:]:
        raise InputError(f"{origin}: no training row that counts has the label {name}.")
    if not rows:
        raise InputError(f"{origin}: {quoted(schema.names(WEIGHT)[0])} is 0 in all training rows.")
    if label == largest:
        threshold = column.threshold
        what, remedy = f"have the label {label:g} in column {name}", "Give rows with other labels."
        if threshold is not None:
            what = f"have {name} {'at or above' if label else 'below'} --threshold {threshold:g}"
            remedy = "The labels need two classes: choose another threshold."
        raise InputError(
            f"{origin}: all {rows:,.0f} training rows {what}, so there is nothing to learn. "
            f"{remedy}"
        )


def _bases(staged: Staged) -> np.ndarray:
    return np.cumsum([0, *map(len, staged.dictionaries)], dtype=np.int64)


def _coded(staged: Staged) -> list[tuple[str, int]]:
    """Return the arrays that hold codes, each with its first column."""
    singles = staged.files.index["ids"]["shape"][1]
    bags = range(len(staged.dictionaries) - singles)
    return [("ids", 0), *((f"items-{i}", singles + i) for i in bags)]


def _columns(codes: np.ndarray) -> np.ndarray:
    """Return an array as [n, columns]. A list's items are one column."""
    return codes if codes.ndim == 2 else codes[:, None]


def _runs(
    staged: Staged, split: Split, time: int | None = None
) -> Iterator[tuple[int, Arrays, np.ndarray]]:
    """Yield the count of rows so far, the latest of them, and which of those are for validation."""
    files, first = staged.files, 0
    names = [
        name for name in ("labels", "weights", "numbers", "ids", "actors") if name in files.index
    ]
    for is_valid in split.masks(files):
        end = first + len(is_valid)
        run: Arrays = {name: files.read(name, first, end) for name in names}
        if "actors" in run and time is not None:
            run["clock"] = files.read("times", first, end)[:, time].copy()
        for i in range(len(staged.schema.of_kind(MULTI_VALUED))):
            bounds = files.read(f"bounds-{i}", first, end + 1)
            run[f"items-{i}"] = files.read(f"items-{i}", bounds[0], bounds[-1])
            run[f"bounds-{i}"] = bounds - bounds[0]
        yield end, run, is_valid
        first = end


def _part(run: Arrays, is_chosen: np.ndarray) -> Arrays:
    return dict(run) if is_chosen.all() else take_rows(run, np.flatnonzero(is_chosen))


class Moments:
    """The count, range, mean and spread of each column, without its missing values."""

    def __init__(self, width: int) -> None:
        self._sums = np.zeros((7, width))
        self.count, self.missing = self._sums[:2]

    def add(self, values: np.ndarray) -> None:
        _add_moments(values, self._sums)

    def scaling(self) -> np.ndarray:
        """Return them as `DenseInputs.scaling`."""
        count, _, origin, least, most, total, squares = self._sums
        shift = total / np.maximum(count, 1)
        scale = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
        return np.array(
            [least, most, origin + shift, np.where(scale > 1e-30, scale, 1)], np.float32
        )


@array_kernel("float32[,] float64[,]!")
def _add_moments(values: np.ndarray, sums: np.ndarray) -> None:
    """Accumulate `sums`, relative to the first value, so that timestamps keep their variance."""
    count, missing, origin, least = sums[0], sums[1], sums[2], sums[3]
    most, total, squares = sums[4], sums[5], sums[6]
    for i in range(len(values)):
        for j in range(values.shape[1]):
            value = np.float64(values[i, j])
            if np.isnan(value):
                missing[j] += 1
                continue
            if count[j] == 0:
                origin[j] = least[j] = most[j] = value
            count[j] += 1
            least[j], most[j] = min(least[j], value), max(most[j], value)
            total[j] += value - origin[j]
            squares[j] += (value - origin[j]) ** 2


@array_kernel("int32[,] int64[] int64[]! int64[]! int64")
def _count(
    codes: np.ndarray, bases: np.ndarray, counts: np.ndarray, arrivals: np.ndarray, arrived: int
) -> int:
    """Count the codes, and number them by first use in the training rows, to break ties."""
    for j in range(codes.shape[1]):
        for i in range(len(codes)):
            code = np.uint64(bases[j] + codes[i, j])
            if counts[code] == 0:
                arrivals[code], arrived = arrived, arrived + 1
            counts[code] += 1
    return arrived


@array_kernel("int32[,]! int64[] int32[] int32[] float64[]!")
def _look_up(
    codes: np.ndarray, bases: np.ndarray, rows: np.ndarray, shared: np.ndarray, unknown: np.ndarray
) -> None:
    for i in range(len(codes)):
        for j in range(codes.shape[1]):
            codes[i, j] = rows[np.uint64(bases[j] + codes[i, j])]
            unknown[j] += codes[i, j] < shared[j]

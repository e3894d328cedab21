"""Fit the features on the training rows alone, and write both parts with them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jagrec.data.columns.schema import CATEGORICAL, LABEL, MULTI_VALUED, WEIGHT
from jagrec.data.columns.survey import Report
from jagrec.data.dense import DenseInputs
from jagrec.data.features import Arrays, Features
from jagrec.data.preparing.arrays import ArrayFiles
from jagrec.data.preparing.splits import Split
from jagrec.data.preparing.staging import Staged
from jagrec.data.reading.joins import Lookup
from jagrec.data.reading.scanning import ahead
from jagrec.data.vocabulary import Vocabulary
from jagrec.errors import InputError, quoted
from jagrec.jit import array_kernel

PARTS = "train", "valid"
_FEW_ROWS, _MANY_ROWS = 50_000, 1_000_000
_MANY_VALUES, _MANY_RARE = 100, 0.1


def fit(
    staged: Staged, split: Split, lookups: Sequence[Lookup], report: Report
) -> tuple[Features, np.ndarray, int | None]:
    """Also the row of each code, with the columns' codes end to end, and the least count of one."""
    bases = _bases(staged)
    counts, arrivals = np.zeros((2, bases[-1]), np.int64)
    moments: dict[str, _Moments] = {}
    arrived, can_validate = 0, "weights" not in staged.files.index
    for done, run, is_valid in _runs(staged, split):
        part = _part(run, ~is_valid)
        if "weights" in part:  # A row with no weight teaches nothing, of its ids either.
            can_validate = can_validate or bool(run["weights"][is_valid].any())
            part = _part(part, part["weights"] > 0)
        for name in {"numbers", "labels", "weights"} & set(part):
            values = part[name] if name == "numbers" else part[name][:, None]
            moments.setdefault(name, _Moments(values.shape[1])).add(values)
        for name, first in _coded(staged) if staged.hasher is None else ():
            codes = part[name] if name == "codes" else part[name][:, None]
            arrived = _count(codes, bases[first:], counts, arrivals, arrived)
        report("Counting", done)
    least, most, *answers = moments["labels"].scaling()[:, 0].tolist()
    _check_labels(staged, least, most, int(moments["labels"].count[0]))
    if not can_validate:
        origin = ", ".join(staged.config.valid or staged.config.data)
        name = quoted(staged.schema.names(WEIGHT)[0])
        raise InputError(f"{origin}: {name} is 0 in all validation rows. Hold out other rows.")
    answers.append(moments["weights"].scaling()[2].item() if "weights" in moments else 1.0)

    # Values that are seen once fill large tables, and end the learning after one epoch. That is
    # worth what they tell only where they are few, or where there is little else to learn from.
    training_rows = split.rows - split.valid_rows
    is_sparse = 4 * np.count_nonzero(counts == 1) > training_rows
    most_rows = _FEW_ROWS if is_sparse else _MANY_ROWS
    min_count = staged.config.min_count or (1 if training_rows <= most_rows else 3)
    vocabularies, popularity, rows = [], {}, np.empty(bases[-1], np.int32)
    for i, dictionary in enumerate(staged.dictionaries):
        mine = slice(bases[i], bases[i + 1])
        vocabulary = _vocabulary(
            staged, i, counts[mine] * (counts[mine] >= min_count), arrivals[mine]
        )
        # The look-up that prediction makes. A copy does it, so that its table is not kept.
        rows[mine] = replace(vocabulary).rows(dictionary.values())
        vocabularies.append(vocabulary)
        is_single = i < len(staged.schema.of_kind(CATEGORICAL))
        if is_single and len(vocabulary.values) >= _MANY_VALUES and not is_sparse:
            popularity[i] = _popularity(vocabulary, rows[mine], counts[mine])
    numbers, starts = moments["numbers"], np.cumsum([0, *map(len, popularity.values())])[:-1]
    dense = DenseInputs(
        numbers.scaling(),
        np.flatnonzero(numbers.missing * numbers.count),
        np.array([list(popularity), starts], np.int64),
        np.concatenate([np.empty(0, np.float32), *popularity.values()]),
    )
    features = Features(staged.schema, dense, vocabularies, lookups, *answers)
    return features, rows, None if staged.hasher else min_count


def write(
    staged: Staged,
    split: Split,
    features: Features,
    rows: np.ndarray,
    files: ArrayFiles,
    report: Report,
) -> dict[str, Any]:
    """Returns, for each part, the share of each column's values that are unknown."""
    bases, bags = _bases(staged), len(staged.schema.of_kind(MULTI_VALUED))
    shared = np.array([vocabulary.unknown_rows for vocabulary in features.vocabularies], np.int32)
    unknown, totals = np.zeros((2, len(PARTS), len(shared)))

    def encoded(part: Arrays, p: int) -> Arrays:
        for name, first in _coded(staged):
            codes = part[name] if name == "codes" else part[name][:, None]
            mine = slice(first, first + codes.shape[1])
            if staged.hasher is None:
                _look_up(codes, bases[mine], rows, shared[mine], unknown[p, mine])
            totals[p, mine] += len(codes)
        part["ids"] = part.pop("codes")
        return part

    for done, parts in ahead(
        (done, [encoded(_part(run, is_valid == p), p) for p in range(len(PARTS))])
        for done, run, is_valid in _runs(staged, split)
    ):
        for prefix, part in zip(PARTS, parts, strict=True):
            for i in range(bags):
                ends = np.cumsum(part.pop(f"lengths-{i}"), dtype=np.int64)
                is_first = f"{prefix}-items-{i}" not in files.index
                bounds = np.r_[0, ends] if is_first else ends + files.rows(f"{prefix}-items-{i}")
                part[f"bounds-{i}"] = bounds
            for name, values in part.items():
                files.append(f"{prefix}-{name}", values)
        report("Writing", done)
    return dict(zip(PARTS, (unknown / np.maximum(totals, 1)).tolist(), strict=True))


def _vocabulary(
    staged: Staged, column: int, counts: np.ndarray, arrivals: np.ndarray
) -> Vocabulary:
    """Of the values that have a count, as many as fit."""
    config = staged.config
    if staged.hasher is not None:
        return staged.hasher
    assert config.unknown_rows is not None
    known = np.flatnonzero(counts)
    known = known[np.lexsort([arrivals[known], -counts[known]])]
    known = known[: config.table_rows and config.table_rows - config.unknown_rows]
    return Vocabulary.ranked(staged.dictionaries[column].values()[known], config.unknown_rows)


def _popularity(vocabulary: Vocabulary, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The standardised log of each row's count.

    It says something of a value whose vector has learned little, and how far to trust that vector.
    Where rare values are common, an unknown one is likely rare too, and counts as seen once. Where
    they are not, it is likely new, and its popularity is taken to be the usual one.
    """
    uses, shared = np.bincount(rows, counts, len(vocabulary)), vocabulary.unknown_rows
    logs = np.concatenate([np.zeros(shared), np.log(uses[shared:])])
    rare_share = (uses[:shared].sum() + np.count_nonzero(uses[shared:] == 1)) / uses.sum()
    logs[:shared] = np.average(logs, weights=uses) * max(1 - rare_share / _MANY_RARE, 0)
    logs -= np.average(logs, weights=uses)
    return (logs / max(np.sqrt(np.average(logs**2, weights=uses)), 1)).astype(np.float32)


def _check_labels(staged: Staged, label: float, largest: float, rows: int) -> None:
    schema, origin = staged.schema, ", ".join(staged.config.data)
    if not rows:
        raise InputError(f"{origin}: {quoted(schema.names(WEIGHT)[0])} is 0 in all training rows.")
    if label == largest:
        name, threshold = quoted(schema.names(LABEL)[0]), schema.threshold
        what, remedy = f"have the label {label:g} in column {name}", "Give rows with other labels."
        if threshold is not None:
            what = f"have {name} {'at or above' if label else 'below'} --threshold {threshold:g}"
            remedy = "The labels need two classes: choose another threshold."
        raise InputError(
            f"{origin}: all {rows:,} training rows {what}, so there is nothing to learn. {remedy}"
        )


def _bases(staged: Staged) -> np.ndarray:
    return np.cumsum([0, *map(len, staged.dictionaries)], dtype=np.int64)


def _coded(staged: Staged) -> list[tuple[str, int]]:
    """The arrays that hold codes, each with its first column."""
    singles = staged.files.index["codes"]["shape"][1]
    bags = range(len(staged.dictionaries) - singles)
    return [("codes", 0), *((f"items-{i}", singles + i) for i in bags)]


def _runs(staged: Staged, split: Split) -> Iterator[tuple[int, Arrays, np.ndarray]]:
    """The rows done so far, the next ones, and which of those are for validation."""
    files, first = staged.files, 0
    items_read = [0] * len(staged.schema.of_kind(MULTI_VALUED))
    names = [name for name in ("labels", "weights", "numbers", "codes") if name in files.index]
    for is_valid in split.masks(files):
        end = first + len(is_valid)
        run: Arrays = {name: files.read(name, first, end) for name in names}
        for i, start in enumerate(items_read):
            run[f"lengths-{i}"] = files.read(f"lengths-{i}", first, end)
            items_read[i] += int(run[f"lengths-{i}"].sum())
            run[f"items-{i}"] = files.read(f"items-{i}", start, items_read[i])
        yield end, run, is_valid
        first = end


def _part(run: Arrays, is_chosen: np.ndarray) -> Arrays:
    if is_chosen.all():
        return dict(run)
    return {
        name: values[np.repeat(is_chosen, run[name.replace("items", "lengths")])]
        if name.startswith("items")
        else values[is_chosen]
        for name, values in run.items()
    }


class _Moments:
    """Of each column, without its missing values."""

    def __init__(self, width: int) -> None:
        self._sums = np.zeros((7, width))
        self.count, self.missing = self._sums[:2]

    def add(self, values: np.ndarray) -> None:
        _add_moments(values, self._sums)

    def scaling(self) -> np.ndarray:
        """As DenseInputs has it."""
        count, _, origin, least, most, total, squares = self._sums
        shift = total / np.maximum(count, 1)
        scale = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
        return np.array(
            [least, most, origin + shift, np.where(scale > 1e-30, scale, 1)], np.float32
        )


@array_kernel("float32[,] float64[,]!")
def _add_moments(values: np.ndarray, sums: np.ndarray) -> None:
    """Sums are taken around the first value, or those of timestamps would lose their spread."""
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
    """Codes follow the validation rows too, so ties go by the arrival in the training rows."""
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

"""Binary labels: 0 and 1, the usual words for them, or any two values with --positive."""

from collections import Counter

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.values import tokens
from jagrec.data.values.cells import StringColumn
from jagrec.support.errors import InputError, quoted

_USUAL = ("0", "1", "false", "true", "no", "yes", "f", "t", "n", "y")
_MOST_VALUES, _MOST_LISTED = 1000, 10
_NEARLY_ALL = 0.99


class LabelCounts:
    """How often a label has each of its values. Letter case makes no difference."""

    def __init__(self, positive: str | None) -> None:
        self._positive = positive
        self._counts: Counter[str] = Counter()
        self._spellings: dict[str, str] = {}

    def add(self, cells: StringColumn, decimal_mark: str | None) -> None:
        if self._positive is None and len(self._counts) > _MOST_LISTED:
            return
        found = compute.value_counts(_texts(cells, decimal_mark))[:_MOST_VALUES]
        texts, counts = found.flatten()
        columns = texts.to_pylist(), compute.ascii_lower(texts).to_pylist(), counts.to_pylist()
        for text, key, count in zip(*columns, strict=True):
            if key and (key in self._counts or len(self._counts) < _MOST_VALUES):
                self._counts[key] += count
                self._spellings.setdefault(key, text)

    @property
    def needs_all_rows(self) -> bool:
        """A file that is sorted by its label shows the second value late."""
        is_unusual = len(self._counts) <= 2 and not set(self._counts) <= set(_USUAL)
        return self._positive is not None or is_unusual

    def values(self, name: str) -> list[str]:
        """With a positive value, the other one and then it. Else two that need it, or none."""
        keys = [key for key, _ in self._counts.most_common()]
        if self._positive is None:
            are_two = sum(map(self._counts.__getitem__, keys[:2])) > (
                _NEARLY_ALL * self._counts.total()
            )
            needs_positive = len(keys) > 1 and are_two and not set(keys[:2]) <= set(_USUAL)
            return [self._spellings[key] for key in keys[:2]] if needs_positive else []
        spelled = _texts(StringColumn.of([self._positive]), None)
        positive = compute.ascii_lower(spelled)[0].as_py()
        others = [self._spellings[key] for key in keys if key != positive]
        if positive not in keys and len(others) > 1:
            listed = ", ".join(map(quoted, others[:_MOST_LISTED]))
            raise InputError(
                f"--positive is {quoted(self._positive)}, but the values of column {quoted(name)} "
                f"are {listed}{', ..' * (len(others) > _MOST_LISTED)}."
            )
        return [*others[:1], self._spellings.get(positive, spelled[0].as_py())]


def by_usual_words(cells: StringColumn) -> np.ndarray:
    """For tidy cells: 0, 1, or NaN for any other word."""
    return _places(cells.to_arrow(), list(_USUAL)) % 2


def by_values(cells: StringColumn, decimal_mark: str | None, values: list[str]) -> np.ndarray:
    """1 for the last of `values`, 0 for another, and NaN for a cell that is none of them."""
    places = _places(_texts(cells, decimal_mark), values)
    return np.where(np.isnan(places), np.nan, places == len(values) - 1)


def _places(texts: pa.Array, values: list[str]) -> np.ndarray:
    known = compute.ascii_lower(pa.array(values, pa.large_string()))
    places = compute.index_in(compute.ascii_lower(texts), known)
    return places.to_numpy(zero_copy_only=False).astype(np.float64)


def _texts(cells: StringColumn, decimal_mark: str | None) -> pa.Array:
    """A class may be called None."""
    return tokens.ids_in(tokens.tidy(cells, decimal_mark, kept=tokens.ALL_WORDS))[0].to_arrow()

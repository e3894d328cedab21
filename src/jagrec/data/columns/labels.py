"""Read labels: numbers, the usual words for 0 and 1, or any two values with --positive."""

from collections import Counter

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.schema import Label
from jagrec.data.config import ColumnOptions
from jagrec.data.values import tokens
from jagrec.data.values.base import TextValues, Values
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.numbers import MISSING, TEXT
from jagrec.support.errors import InputError, quoted

_USUAL = ("0", "1", "false", "true", "no", "yes", "f", "t", "n", "y")
_MOST_VALUES, _MOST_LISTED = 1000, 10
_NEARLY_ALL, _FEW_STRAYS = 0.99, 3
_NO_LABEL = "but every row needs a label"


class LabelCounts:
    """How often a label has each of its values. Letter case makes no difference.

    Args:
        is_alone: Whether it is the only label. One of several may be missing, and takes
            --threshold and --positive only if it needs them.
    """

    def __init__(self, config: ColumnOptions, is_alone: bool) -> None:
        self._config, self._positive, self._is_alone = config, config.positive, is_alone
        self._counts: Counter[str] = Counter()
        self._numbers: Counter[float] = Counter()
        self._spellings: dict[str, str] = {}

    def add(self, values: Values, decimal_mark: str | None) -> None:
        if self._positive is None and len(self._counts) > _MOST_LISTED:
            return
        numbers, kinds = values.numbers(decimal_mark)
        distinct, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        if len(self._numbers) < _MOST_VALUES:
            self._numbers.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        if not self._is_alone:
            values = values.take(np.flatnonzero(kinds != MISSING))
        found = compute.value_counts(_texts(values, decimal_mark))[:_MOST_VALUES]
        texts, counts = found.flatten()
        columns = texts.to_pylist(), compute.ascii_lower(texts).to_pylist(), counts.to_pylist()
        for text, key, count in zip(*columns, strict=True):
            if key and (key in self._counts or len(self._counts) < _MOST_VALUES):
                self._counts[key] += count
                self._spellings.setdefault(key, text)

    def label(self, name: str, is_named_numeric: bool) -> Label:
        config, is_usual = self._config, set(self._counts) <= set(_USUAL)
        if config.task == "regression" or is_named_numeric:
            return Label(name, "regression")
        is_for_threshold = self._is_alone or (self._numbers and not is_usual)
        if config.threshold is not None and is_for_threshold:
            return Label(name, "binary", config.threshold)
        if not self._is_alone and (is_usual or self._is_quantity()):
            self._positive = None
        if self._positive is None and config.task is None and self._is_quantity():
            return Label(name, "regression")
        return Label(name, "binary", None, self._positive, self._values(name))

    def _is_quantity(self) -> bool:
        """A few strays beside two values are more likely mistakes, which then get named."""
        numbers = self._numbers
        strays = numbers.total() - sum(count for _, count in numbers.most_common(2))
        are_many = len(numbers) > _MOST_LISTED or strays >= max(_FEW_STRAYS, numbers.total() / 10)
        return are_many and 2 * numbers.total() > self._counts.total()

    @property
    def needs_all_rows(self) -> bool:
        """Whether to read on, since a file that is sorted by label shows a value late."""
        is_unusual = len(self._counts) <= 2 and not set(self._counts) <= set(_USUAL)
        return self._positive is not None or is_unusual

    def _values(self, name: str) -> list[str]:
        """Return the other value and the positive one; or two that need --positive; or none."""
        keys = [key for key, _ in self._counts.most_common()]
        if self._positive is None:
            are_two = sum(map(self._counts.__getitem__, keys[:2])) > (
                _NEARLY_ALL * self._counts.total()
            )
            needs_positive = len(keys) > 1 and are_two and not set(keys[:2]) <= set(_USUAL)
            return [self._spellings[key] for key in keys[:2]] if needs_positive else []
        spelled = _texts(TextValues(StringColumn.of([self._positive])), None)
        positive = compute.ascii_lower(spelled)[0].as_py()
        others = [self._spellings[key] for key in keys if key != positive]
        if positive not in keys and len(others) > 1:
            listed = ", ".join(map(quoted, others[:_MOST_LISTED]))
            listed += ", ..." if len(others) > _MOST_LISTED else "."
            raise InputError(
                f"--positive is {quoted(self._positive)}, but the values of column {quoted(name)} "
                f"are {listed}"
            )
        return [*others[:1], self._spellings.get(positive, spelled[0].as_py())]


def read_labels(reader: BlockReader) -> np.ndarray:
    """Return [rows] float32; or for several labels [rows, labels], with NaN where missing."""
    labels = reader.schema.labels
    found = [_read_label(reader, label, is_alone=len(labels) == 1) for label in labels]
    return (found[0] if len(labels) == 1 else np.stack(found, axis=1)).astype(np.float32)


def _read_label(reader: BlockReader, label: Label, is_alone: bool) -> np.ndarray:
    names, values = (label.name,), reader.block.values(label.name)
    if label.positive is not None:
        places = _places(_texts(values, reader.decimal_mark), label.values)
        is_bad = np.isnan(places) & (is_alone or values.numbers(None).kinds != MISSING)
        reader.refuse(names, is_bad, f"but the label is {' or '.join(map(quoted, label.values))}")
        return np.where(np.isnan(places), np.nan, places == len(label.values) - 1)
    labels, kinds = reader.numbers(names, values)
    if label.threshold is not None or not label.is_binary:
        reader.refuse(names, (kinds == MISSING) & is_alone, _NO_LABEL)
        reader.refuse(names, kinds == TEXT, "but the label has to be a number")
        if label.threshold is None:
            return labels
        return np.where(kinds == MISSING, np.nan, labels >= label.threshold)
    if len(rows := np.flatnonzero(kinds == TEXT)):
        labels[rows] = _places(_texts(values.take(rows), None), list(_USUAL)) % 2
    if reader.block.layout.has_signed_labels and not (labels == 0).any():
        labels[labels == -1] = 0
    cause = "but a label is 0 or 1, true or false, yes or no"
    remedy, is_empty = ". For two other values, pass --positive", kinds == MISSING
    if label.values:
        both = " and ".join(map(quoted, label.values))
        cause = f"and its values are {both}. Name the one that counts as 1 with --positive"
        remedy, is_empty = "", values.texts().are_empty()  # One of the two may be None.
    reader.refuse(names, is_empty & is_alone, _NO_LABEL)
    reader.refuse(names, np.isnan(labels) & (is_alone | (kinds != MISSING)), cause + remedy)
    as_number = "--task regression" if is_alone else "this column in --numeric too"
    hint = f"Train with --threshold X to count it as 1 from X up, or with {as_number}"
    reader.refuse(names, (labels != 0) & (labels != 1) & ~np.isnan(labels), f"{cause}. {hint}")
    return labels


def _places(texts: pa.Array, known: list[str]) -> np.ndarray:
    """Return the index of each text in `known`, whatever its letter case, or NaN."""
    lower = compute.ascii_lower(pa.array(known, pa.large_string()))
    places = compute.index_in(compute.ascii_lower(texts), lower)
    return places.to_numpy(zero_copy_only=False).astype(np.float64)


def _texts(values: Values, decimal_mark: str | None) -> pa.Array:
    distinct, indices = values.distinct()
    # A class may be called None.
    cleaned = tokens.clean(distinct.texts(), decimal_mark, kept=tokens.KEEP_ALL)
    texts = tokens.canonical_ids(cleaned)[0].to_arrow()
    return texts if indices is None else texts.take(indices)

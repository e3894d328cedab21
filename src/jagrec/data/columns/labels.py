"""Read labels: numbers, the usual words for 0 and 1, or any two values with --positive."""

from collections import Counter

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.values import tokens
from jagrec.data.values.base import TextValues, Values
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.numbers import MISSING, TEXT
from jagrec.support.errors import InputError, quoted

_USUAL = ("0", "1", "false", "true", "no", "yes", "f", "t", "n", "y")
_MOST_VALUES, _MOST_LISTED = 1000, 10
_NEARLY_ALL = 0.99
_NO_LABEL = "but every row needs a label"


class LabelCounts:
    """How often a label has each of its values. Letter case makes no difference."""

    def __init__(self, positive: str | None) -> None:
        self._positive = positive
        self._counts: Counter[str] = Counter()
        self._spellings: dict[str, str] = {}

    def add(self, values: Values, decimal_mark: str | None) -> None:
        if self._positive is None and len(self._counts) > _MOST_LISTED:
            return
        found = compute.value_counts(_texts(values, decimal_mark))[:_MOST_VALUES]
        texts, counts = found.flatten()
        columns = texts.to_pylist(), compute.ascii_lower(texts).to_pylist(), counts.to_pylist()
        for text, key, count in zip(*columns, strict=True):
            if key and (key in self._counts or len(self._counts) < _MOST_VALUES):
                self._counts[key] += count
                self._spellings.setdefault(key, text)

    @property
    def needs_all_rows(self) -> bool:
        """Whether to read on, since a file that is sorted by label shows a value late."""
        is_unusual = len(self._counts) <= 2 and not set(self._counts) <= set(_USUAL)
        return self._positive is not None or is_unusual

    def values(self, name: str) -> list[str]:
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


def read_labels(reader: BlockReader, name: str) -> np.ndarray:
    schema, names, values = reader.schema, (name,), reader.block.values(name)
    if schema.positive is not None:
        places = _places(_texts(values, reader.decimal_mark), schema.label_values)
        known = " or ".join(map(quoted, schema.label_values))
        reader.refuse(names, np.isnan(places), f"but the label is {known}")
        return places == len(schema.label_values) - 1
    labels, kinds = reader.numbers(names, values)
    if schema.threshold is not None or schema.task == "regression":
        reader.refuse(names, kinds == MISSING, _NO_LABEL)
        reader.refuse(names, kinds == TEXT, "but the label has to be a number")
        return labels if schema.threshold is None else labels >= schema.threshold
    if len(rows := np.flatnonzero(kinds == TEXT)):
        labels[rows] = _places(_texts(values.take(rows), None), list(_USUAL)) % 2
    if reader.block.layout.has_signed_labels and not (labels == 0).any():
        labels[labels == -1] = 0
    cause = "but a label is 0 or 1, true or false, yes or no"
    remedy, is_empty = ". For two other values, pass --positive", kinds == MISSING
    if schema.label_values:
        both = " and ".join(map(quoted, schema.label_values))
        cause = f"and its values are {both}. Name the one that counts as 1 with --positive"
        remedy, is_empty = "", values.texts().are_empty()  # One of the two may be None.
    reader.refuse(names, is_empty, _NO_LABEL)
    reader.refuse(names, np.isnan(labels), cause + remedy)
    hint = "Train with --threshold X to count it as 1 from X up, or with --task regression"
    reader.refuse(names, (labels != 0) & (labels != 1), f"{cause}. {hint}")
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

"""The interface between readers and features: a column's values, in the types they came with."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.values.cells import StringColumn
from jagrec.data.values.numbers import TEXT, Numbers, parse_numbers
from jagrec.data.values.tokens import clean


class Style(NamedTuple):
    """How typed values are written, where they have more than one usual text."""

    is_exact: bool = False  # Whether a number or a time has one text, whatever its type.
    uuids_as_text: bool = True  # Or else as their 16 bytes.
    bytes_as_uuids: bool = True  # Of 16 bytes that are not text.


AS_WRITTEN, FOR_IDS = Style(), Style(is_exact=True)


class Items(NamedTuple):
    """The items of a column that has lists. A value that is no list counts as one item."""

    values: "Values"
    rows: np.ndarray  # The row of each item, ascending.
    are_lists: np.ndarray  # For each row.


class Values(ABC):
    """A column of a block. The defaults here are those for strings."""

    is_typed = True  # Whether the format has nulls, so that "NA" is a string like any other.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: np.ndarray) -> "Values": ...

    @abstractmethod
    def texts(self, style: Style = AS_WRITTEN) -> StringColumn:
        """Return each value as a string, which is how vocabularies store ids. A null is empty."""

    def numbers(self, decimal_mark: str | None) -> Numbers:
        """Return each value as a number. The mark applies to strings."""
        found = parse_numbers(clean(self.texts(), decimal_mark).cells, decimal_mark)
        if (items := self.flattened()) is not None:
            found.values[items.are_lists], found.kinds[items.are_lists] = np.nan, TEXT
        return found

    def seconds(self) -> np.ndarray | None:
        """Return seconds since 1970, or None unless all values are typed times or null."""
        return None

    def flattened(self) -> Items | None:
        """Return the items of typed lists, or None if there are no such lists."""
        return None

    def distinct(self) -> tuple["Values", np.ndarray | None]:
        """Return fewer values, in order of arrival, and each row's index, if that saves work."""
        return self, None

    def integer_keys(self) -> np.ndarray | None:
        """Return an int64 for each typed number or time, to count distinct ones by; or None."""
        return None

    def are_unspelled(self) -> np.ndarray:
        """Return which values have a type that holds no leading zeros or letter case."""
        return np.zeros(len(self), bool)

    def shown(self) -> pa.Array:
        """Return the values as strings for people, with a list as a|b."""
        if (items := self.flattened()) is None:
            return self.texts().to_arrow().cast(pa.string())
        bounds = np.searchsorted(items.rows, np.arange(len(self) + 1)).astype(np.int32)
        texts = items.values.texts().to_arrow().cast(pa.string())
        return compute.binary_join(pa.ListArray.from_arrays(bounds, texts), "|")


@dataclass
class TextValues(Values):
    """A column of a text file."""

    cells: StringColumn
    is_typed: bool = False

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, rows: np.ndarray) -> "TextValues":
        return TextValues(self.cells[rows], self.is_typed)

    def texts(self, style: Style = AS_WRITTEN) -> StringColumn:
        return self.cells

"""A column of text, as spans of one buffer. Every format is read into this."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.support.jit import array_kernel

ITEM_MARK = "\x1f"  # Comes before each item of a list from Parquet, JSON or Python.
# Text of these has one spelling. Each word for a missing value or a truth has another letter.
PLAIN_BYTES = frozenset(f"{string.ascii_letters}{string.digits}-_".encode()) - set(b"NnTtFs")


@dataclass(frozen=True)
class StringColumn:
    data: np.ndarray  # uint8, UTF-8
    starts: np.ndarray  # [n] int64
    ends: np.ndarray  # [n] int64
    is_plain: bool = False  # Whether they are known to have only PLAIN_BYTES.
    is_typed: bool = False  # Whether their format has nulls, so that "NA" is a text like any other.

    @staticmethod
    def of(texts: pa.Array | Sequence[str | None], is_typed: bool = False) -> "StringColumn":
        """A null becomes an empty cell."""
        if isinstance(texts, pa.Array):
            array = texts.cast(pa.large_string())
        else:
            array = pa.array(texts, pa.large_string())
        array = array.fill_null("") if array.null_count else array
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        return StringColumn(
            np.frombuffer(data or b"", np.uint8), bounds[:-1], bounds[1:], False, is_typed
        )

    @staticmethod
    def between(data: np.ndarray, bounds: np.ndarray) -> "StringColumn":
        return StringColumn(data, bounds[:-1], bounds[1:])

    @staticmethod
    def empty(count: int) -> "StringColumn":
        return StringColumn.between(np.zeros(0, np.uint8), np.zeros(count + 1, np.int64))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> "StringColumn":
        return StringColumn(
            self.data, self.starts[rows], self.ends[rows], self.is_plain, self.is_typed
        )

    def are_empty(self) -> np.ndarray:
        return self.starts == self.ends

    def shown(self) -> pa.Array:
        """For people: a list from Parquet, JSON or Python becomes a|b."""
        texts = compute.ascii_ltrim(self.to_arrow(), ITEM_MARK)
        return compute.replace_substring(texts, ITEM_MARK, "|").cast(pa.string())

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells' bytes end to end, and the n + 1 bounds between them."""
        bounds = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.ends - self.starts, out=bounds[1:])
        data = np.empty(bounds[-1], np.uint8)
        _pack(self.data, self.starts, bounds, data)
        return data, bounds

    def to_arrow(self) -> pa.Array:
        data, bounds = self.packed()
        return pa.LargeStringArray.from_buffers(len(self), pa.py_buffer(bounds), pa.py_buffer(data))

    def replaced(self, rows: np.ndarray, others: "StringColumn") -> "StringColumn":
        data, bounds = self.packed()
        starts, ends = bounds[:-1].copy(), bounds[1:].copy()
        starts[rows], ends[rows] = others.starts + len(data), others.ends + len(data)
        return StringColumn(np.concatenate([data, others.data]), starts, ends)


@array_kernel("uint8[] int64[] int64[] uint8[]!")
def _pack(data: np.ndarray, starts: np.ndarray, bounds: np.ndarray, packed: np.ndarray) -> None:
    for i in range(len(starts)):
        for k in range(bounds[i + 1] - bounds[i]):
            packed[bounds[i] + k] = data[starts[i] + k]

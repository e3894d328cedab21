"""A column of strings that kernels can read."""

import itertools
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from jagrec.data.arrays import bounds_of
from jagrec.support.jit import array_kernel

# Text of these bytes needs no cleaning. Every word for a missing value or a boolean has another.
PLAIN_BYTES = frozenset(f"{string.ascii_letters}{string.digits}-_".encode()) - set(b"NnTtFs")
_FEW_STRINGS = 200


@dataclass(slots=True)
class StringColumn:
    """Strings as spans of one buffer, so that splitting, trimming and selecting copy no text."""

    data: np.ndarray  # uint8, UTF-8
    starts: np.ndarray  # [n] int64
    ends: np.ndarray  # [n] int64
    is_plain: bool = False  # Whether they are known to have only PLAIN_BYTES.

    @staticmethod
    def of(texts: Sequence[str]) -> "StringColumn":
        if len(texts) > _FEW_STRINGS:  # Finding separators is quicker than asking for each length.
            data = np.frombuffer(bytearray("\0".join(texts).join(["\0"] * 2), "utf-8"), np.uint8)
            if len(gaps := np.flatnonzero(data == 0)) == len(texts) + 1:
                return StringColumn(data, gaps[:-1] + 1, gaps[1:])
        joined = "".join(texts)
        sizes = map(len, texts if joined.isascii() else map(str.encode, texts))
        bounds = np.fromiter(itertools.accumulate(sizes, initial=0), np.int64, len(texts) + 1)
        return StringColumn.between(np.frombuffer(bytearray(joined, "utf-8"), np.uint8), bounds)

    @staticmethod
    def from_arrow(texts: pa.Array) -> "StringColumn":
        """Convert an Arrow array. A null becomes an empty string."""
        texts = texts.cast(pa.large_string())
        texts = texts.fill_null("") if texts.null_count else texts
        _, offsets, data = texts.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
        return StringColumn.between(np.frombuffer(data or b"", np.uint8), bounds)

    @staticmethod
    def between(data: np.ndarray, bounds: np.ndarray) -> "StringColumn":
        return StringColumn(data, bounds[:-1], bounds[1:])

    @staticmethod
    def repeat(text: str, count: int) -> "StringColumn":
        return StringColumn.of([text])[np.zeros(count, int)]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> "StringColumn":
        return StringColumn(self.data, self.starts[rows], self.ends[rows], self.is_plain)

    def are_empty(self) -> np.ndarray:
        return self.starts == self.ends

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the strings' bytes end to end, and the n + 1 bounds between them."""
        bounds = bounds_of(self.ends - self.starts)
        data = np.empty(bounds[-1], np.uint8)
        _pack(self.data, self.starts, bounds, data)
        return data, bounds

    def to_arrow(self) -> pa.Array:
        data, bounds = self.packed()
        return pa.LargeStringArray.from_buffers(len(self), pa.py_buffer(bounds), pa.py_buffer(data))

    def to_list(self) -> list[str]:
        return self.to_arrow().to_pylist()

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

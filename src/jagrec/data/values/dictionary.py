"""A hash table from strings to codes. It compares whole strings, so none collide."""

from collections.abc import Sequence

import numpy as np

from jagrec.data.values.cells import StringColumn
from jagrec.support.errors import InputError
from jagrec.support.jit import array_kernel, inlined, word_at
from jagrec.support.murmur import finish

_MOST_VALUES = 2**31 - 2**20
_PIECE = 1 << 16
_U = np.uint64


class Dictionary:
    """Numbers distinct strings in order of arrival. Arrow's tables last only for one call.

    A slot holds a key, and a word with the string's length and its code + 1. The key of a string
    of up to 8 bytes is a one-to-one mix of those, so looking it up reads nothing else. Threads may
    share `find`.
    """

    def __init__(self, distinct_values: StringColumn | None = None) -> None:
        self._slots = np.zeros((16, 2), np.uint64)
        self._text = np.zeros(0, np.uint8)
        self._bounds = np.zeros(1, np.int64)
        self._count = 0
        if distinct_values is not None:
            for first in range(0, len(distinct_values), _PIECE):
                self.add(distinct_values[first : first + _PIECE])

    def __len__(self) -> int:
        return self._count

    def values(self) -> StringColumn:
        return StringColumn.between(self._text, self._bounds[: self._count + 1])

    def add(self, cells: StringColumn) -> np.ndarray:
        """Return each string's code, as int32."""
        self._reserve(len(cells), int((cells.ends - cells.starts).sum()))
        codes, self._count = _codes(cells, *self._table(), self._count)
        return codes

    def find(self, cells: StringColumn) -> np.ndarray:
        """Return each string's code, or -1."""
        return _codes(cells, *self._table())[0]

    def _table(self) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        return (self._slots, self._text, self._bounds), np.array([[0, 0, 0, len(self._slots), 0]])

    def _reserve(self, values: int, size: int) -> None:
        most = self._count + values
        if most > _MOST_VALUES:
            raise InputError("a column has over 2 billion distinct values. Pass --id-map hash.")
        self._text = _grown(self._text, self._bounds[self._count] + size)
        self._bounds = _grown(self._bounds, most + 1)
        if 3 * most > 2 * len(self._slots):
            slots = np.zeros((1 << (3 * most // 2).bit_length(), 2), np.uint64)
            _rehash(self._slots, slots)
            self._slots = slots


class Dictionaries:
    """The dictionaries of several columns, end to end, so that one call searches all of them."""

    def __init__(self, columns: Sequence[StringColumn], first_codes: Sequence[int]) -> None:
        parts = list(zip(*(Dictionary(values)._table()[0] for values in columns), strict=True))
        sizes = np.array([list(map(len, part)) for part in parts]).T
        firsts = sizes.cumsum(axis=0) - sizes
        self._layout = np.column_stack([firsts, sizes[:, 0], first_codes]).copy("C")
        self._arrays = tuple(map(np.concatenate, parts))

    def find(self, cells: StringColumn, columns: slice) -> np.ndarray:
        """Look up an equal run of cells in each column. The unknown get its first code - 1."""
        return _codes(cells, self._arrays, self._layout[columns])[0]


def _codes(
    cells: StringColumn, arrays: tuple[np.ndarray, ...], layout: np.ndarray, count: int = -1
) -> tuple[np.ndarray, int]:
    """Return the codes and the new count. Unknown strings are added if `count` is given."""
    keys, codes = np.empty(len(cells.starts), np.uint64), np.empty(len(cells.starts), np.int32)
    others = np.empty(len(keys), np.int64)
    count = _look_up(
        cells.data, cells.starts, cells.ends, *arrays, layout, count, keys, others, codes
    )
    return codes, count


def _grown(array: np.ndarray, least: int) -> np.ndarray:
    if len(array) >= least:
        return array
    larger = np.zeros(max(least, 2 * len(array)), array.dtype)
    larger[: len(array)] = array
    return larger


@inlined
def _key_of(data: np.ndarray, start: int, end: int) -> np.uint64:
    key, length = _U(0), end - start
    if length > 8:
        for at in range(start, end - 8, 8):
            key = finish(key ^ word_at(data, at))
        key ^= word_at(data, end - 8)
    elif start + 8 <= len(data):
        key = word_at(data, start) & ~(~_U(0) << _U(4 * length) << _U(4 * length))
    else:
        for k in range(length):
            key |= _U(data[start + k]) << _U(8 * k)
    return finish(key)


@array_kernel(
    "uint8[] int64[] int64[] uint64[,]! uint8[]! int64[]! int64[,] int64 uint64[]! int64[]! "
    "int32[]!"
)
def _look_up(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    all_slots: np.ndarray,
    all_text: np.ndarray,
    all_bounds: np.ndarray,
    layout: np.ndarray,  # For each column: its first slot, byte and bound; slots; first code.
    count: int,
    keys: np.ndarray,
    others: np.ndarray,  # Room to list the cells that their first slot does not settle.
    codes: np.ndarray,
) -> int:
    for i in range(len(starts)):
        keys[i] = _key_of(data, starts[i], ends[i])
    run = len(starts) // len(layout)
    for column in range(len(layout)):
        slots, text = all_slots[layout[column, 0] :], all_text[layout[column, 1] :]
        bounds, mask = all_bounds[layout[column, 2] :], _U(layout[column, 3] - 1)
        first, first_code = column * run, layout[column, 4]
        left = first
        for i in range(first, first + run):  # With no branch, so that many cache misses overlap.
            key, word, length = (
                slots[keys[i] & mask, 0],
                slots[keys[i] & mask, 1],
                ends[i] - starts[i],
            )
            is_home = (key == keys[i]) & (word >> _U(32) == _U(length)) & (length <= 8) & (word > 0)
            codes[i], others[left] = np.int64(word & _U(0xFFFFFFFF)) - 1 + first_code, i
            left += not is_home
        for i in others[first:left]:
            start, length, slot = starts[i], ends[i] - starts[i], keys[i] & mask
            while slots[slot, 1]:
                code = np.int64(slots[slot, 1] & _U(0xFFFFFFFF)) - 1
                is_equal = slots[slot, 0] == keys[i] and slots[slot, 1] >> _U(32) == _U(length)
                for k in range(length if is_equal and length > 8 else 0):
                    is_equal &= text[_U(bounds[code] + k)] == data[_U(start + k)]
                if is_equal:
                    break
                slot = (slot + _U(1)) & mask
            if count >= 0 and not slots[slot, 1]:
                for k in range(length):
                    text[bounds[count] + k] = data[start + k]
                bounds[count + 1] = bounds[count] + length
                count += 1
                slots[slot, 0], slots[slot, 1] = keys[i], _U(length) << _U(32) | _U(count)
            codes[i] = np.int64(slots[slot, 1] & _U(0xFFFFFFFF)) - 1 + first_code
    return count


@array_kernel("uint64[,] uint64[,]!")
def _rehash(old: np.ndarray, new: np.ndarray) -> None:
    mask = _U(len(new) - 1)
    for i in range(len(old)):
        if old[i, 1]:
            slot = old[i, 0] & mask
            while new[slot, 1]:
                slot = (slot + _U(1)) & mask
            new[slot, 0], new[slot, 1] = old[i, 0], old[i, 1]

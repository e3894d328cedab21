"""Number distinct values in their order of arrival. Values are compared whole, so none collide."""

from collections.abc import Sequence

import numpy as np

from jagrec.data.values.cells import StringColumn
from jagrec.data.values.hashing import fnv
from jagrec.support.errors import InputError
from jagrec.support.jit import array_kernel, inlined
from jagrec.support.murmur import finish

_MOST_VALUES = 2**31 - 2**20
_PIECE = 1 << 16
_U = np.uint64


class Dictionary:
    """An open-addressing table, which Arrow lacks: its own cannot be kept from call to call.

    A slot is a key, and a word with the value's length and its code + 1. The key of a value of up
    to 8 bytes is those bytes, so a look-up of one reads nothing else. `find` is thread-safe.
    """

    def __init__(self, distinct_values: StringColumn | None = None) -> None:
        self._slots = np.zeros((16, 2), np.uint64)
        self._text = np.zeros(0, np.uint8)
        self._bounds = np.zeros(1, np.int64)
        self._count = 0
        for first in range(0, len(distinct_values or ()), _PIECE):
            assert distinct_values is not None
            self.add(distinct_values[first : first + _PIECE])

    def __len__(self) -> int:
        return self._count

    def values(self) -> StringColumn:
        return StringColumn.between(self._text, self._bounds[: self._count + 1])

    def add(self, cells: StringColumn) -> np.ndarray:
        """Each cell's code, as int32."""
        self._reserve(len(cells), int((cells.ends - cells.starts).sum()))
        codes, self._count = self._look_up(cells, True)
        return codes

    def find(self, cells: StringColumn) -> np.ndarray:
        """Each cell's code, or -1."""
        return self._look_up(cells, False)[0]

    def _look_up(self, cells: StringColumn, adds: bool) -> tuple[np.ndarray, int]:
        keys, codes = np.empty(len(cells), np.uint64), np.empty(len(cells), np.int32)
        spans, table = (cells.data, cells.starts, cells.ends), (self._text, self._bounds)
        return codes, _look_up(*spans, self._slots, *table, self._count, adds, keys, codes)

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
    """Several that no longer grow, end to end, so that one call searches all. They share memory."""

    def __init__(self, dictionaries: Sequence[Dictionary]) -> None:
        self._arrays, firsts = [], []
        for name in "_slots", "_text", "_bounds":
            parts = [getattr(one, name) for one in dictionaries]
            self._arrays.append(np.concatenate(parts))
            firsts.append(np.cumsum([0, *map(len, parts)]))
            for one, part in zip(
                dictionaries, np.split(self._arrays[-1], firsts[-1][1:-1]), strict=True
            ):
                setattr(one, name, part)
        self._arrays.append(np.array(firsts))

    def find(self, cells: StringColumn) -> np.ndarray:
        """Equal runs of the cells are for each dictionary in turn."""
        codes = np.empty(len(cells.starts), np.int32)
        _find_in_each(cells.data, cells.starts, cells.ends, *self._arrays, codes)
        return codes


@inlined
def _key_of(data: np.ndarray, start: int, end: int) -> np.uint64:
    if end - start > 8:
        return fnv(data, start, end)
    key = _U(0)
    for k in range(start, end):
        key = key << _U(8) | _U(data[_U(k)])
    return key


@inlined
def _slot_of(
    data: np.ndarray,
    start: int,
    length: int,
    key: np.uint64,
    slots: np.ndarray,
    text: np.ndarray,
    bounds: np.ndarray,
) -> np.uint64:
    """The one that has this value, or else the empty one that would."""
    mask = _U(len(slots) - 1)
    slot = finish(key) & mask
    while slots[slot, 1]:
        code = np.int64(slots[slot, 1] & _U(0xFFFFFFFF)) - 1
        is_equal = slots[slot, 0] == key and slots[slot, 1] >> _U(32) == _U(length)
        for k in range(length if is_equal and length > 8 else 0):
            is_equal &= text[_U(bounds[code] + k)] == data[_U(start + k)]
        if is_equal:
            break
        slot = (slot + _U(1)) & mask
    return slot


@array_kernel("uint8[] int64[] int64[] uint64[,] uint8[] int64[] int64[,] int32[]!")
def _find_in_each(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    all_slots: np.ndarray,
    text: np.ndarray,
    bounds: np.ndarray,
    firsts: np.ndarray,
    codes: np.ndarray,
) -> None:
    for i in range(len(starts)):
        d = i * (firsts.shape[1] - 1) // len(starts)
        slots, key = all_slots[firsts[0, d] : firsts[0, d + 1]], _key_of(data, starts[i], ends[i])
        its_text, its_bounds = text[firsts[1, d] :], bounds[firsts[2, d] :]
        slot = _slot_of(data, starts[i], ends[i] - starts[i], key, slots, its_text, its_bounds)
        codes[i] = np.int64(slots[slot, 1] & _U(0xFFFFFFFF)) - 1


def _grown(array: np.ndarray, least: int) -> np.ndarray:
    if len(array) >= least:
        return array
    larger = np.zeros(max(least, 2 * len(array)), array.dtype)
    larger[: len(array)] = array
    return larger


@array_kernel(
    "uint8[] int64[] int64[] uint64[,]! uint8[]! int64[]! int64 boolean uint64[]! int32[]!"
)
def _look_up(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    slots: np.ndarray,
    text: np.ndarray,
    bounds: np.ndarray,
    count: int,
    adds: bool,
    keys: np.ndarray,
    codes: np.ndarray,
) -> int:
    mask = _U(len(slots) - 1)
    for i in range(len(starts)):
        keys[i] = _key_of(data, starts[i], ends[i])
    for i in range(len(starts)):  # With no branch, so that many cache misses overlap.
        codes[i] = slots[finish(keys[i]) & mask, 1]
    for i in range(len(starts)):
        start, length = starts[i], ends[i] - starts[i]
        slot = _slot_of(data, start, length, keys[i], slots, text, bounds)
        if adds and not slots[slot, 1]:
            for k in range(length):
                text[bounds[count] + k] = data[start + k]
            bounds[count + 1] = bounds[count] + length
            count += 1
            slots[slot, 0], slots[slot, 1] = keys[i], _U(length) << _U(32) | _U(count)
        codes[i] = np.int64(slots[slot, 1] & _U(0xFFFFFFFF)) - 1
    return count


@array_kernel("uint64[,] uint64[,]!")
def _rehash(old: np.ndarray, new: np.ndarray) -> None:
    mask = _U(len(new) - 1)
    for i in range(len(old)):
        if old[i, 1]:
            slot = finish(old[i, 0]) & mask
            while new[slot, 1]:
                slot = (slot + _U(1)) & mask
            new[slot, 0], new[slot, 1] = old[i, 0], old[i, 1]

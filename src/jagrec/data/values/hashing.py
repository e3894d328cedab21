"""The 64-bit id of a value, and its hash. Stored models depend on both, so they never change."""

import numpy as np

from jagrec.data.values.cells import StringColumn
from jagrec.support.jit import array_kernel, inlined
from jagrec.support.murmur import finish, murmur

_U = np.uint64
_FNV_START, _FNV_PRIME = _U(0xCBF29CE484222325), _U(0x100000001B3)
_ZERO, _MINUS = b"0-"


def raw_ids_of(cells: StringColumn) -> np.ndarray:
    """Return int64 ids. An integer that fits is its own id, and other text has its FNV-1a."""
    ids = np.empty(len(cells), np.uint64)
    _fill_ids(cells.data, cells.starts, cells.ends, ids)
    return ids.view(np.int64)


def hashes_of(ids: StringColumn | np.ndarray) -> np.ndarray:
    """Return the MurmurHash3 of each string's id, or of int64 ids, as uint64."""
    words = (raw_ids_of(ids) if isinstance(ids, StringColumn) else ids.copy()).view(np.uint64)
    _hash(words)
    return words


def mixed(numbers: np.ndarray) -> np.ndarray:
    """Turn each uint64 into another that looks random."""
    return finish(numbers)


@inlined
def fnv(data: np.ndarray, start: int, end: int) -> np.uint64:
    word = _FNV_START
    for k in range(start, end):
        word = (word ^ _U(data[_U(k)])) * _FNV_PRIME
    return word


@inlined
def _id_of(data: np.ndarray, start: int, end: int) -> np.uint64:
    is_negative = start < end and data[start] == _MINUS
    first = start + is_negative
    is_integer = 0 < end - first <= 19 and (data[first] != _ZERO or end - start == 1)
    number = _U(0)
    for k in range(first, end if is_integer else first):
        is_integer &= 0 <= data[k] - _ZERO <= 9
        number = number * _U(10) + _U(data[k] - _ZERO)
    if is_integer and number - _U(is_negative) < _U(1 << 63):
        return _U(0) - number if is_negative else number
    return fnv(data, start, end)


@array_kernel("uint8[] int64[] int64[] uint64[]!")
def _fill_ids(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, ids: np.ndarray) -> None:
    for i in range(len(starts)):
        ids[i] = _id_of(data, starts[i], ends[i])


@array_kernel("uint64[]!")
def _hash(words: np.ndarray) -> None:
    for i in range(len(words)):
        words[i] = murmur(words[i])

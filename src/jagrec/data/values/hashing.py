"""The 64-bit id of a value, and its hash. Stored models depend on both, so they never change."""

import numpy as np

from jagrec.data.values.cells import StringColumn
from jagrec.support.jit import array_kernel, inlined
from jagrec.support.murmur import finish, murmur

_U = np.uint64
_FNV_START, _FNV_PRIME = _U(0xCBF29CE484222325), _U(0x100000001B3)
_ZERO, _MINUS = b"0-"


def raw_ids_of(cells: StringColumn) -> np.ndarray:
    """int64. The id of an integer that fits is itself, and that of any other text its FNV-1a."""
    return _words(cells, False).view(np.int64)


def hashes_of(cells: StringColumn) -> np.ndarray:
    """MurmurHash3 of each cell's id, as uint64."""
    return _words(cells, True)


def mixed(numbers: np.ndarray) -> np.ndarray:
    """Each uint64 turned into another that looks random."""
    return finish.py_func(numbers)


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


def _words(cells: StringColumn, hashes: bool) -> np.ndarray:
    words = np.empty(len(cells), np.uint64)
    _fill_words(cells.data, cells.starts, cells.ends, hashes, words)
    return words


@array_kernel("uint8[] int64[] int64[] boolean uint64[]!")
def _fill_words(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, hashes: bool, words: np.ndarray
) -> None:
    for i in range(len(starts)):
        word = _id_of(data, starts[i], ends[i])
        words[i] = murmur(word) if hashes else word

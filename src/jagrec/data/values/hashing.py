"""The 64-bit id of a value, and its hash. Stored models depend on both, so they never change."""

import numpy as np

from jagrec.data.values.cells import Cells
from jagrec.jit import array_kernel, inlined

_U = np.uint64
_FNV_START, _FNV_PRIME = _U(0xCBF29CE484222325), _U(0x100000001B3)
_MURMUR = _U(0x87C37B91114253D5), _U(0x4CF5AD432745937F)
_FINISH = _U(0xFF51AFD7ED558CCD), _U(0xC4CEB9FE1A85EC53)
_ZERO, _MINUS = b"0-"


def hashes_of(cells: Cells) -> np.ndarray:
    """MurmurHash3 of each cell's id, as uint64.

    The id of an integer that fits int64 is itself, and that of any other text its FNV-1a.
    """
    hashes = np.empty(len(cells), np.uint64)
    _hash_cells(cells.data, cells.starts, cells.ends, hashes)
    return hashes


def mixed(numbers: np.ndarray) -> np.ndarray:
    """Each uint64 turned into another that looks random."""
    return finish.py_func(numbers)


@inlined
def finish(word: np.uint64) -> np.uint64:
    word = (word ^ word >> _U(33)) * _FINISH[0]
    word = (word ^ word >> _U(33)) * _FINISH[1]
    return word ^ word >> _U(33)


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


@inlined
def _rotated(word: np.uint64, bits: int) -> np.uint64:
    return word << _U(bits) | word >> _U(64 - bits)


@inlined
def _murmur(word: np.uint64) -> np.uint64:
    """MurmurHash3 x64-128, with seed 0, of the word and 8 zero bytes. Its halves are XORed."""
    low = _rotated(_rotated(word * _MURMUR[0], 31) * _MURMUR[1], 27) * _U(5) + _U(0x52DCE729)
    high = (low * _U(5) + _U(0x38495AB5)) ^ _U(16)
    low = (low ^ _U(16)) + high
    low, high = finish(low), finish(high + low)
    return (low + high) ^ (low + high + high)


@array_kernel("uint8[] int64[] int64[] uint64[]!")
def _hash_cells(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(len(starts)):
        hashes[i] = _murmur(_id_of(data, starts[i], ends[i]))

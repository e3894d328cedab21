"""The hash of a 64-bit id, for kernels. Stored models depend on it, so it never changes."""

import numpy as np

from jagrec.support.jit import inlined

_U = np.uint64
MULTIPLIERS = _U(0x87C37B91114253D5), _U(0x4CF5AD432745937F)
FINISHERS = _U(0xFF51AFD7ED558CCD), _U(0xC4CEB9FE1A85EC53)
ADDENDS = _U(0x52DCE729), _U(0x38495AB5)


@inlined
def murmur(word: np.uint64) -> np.uint64:
    """MurmurHash3 x64-128, with seed 0, of the word and 8 zero bytes. Its halves are XORed."""
    low = _rotated(_rotated(word * MULTIPLIERS[0], 31) * MULTIPLIERS[1], 27) * _U(5) + ADDENDS[0]
    high = (low * _U(5) + ADDENDS[1]) ^ _U(16)
    low = (low ^ _U(16)) + high
    low, high = finish(low), finish(high + low)
    return (low + high) ^ (low + high + high)


@inlined
def finish(word: np.uint64) -> np.uint64:
    word = (word ^ word >> _U(33)) * FINISHERS[0]
    word = (word ^ word >> _U(33)) * FINISHERS[1]
    return word ^ word >> _U(33)


@inlined
def _rotated(word: np.uint64, bits: int) -> np.uint64:
    return word << _U(bits) | word >> _U(64 - bits)

"""Sort int64 that are spread evenly, as hashed ids and their rows are, in linear time."""

import numpy as np

from jagrec.support.jit import array_kernel

_FEWEST = 2048  # Fewer are not worth loading a kernel for.
_MOVES_A_VALUE = 4


def ascending(values: np.ndarray) -> np.ndarray:
    if _FEWEST <= len(values) < 2**31:
        values, bits = np.ascontiguousarray(values), len(values).bit_length()
        least, ends = int(values.min()), np.zeros((1 << bits) + 1, np.int32)
        shift, found = (
            max((int(values.max()) - least).bit_length() - bits, 0),
            np.empty_like(values),
        )
        if _deal_and_insert(values, least, shift, ends, found):
            return found
    return np.sort(values)


@array_kernel("int64[] int64 int64 int32[]! int64[]!")
def _deal_and_insert(
    values: np.ndarray, least: int, shift: int, ends: np.ndarray, found: np.ndarray
) -> bool:
    """Deal the values into bins by their highest bits, and then sort by insertion, or give up."""
    for value in values:
        ends[(np.uint64(value - least) >> np.uint64(shift)) + np.uint64(1)] += 1
    for bin in range(1, len(ends)):
        ends[bin] += ends[bin - 1]
    for value in values:
        at = np.uint64(value - least) >> np.uint64(shift)
        found[np.uint64(ends[at])] = value
        ends[at] += 1
    moves = 0
    for k in range(1, len(found)):
        value, place = found[k], k
        while place and found[place - 1] > value:
            found[place], place = found[place - 1], place - 1
        found[place], moves = value, moves + k - place
        if moves > _MOVES_A_VALUE * len(found):
            return False
    return True

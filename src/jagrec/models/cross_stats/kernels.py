"""The encoder's arithmetic on a CPU, where its plain operators would take most of a step."""

import numpy as np

from jagrec.support.jit import array_kernel

MOST_COLUMNS = 4  # Of a cross. With codes below 2^31, their keys stay within int64.
MULTIPLIER_BITS, PRIME, WINDOW = 29, 2**31 - 1, 4
PRIOR_WEIGHTS = 0.5, 10.0  # Two views of a cell's mean: nearly as it is, and shrunk.
TRUSTED_COUNT = 20.0  # At which an id's vector counts half.
_F = np.float32


@array_kernel(
    "float32[,] int64[,] int64[] float32[,] float32[,] int64[,] int64[,] int32[] int32[] int64[]! "
    "int32[,]!"
)
def find_slots(
    dense: np.ndarray,
    ids: np.ndarray,
    binned: np.ndarray,
    fine_edges: np.ndarray,
    coarse_edges: np.ndarray,
    groups: np.ndarray,
    multipliers: np.ndarray,
    starts: np.ndarray,
    fingerprints: np.ndarray,
    scratch: np.ndarray,  # For a row's fingerprints, and then its codes.
    slots: np.ndarray,
) -> None:
    count, first = slots.shape[1], ids.shape[1]
    codes = scratch[count:]
    for i in range(len(dense)):
        for j in range(first):
            codes[j] = ids[i, j]
        for j in range(len(binned)):
            fine = coarse = 0
            for k in range(fine_edges.shape[1]):
                fine += dense[i, binned[j]] > fine_edges[j, k]
            for k in range(coarse_edges.shape[1]):
                coarse += dense[i, binned[j]] > coarse_edges[j, k]
            codes[first + j], codes[first + len(binned) + j] = fine, coarse
        for g in range(count):  # Two loops with no branch, so that the cache misses overlap.
            key = multipliers[MOST_COLUMNS, g]
            for place in range(MOST_COLUMNS):
                key += codes[groups[place, g]] * multipliers[place, g]
            scratch[g] = np.uint64(key) % np.uint64(PRIME)
            slots[i, g] = starts[np.uint64(key) % np.uint64(len(starts))]
        for g in range(count):
            start, found = np.int64(slots[i, g]), 0
            for k in range(WINDOW):
                found = max(found, (start + k) * (fingerprints[np.uint64(start + k)] == scratch[g]))
            slots[i, g] = found


@array_kernel("float32[,] int64[] float32[,] int64[] float32[,] float32[,]!")
def fill_numbers(
    dense: np.ndarray,
    linear: np.ndarray,
    linear_scaling: np.ndarray,
    pieces: np.ndarray,
    piece_scaling: np.ndarray,
    inputs: np.ndarray,
) -> None:
    for i in range(len(dense)):
        for j in range(len(linear)):
            inputs[i, j] = (dense[i, np.uint64(linear[j])] - linear_scaling[0, j]) * linear_scaling[
                1, j
            ]
        for j in range(len(pieces)):
            share = (dense[i, np.uint64(pieces[j])] - piece_scaling[0, j]) * piece_scaling[1, j]
            inputs[i, len(linear) + j] = min(max(share, _F(0)), _F(1)) - piece_scaling[2, j]


@array_kernel("int32[,] float32[,] float32[,] float32[,] int64 float32[,]! float32[,]!")
def fill_statistics(
    slots: np.ndarray,
    sums: np.ndarray,
    own: np.ndarray,
    count_scaling: np.ndarray,
    first: int,
    inputs: np.ndarray,
    trust: np.ndarray,
) -> None:
    groups, labels = slots.shape[1], sums.shape[1] // 2
    size = groups * labels
    for i in range(len(slots)):
        near, shrunk = inputs[i, first:], inputs[i, first + size :]
        counts = inputs[i, first + 2 * size :]
        for g in range(groups):
            slot, most = np.uint64(slots[i, g]), _F(0)
            for k in range(labels):
                weight = max(sums[slot, k] - own[i, k] * _F(slot > 0), _F(0))
                total = sums[slot, labels + k] - own[i, labels + k] * _F(slot > 0)
                near[g * labels + k] = total / (weight + _F(PRIOR_WEIGHTS[0]))
                shrunk[g * labels + k] = total / (weight + _F(PRIOR_WEIGHTS[1]))
                most = max(most, weight)
            counts[g] = most
        for j in range(2 * size):
            near[j] = _F(2) * near[j] / np.sqrt(_F(1) + abs(near[j]))
        for j in range(trust.shape[1]):
            trust[i, j] = counts[j] / (counts[j] + _F(TRUSTED_COUNT))
        for g in range(groups):
            counts[g] = (np.log(counts[g] + _F(1)) - count_scaling[0, g]) * count_scaling[1, g]

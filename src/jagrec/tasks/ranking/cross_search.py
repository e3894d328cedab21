"""Choose the crosses of columns whose cells say most about a label, as boosting would.

Each round takes the cross that best predicts what the earlier ones have left unexplained, and then
also considers that cross with each further column. A row is predicted only from the rows before it,
so a cross of rare cells gains nothing by memorising.
"""

import functools
import itertools

import numpy as np

from jagrec.data.values.hashing import mixed
from jagrec.models.cross_stats.kernels import MOST_COLUMNS
from jagrec.support.jit import array_kernel

Cross = tuple[int, ...]
_MOST_PAIRED, _RECHECKED = 48, 12
_PRIOR_ROWS, _STEP, _LONGEST_STEP = 8.0, 0.5, 1.5


def choose_crosses(
    codes: np.ndarray, labels: np.ndarray, weights: np.ndarray, is_binary: bool, count: int
) -> list[Cross]:
    """Return up to `count` crosses, the best first.

    Args:
        codes: [columns, rows], with the rows in random order.
        labels: 0 and 1, or standardised.
    """
    if len(codes) < 2 or not count or not weights.any():
        return []
    model = _Boosting(codes, labels, weights, is_binary)
    ranked = sorted(range(len(codes)), key=lambda column: -model.gain((column,)))
    for column in ranked:
        model.add((column,))
    columns = sorted(ranked[:_MOST_PAIRED])
    gains: dict[Cross, float] = {p: model.gain(p) for p in itertools.combinations(columns, 2)}
    chosen: list[Cross] = []
    while gains and len(chosen) < count:
        for cross in sorted(gains, key=gains.__getitem__)[-_RECHECKED:]:  # Gains mostly fall.
            gains[cross] = model.gain(cross)
        chosen.append(best := max(gains, key=gains.__getitem__))
        del gains[best]
        model.add(best)
        for column in columns if len(best) < MOST_COLUMNS else ():
            if (longer := tuple(sorted({*best, column}))) not in gains and longer not in chosen:
                gains[longer] = model.gain(longer)
    return chosen


class _Boosting:
    def __init__(
        self, codes: np.ndarray, labels: np.ndarray, weights: np.ndarray, is_binary: bool
    ) -> None:
        salts = np.arange(len(codes), dtype=np.uint64)[:, None] << np.uint64(32)
        self._hashes = mixed(codes.astype(np.uint64) + salts + np.uint64(1))
        self._labels, self._weights, self._is_binary = labels, weights, is_binary
        mean = np.clip(np.average(labels, weights=weights), 1e-6, 1 - 1e-6)
        self._scores = np.full(len(labels), np.log(mean / (1 - mean)) if is_binary else 0.0)
        self._prior = np.array([_PRIOR_ROWS * (mean * (1 - mean) if is_binary else 1)])
        slots = 1 << (2 * len(labels)).bit_length()
        self._tags, self._sums = np.empty(slots, np.uint64), np.empty((slots, 2))
        self._estimates, self._moments = np.empty(len(labels)), np.empty(2)
        self._differentiate()

    def gain(self, cross: Cross) -> float:
        keys = functools.reduce(np.add, (self._hashes[column] for column in cross))
        self._tags.fill(0)
        scratch = self._tags, self._sums, self._estimates, self._moments
        _estimate_in_order(keys, self._residuals, self._curvatures, self._prior, *scratch)
        return max(self._moments[0], 0) ** 2 / self._moments[1]

    def add(self, cross: Cross) -> None:
        if self.gain(cross):
            length = min(self._moments[0] / self._moments[1], _LONGEST_STEP)
            self._scores += _STEP * length * self._estimates
            self._differentiate()

    def _differentiate(self) -> None:
        predictions, self._curvatures = self._scores, self._weights
        if self._is_binary:
            predictions = 1 / (1 + np.exp(-self._scores.clip(-30, 30)))
            self._curvatures = self._weights * predictions * (1 - predictions)
        self._residuals = self._weights * (self._labels - predictions)


@array_kernel("uint64[] float64[] float64[] float64[] uint64[]! float64[,]! float64[]! float64[]!")
def _estimate_in_order(
    keys: np.ndarray,
    residuals: np.ndarray,
    curvatures: np.ndarray,
    prior: np.ndarray,
    tags: np.ndarray,
    sums: np.ndarray,
    estimates: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Give each row the Newton step of its cell's earlier rows, and sum how well those fit."""
    mask, agreement, size = np.uint64(len(tags) - 1), 0.0, 1e-12
    for i in range(len(keys)):
        tag, slot = keys[i] | np.uint64(1), keys[i] >> np.uint64(20) & mask
        while tags[slot] != 0 and tags[slot] != tag:
            slot = (slot + np.uint64(1)) & mask
        if tags[slot] == 0:
            tags[slot], sums[slot, 0], sums[slot, 1] = tag, 0.0, prior[0]
        estimates[i] = sums[slot, 0] / sums[slot, 1]
        sums[slot, 0] += residuals[i]
        sums[slot, 1] += curvatures[i]
        agreement += residuals[i] * estimates[i]
        size += curvatures[i] * estimates[i] ** 2
    moments[0], moments[1] = agreement, size

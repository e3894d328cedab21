"""Metrics of predicted click probabilities."""

import math

import numpy as np
import torch
from torch import Tensor

from jagrec.metrics.ranking import ScoreCounts

_LEAST_PROBABILITY = np.finfo(np.float64).eps


class BinaryMetrics:
    """AUC, log loss, normalized entropy and calibration, over any number of batches.

    NE is the log loss divided by that of always predicting the labels' mean: below 1 beats that.
    Calibration is the mean prediction divided by the mean label. What is undefined, such as the
    AUC of one class, is NaN.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._scores = ScoreCounts()
        self._samples = 0
        self._positives = self._loss = self._predicted = 0.0

    def update(self, predictions: Tensor, labels: Tensor) -> None:
        """Add probabilities and their labels, which are 0 or 1."""
        p, y = (x.detach().to("cpu", torch.float64).numpy().ravel() for x in (predictions, labels))
        if len(p) != len(y):
            raise ValueError(f"there are {len(p)} predictions, but {len(y)} labels.")
        if len(wrong := p[~((p >= 0) & (p <= 1))]):
            raise ValueError(f"prediction {wrong[0]} is no probability. Apply a sigmoid to logits.")
        if len(wrong := y[(y != 0) & (y != 1)]):
            raise ValueError(f"label {wrong[0]} is neither 0 nor 1.")
        self._scores.add(p, y)
        self._samples += len(y)
        self._positives += float(y.sum())
        self._predicted += float(p.sum())
        self._loss -= float(np.log(np.where(y, p, 1 - p).clip(_LEAST_PROBABILITY)).sum())

    def compute(self) -> dict[str, float]:
        """auc, log_loss, ne and calibration, over everything since the last reset."""
        rate, log_loss = _ratio(self._positives, self._samples), _ratio(self._loss, self._samples)
        entropy = -sum(share * math.log(share) for share in (rate, 1 - rate) if share > 0)
        return {
            "auc": self._scores.auc(),
            "log_loss": log_loss,
            "ne": _ratio(log_loss, entropy),
            "calibration": _ratio(self._predicted, self._positives),
        }

    def calibration_curve(self, bins: int = 10) -> list[tuple[float, float]]:
        """The mean prediction and the mean label of about equal groups, by rising prediction."""
        scores, negatives, positives = self._scores.table()
        counts = negatives + positives
        group = ((np.cumsum(counts) - counts) * bins // max(self._samples, 1)).astype(np.int64)
        sums = [np.bincount(group, x) for x in (counts, scores * counts, positives)]
        return [(float(p / n), float(y / n)) for n, p, y in zip(*sums, strict=True) if n]


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan

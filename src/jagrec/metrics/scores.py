"""What the metrics of every task share: checked batches, and the calibration curve."""

import math

import numpy as np
import torch
from torch import Tensor

from jagrec.metrics.ranking import ScoreCounts


class ScoreMetrics:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._scores = ScoreCounts()
        self._samples = self._labels = self._predicted = 0.0
        self._losses: dict[str, float] = {}

    def update(self, predictions: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """Add predictions and their labels. A weight of 2 counts a sample twice."""
        given = predictions, labels, torch.ones(labels.numel()) if weights is None else weights
        p, y, w = (x.detach().to("cpu", torch.float64).numpy().ravel() for x in given)
        if len(p) != len(y):
            raise ValueError(f"there are {len(p)} predictions, but {len(y)} labels.")
        if len(w) != len(y):
            raise ValueError(f"there are {len(w)} weights, but {len(y)} labels.")
        if len(wrong := w[~((w >= 0) & np.isfinite(w))]):
            raise ValueError(f"weight {wrong[0]} is no number from 0 up.")
        for name, losses in self._losses_of(p, y).items():
            self._losses[name] = self._losses.get(name, 0.0) + float((w * losses).sum())
        self._scores.add(p, y, w)
        self._samples += float(w.sum())
        self._labels += float((w * y).sum())
        self._predicted += float((w * p).sum())

    def compute(self) -> dict[str, float]:
        raise NotImplementedError

    def calibration_curve(self, bins: int = 10) -> list[tuple[float, float]]:
        """The mean prediction and the mean label of about equal groups, by rising prediction."""
        scores, negatives, positives = self._scores.table()
        counts = negatives + positives
        group = (np.cumsum(counts) - counts) * bins // (self._samples or 1)
        group = group.clip(0, bins - 1).astype(np.int64)
        sums = [np.bincount(group, x) for x in (counts, scores * counts, positives)]
        return [(float(p / n), float(y / n)) for n, p, y in zip(*sums, strict=True) if n]

    def _losses_of(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        """Of each sample. It raises for a batch that is wrong."""
        raise NotImplementedError

    def _mean(self, loss: str) -> float:
        return ratio(self._losses.get(loss, 0.0), self._samples)


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan

"""Metrics of predicted numbers."""

import math

import numpy as np

from jagrec.metrics.scores import ScoreMetrics, ratio


class RegressionMetrics(ScoreMetrics):
    def reset(self) -> None:
        super().reset()
        self._origin: float | None = None  # Sums around a label keep the variance of large ones.

    def compute(self) -> dict[str, float]:
        """R² is the share of the labels' variance that the predictions explain."""
        mse, variance = self._mean("squared"), self._mean("spread") - self._mean("shift") ** 2
        r2 = 1 - ratio(mse, max(variance, 0))
        return {"rmse": math.sqrt(mse), "mae": self._mean("absolute"), "mse": mse, "r2": r2}

    def _losses_of(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        if self._origin is None and len(labels):
            self._origin = float(labels[0])
        errors, shifts = predictions - labels, labels - (self._origin or 0)
        return {"squared": errors**2, "absolute": abs(errors), "shift": shifts, "spread": shifts**2}

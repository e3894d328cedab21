"""Metrics of predicted click probabilities."""

import math

import numpy as np

from jagrec.metrics.scores import ScoreMetrics, ratio

_LEAST_PROBABILITY = np.finfo(np.float64).eps


class BinaryMetrics(ScoreMetrics):
    """AUC, log loss, normalized entropy and calibration, over any number of batches.

    Predictions are probabilities, and labels are 0 or 1. NE is the log loss divided by that of
    always predicting the labels' mean: below 1 beats that. Calibration is the mean prediction
    divided by the mean label. What is undefined, such as the AUC of one class, is NaN.
    """

    def compute(self) -> dict[str, float]:
        """auc, log_loss, ne and calibration, over everything since the last reset."""
        rate, log_loss = ratio(self._labels, self._samples), self._mean("log")
        entropy = -sum(share * math.log(share) for share in (rate, 1 - rate) if share > 0)
        return {
            "auc": self._scores.auc(),
            "log_loss": log_loss,
            "ne": ratio(log_loss, entropy),
            "calibration": ratio(self._predicted, self._labels),
        }

    def _losses_of(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        if len(wrong := predictions[~((predictions >= 0) & (predictions <= 1))]):
            raise ValueError(f"prediction {wrong[0]} is no probability. Apply a sigmoid to logits.")
        if len(wrong := labels[(labels != 0) & (labels != 1)]):
            raise ValueError(f"label {wrong[0]} is neither 0 nor 1.")
        chances = np.where(labels, predictions, 1 - predictions)
        return {"log": -np.log(chances.clip(_LEAST_PROBABILITY))}

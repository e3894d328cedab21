"""Predictions of the validation rows: their metrics, and how sure those are."""

import copy
import functools
import math

import numpy as np
import torch

from jagrec.data.arrays import Arrays
from jagrec.metrics import formulas
from jagrec.tasks.ranking.objective import Measurement, Objective, Target
from jagrec.tasks.task import Predictions

_KEPT_ROWS, _RESAMPLES, _RESAMPLED_AT_ONCE = 1 << 15, 200, 1 << 20
_TERMS = "weight", "label", "prediction"
Figures = dict[str, np.ndarray]


class Validated:
    """The metrics of all rows, and the predictions of an evenly spaced sample of them."""

    def __init__(self, objective: Objective, arrays: Arrays, predictions: Predictions) -> None:
        self.objective, self.measurement = objective, Measurement(objective)
        stride, kept = math.ceil(len(arrays["ids"]) / _KEPT_ROWS), []
        for rows, scores in predictions:
            self.measurement.add(scores, arrays, rows)
            kept.append(scores.numpy().reshape(len(rows), -1)[rows % stride == 0])
        self.results, self.predictions = self.measurement.results(), np.concatenate(kept)
        self.rows = np.arange(0, len(arrays["ids"]), stride)
        self._labels = arrays["labels"][self.rows].reshape(len(self.rows), -1)
        self._weights = (
            arrays["weights"][self.rows] if "weights" in arrays else np.ones(len(self.rows))
        )
        self._shrinkage = math.sqrt(len(self.rows) / len(arrays["ids"]))

    def part(self, places: np.ndarray) -> "Validated":
        """Return it with only these rows of the sample, for `figures`."""
        part = copy.copy(self)
        part.rows, part.predictions = self.rows[places], self.predictions[places]
        part._labels, part._weights = self._labels[places], self._weights[places]
        return part

    def figures(self, counts: np.ndarray, predictions: np.ndarray | None = None) -> Figures:
        """Return the metrics for each row of `counts`, which says how often each sample counts."""
        found: Figures = {}
        targets = self.objective.targets
        columns = (self.predictions if predictions is None else predictions).T, self._labels.T
        for target, scores, labels in zip(targets, *columns, strict=True):
            weights = self._weights * ~np.isnan(labels)
            found |= _figures(
                target, scores.astype(float), np.nan_to_num(labels).astype(float), weights, counts
            )
        if not self.objective.is_single:
            losses = [found[one.loss_metric] / one.loss_unit for one in targets]
            found["loss"] = np.nansum(losses, axis=0) / len(targets)
        return found

    @functools.cached_property
    def resampled(self) -> Figures:
        """The metrics of all rows under a Poisson bootstrap. All predictions get the same draws."""
        size, random = len(self.rows), np.random.default_rng(0)
        quantiles = _poisson_quantiles()
        parts = [
            self.figures(quantiles[random.integers(0, 256, (len(draws), size), np.uint8)])
            for draws in np.array_split(
                range(_RESAMPLES), math.ceil(_RESAMPLES * size / _RESAMPLED_AT_ONCE)
            )
        ]
        plain = self.figures(np.ones((1, size)))
        return {
            name: value + self._shrinkage * (np.concatenate([p[name] for p in parts]) - plain[name])
            for name, value in self.results.items()
        }


def interval(resampled: np.ndarray) -> list[float]:
    """Return the middle 95%, or NaN if the figure is often undefined."""
    defined = resampled[np.isfinite(resampled)]
    return (
        np.percentile(defined, [2.5, 97.5]).tolist()
        if 2 * len(defined) > len(resampled)
        else [math.nan] * 2
    )


def _poisson_quantiles() -> np.ndarray:
    chances = np.cumsum([1 / math.e / math.factorial(k) for k in range(8)])
    return chances.searchsorted((np.arange(256) + 0.5) / 256).astype(float)


def _figures(
    target: Target, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, counts: np.ndarray
) -> Figures:
    terms = [*_TERMS, *(["nats"] if target.is_binary else ["squared", "absolute", "label_squared"])]
    shift = 0 if target.is_binary else target.mean  # So that a large label keeps its variance.
    batch = formulas.Batch(scores - shift, labels - shift, weights)
    by_row = np.stack([weights * formulas.TERMS[term](batch) for term in terms], axis=1)
    totals = (torch.from_numpy(counts) @ torch.from_numpy(by_row)).unbind(1)
    sums = formulas.Sums(dict(zip(terms, totals, strict=True)), undefined=math.nan, margin=0)
    return {
        target.prefix + name: _aucs(scores, labels, counts * weights)
        if name == "auc"
        else sums[name].numpy()
        for name in target.metric_names
    }


def _aucs(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return an AUC for each row of weights."""
    positives, negatives = np.flatnonzero(labels), np.flatnonzero(labels == 0)
    negatives = negatives[scores[negatives].argsort()]
    below = np.zeros((len(weights), len(negatives) + 1))
    weights.take(negatives, axis=1).cumsum(axis=1, out=below[:, 1:])
    low, high = (
        scores[negatives].searchsorted(scores[positives], side) for side in ("left", "right")
    )
    above = weights.take(positives, axis=1)
    wins = (above * (below.take(low, axis=1) + below.take(high, axis=1))).sum(axis=1) / 2
    pairs = above.sum(axis=1) * below[:, -1]
    return wins / np.where(pairs > 0, pairs, np.nan)

"""Logistic or ridge regression on dense features and one-hot ids; and the baseline."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jagrec.data.batch import Batch
from jagrec.support.jit import array_kernel
from jagrec.tasks.ranking.objective import Target

PENALTIES = 10.0, 1.0  # On the squared weights, against twice the summed loss: 1 / C.
_ITERATIONS, _HISTORY, _TOLERANCE = 60, 8, 1e-6


class LBFGS(torch.optim.LBFGS):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)  # PyTorch's would import Dynamo.


class Design(NamedTuple):
    dense: np.ndarray  # [rows, inputs], the last of which is 1
    rows: np.ndarray  # Of each id,
    columns: np.ndarray  # its weight, after those of the dense inputs,
    values: np.ndarray  # and 1 / sqrt(its bag's length).

    def times(self, weights: np.ndarray) -> np.ndarray:
        products = (self.dense @ weights[: self.dense.shape[1]].astype(np.float32)).astype(float)
        _add_products(self.rows, self.columns, self.values, weights, products)
        return products

    def transposed_times(self, by_row: np.ndarray, count: int) -> np.ndarray:
        products = np.zeros(count)
        products[: self.dense.shape[1]] = by_row.astype(np.float32) @ self.dense
        _add_products(self.columns, self.rows, self.values, by_row, products)
        return products


class LinearModel:
    """Fitted to one batch, for each label and each of PENALTIES."""

    def __init__(self, batch: Batch, targets: list[Target]) -> None:
        self._targets, sparse = targets, batch.sparse_features
        self._known = [np.unique(sparse[key].values().numpy()) for key in sparse.keys()]  # noqa: SIM118
        design = self._design(batch)
        count = design.dense.shape[1] + sum(map(len, self._known))
        self._weights = [
            fit(design, np.zeros(count), target, *answers, PENALTIES)
            for target, answers in zip(targets, answers_in([batch]), strict=True)
        ]

    def predict(self, batch: Batch) -> torch.Tensor:
        """Return [penalties, batch, labels]."""
        design = self._design(batch)
        by_label = [
            target.predictions(
                torch.from_numpy(np.stack(list(map(design.times, fits))) + target.mean_output)
            )
            for target, fits in zip(self._targets, self._weights, strict=True)
        ]
        return torch.stack(by_label, 2).float()

    def _design(self, batch: Batch) -> Design:
        dense = np.pad(batch.dense_features.numpy(), [(0, 0), (0, 1)], constant_values=1)
        sparse, first, parts = batch.sparse_features, dense.shape[1], []
        for key, known in zip(sparse.keys(), self._known, strict=True):
            ids, lengths = sparse[key].values().numpy(), sparse[key].lengths().numpy()
            rows, places = np.arange(len(dense)).repeat(lengths), known.searchsorted(ids)
            is_known = known.searchsorted(ids, "right") > places
            rows = rows[is_known]
            parts.append((rows, first + places[is_known], lengths[rows] ** -0.5))
            first += len(known)
        rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
        return Design(
            dense, rows.astype(np.int32), columns.astype(np.int32), values.astype(np.float32)
        )


def answers_in(batches: Sequence[Batch]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each label's values and weights. A missing one has 0 for both."""
    labels = torch.cat([batch.labels for batch in batches]).double().numpy()
    weights = np.ones(len(labels))
    if parts := [batch.weights for batch in batches if batch.weights is not None]:
        weights = torch.cat(parts).double().numpy()
    weights = weights / (weights.mean() or 1)
    return [
        (np.nan_to_num(one), weights * ~np.isnan(one)) for one in labels.reshape(len(weights), -1).T
    ]


def fit(
    design: Design,
    start: np.ndarray,
    target: Target,
    labels: np.ndarray,
    weights: np.ndarray,
    penalties: Sequence[float],
    earlier_rows: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Return the model's weights under each penalty. Its outputs add `target.mean_output`.

    Args:
        earlier_rows: If `start` was fitted to other rows: their sum of squares for each input.
            Each weight is then held to its start as firmly as those rows would hold it.
    """
    count = len(start)
    labels = labels if target.is_binary else (labels - target.mean) / target.scale
    squares = design._replace(dense=design.dense**2, values=design.values**2)
    variance = target.mean * (1 - target.mean) if target.is_binary else 1.0
    curvatures = squares.transposed_times(weights * variance, count)
    fits, centre = [start], 0.0 if earlier_rows is None else start
    for least in penalties:
        penalty = least + (0.0 if earlier_rows is None else variance * earlier_rows)
        # Counts differ by orders of magnitude, so the search is in units of the curvature.
        units = np.sqrt(len(labels) / (curvatures + penalty))
        point = torch.from_numpy(fits[-1] / units)

        def loss(
            point: torch.Tensor = point, units: np.ndarray = units, penalty: Any = penalty
        ) -> float:
            found = point.numpy() * units
            outputs = design.times(found) + target.mean_output
            if target.is_binary:
                tails = np.exp(-np.abs(outputs))
                errors = np.where(outputs > 0, 1, tails) / (1 + tails) - labels
                losses = np.maximum(outputs, 0) + np.log1p(tails) - outputs * labels
            else:
                errors, losses = outputs - labels, (outputs - labels) ** 2 / 2
            pulls = penalty * (found - centre)
            gradient = design.transposed_times(errors * weights, count) + pulls
            point.grad = torch.from_numpy(gradient * units / len(labels))
            return float((losses * weights).sum() + (pulls * (found - centre)).sum() / 2) / len(
                labels
            )

        options: dict[str, Any] = {"history_size": _HISTORY, "tolerance_change": _TOLERANCE}
        LBFGS([point], max_iter=_ITERATIONS, line_search_fn="strong_wolfe", **options).step(loss)
        fits.append(point.numpy() * units)
    return fits[1:]


@array_kernel("int32[] int32[] float32[] float64[] float64[]!")
def _add_products(
    targets: np.ndarray,
    sources: np.ndarray,
    values: np.ndarray,
    given: np.ndarray,
    sums: np.ndarray,
) -> None:
    for i in range(len(targets)):
        sums[targets[i]] += values[i] * given[sources[i]]

"""What differs between predicting a click and predicting a number, for one label or several."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jagrec.data.arrays import Arrays
from jagrec.data.features import Features
from jagrec.metrics import Metrics

TITLES = {
    "auc": "AUC",
    "log_loss": "Log loss",
    "ne": "NE",
    "calibration": "Calibration",
    "rmse": "RMSE",
    "mae": "MAE",
    "mse": "MSE",
    "r2": "R2",
}


@dataclass(frozen=True)
class Target:
    """One label. A regression learns it standardised, so that the same rates suit any unit."""

    name: str
    is_binary: bool
    mean: float
    scale: float
    prefix: str  # Of its metrics' keys: "visit/", if there are several labels.

    @property
    def metric_names(self) -> list[str]:
        return (
            ["auc", "log_loss", "ne", "calibration"]
            if self.is_binary
            else ["rmse", "mae", "mse", "r2"]
        )

    @property
    def loss_metric(self) -> str:
        return self.prefix + ("log_loss" if self.is_binary else "mse")

    @property
    def quality_metric(self) -> str:
        return self.prefix + ("auc" if self.is_binary else "r2")

    @property
    def loss_unit(self) -> float:
        return 1.0 if self.is_binary else self.scale**2

    @property
    def mean_output(self) -> float:
        """The output that predicts the mean label."""
        return math.log(max(self.mean, 1e-9) / max(1 - self.mean, 1e-9)) if self.is_binary else 0.0

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.is_binary:  # PyTorch's own function wakes its threads for any number of samples.
            return functional.softplus(outputs).addcmul(outputs, labels, value=-1)
        return (outputs - (labels - self.mean) / self.scale).square()

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() if self.is_binary else outputs * self.scale + self.mean


class Objective:
    """All labels of a model. Tensors are [batch] for one, and [batch, labels] for several."""

    def __init__(self, features: Features) -> None:
        labels = features.schema.labels
        self.targets = [
            Target(label.name, label.is_binary, mean, scale, f"{label.name}/" if labels[1:] else "")
            for label, mean, scale in zip(
                labels, features.label_means, features.label_scales, strict=True
            )
        ]
        first, self.is_single = self.targets[0], len(labels) == 1
        self.loss_metric = first.loss_metric if self.is_single else "loss"
        self.quality_metric = first.quality_metric
        self.loss_unit = first.loss_unit if self.is_single else 1.0
        self.titles = {"loss": "Loss"} | {
            one.prefix + name: one.prefix.replace("/", ": ") + TITLES[name]
            for one in self.targets
            for name in one.metric_names
        }

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return [batch]: the mean over the labels, with 0 for a missing one."""
        if self.is_single:
            return self.targets[0].losses(outputs, labels)
        parts = zip(self.targets, outputs.unbind(1), labels.nan_to_num().unbind(1), strict=True)
        losses = torch.stack([one.losses(*pair) for one, *pair in parts], 1)
        return (losses * ~labels.isnan()).mean(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        if self.is_single:
            return self.targets[0].predictions(outputs)
        return torch.stack(
            [one.predictions(outputs[:, i]) for i, one in enumerate(self.targets)], 1
        )


class Measurement:
    """The metrics of each label, over the rows that have it."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.by_label = [Metrics(one.metric_names, local=True) for one in objective.targets]

    def add(self, predictions: Tensor, arrays: Arrays, rows: np.ndarray) -> None:
        count = len(self.by_label)
        labels = torch.from_numpy(arrays["labels"][rows]).view(-1, count)
        weights = [torch.from_numpy(arrays["weights"][rows])] if "weights" in arrays else []
        columns = predictions.view(-1, count).unbind(1), labels.unbind(1)
        for metrics, scores, answers in zip(self.by_label, *columns, strict=True):
            is_known = ~answers.isnan()
            metrics.update(*(part[is_known] for part in (scores, answers, *weights)))

    def results(self) -> dict[str, float]:
        targets = self._objective.targets
        found = {
            one.prefix + name: value
            for one, metrics in zip(targets, self.by_label, strict=True)
            for name, value in metrics.compute().items()
        }
        if self._objective.is_single:
            return found
        losses = np.array([found[one.loss_metric] / one.loss_unit for one in targets])
        return {"loss": float(np.nansum(losses)) / len(targets), **found}

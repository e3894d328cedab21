"""What differs between predicting a click and predicting a number."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from jagrec.data.features import Features
from jagrec.metrics import Metrics


@dataclass(frozen=True)
class Task:
    metric_names: list[str]
    loss_name: str  # The metric that chooses the kept model.
    quality_name: str  # The one that is shown beside it.
    losses: Callable[[Tensor, Tensor], Tensor]  # Of each output and its label.
    loss_unit: float  # What brings those to the scale of the metric.
    predictions: Callable[[Tensor], Tensor]
    mean_output: float  # The output that predicts the mean label.

    def new_metrics(self) -> Metrics:
        return Metrics(self.metric_names, local=True)  # Every rank sees all predictions.


def task_for(features: Features) -> Task:
    """A regression learns the standardised label, so that the same rates suit any unit."""
    mean, scale = features.label_mean, features.label_scale
    if features.schema.task == "binary":
        odds = max(mean, 1e-9) / max(1 - mean, 1e-9)
        names = ["auc", "log_loss", "ne", "calibration"]
        return Task(names, "log_loss", "auc", _cross_entropies, 1.0, Tensor.sigmoid, math.log(odds))
    return Task(
        ["rmse", "mae", "mse", "r2"],
        "mse",
        "r2",
        losses=lambda outputs, labels: (outputs - (labels - mean) / scale).square(),
        loss_unit=scale**2,
        predictions=lambda outputs: outputs * scale + mean,
        mean_output=0.0,
    )


def _cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")

"""What differs between predicting a click and predicting a number."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from jagrec.data.features import Features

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
class Objective:
    metric_names: list[str]
    loss_metric: str
    quality_metric: str
    losses: Callable[[Tensor, Tensor], Tensor]  # From the model's outputs and their labels.
    loss_unit: float
    predictions: Callable[[Tensor], Tensor]  # From the model's outputs.
    mean_output: float  # The output that predicts the mean label.


def objective_for(features: Features) -> Objective:
    """A regression learns the standardised label, so that the same rates suit any unit."""
    mean, scale = features.label_mean, features.label_scale
    if features.schema.task == "binary":
        return Objective(
            metric_names=["auc", "log_loss", "ne", "calibration"],
            loss_metric="log_loss",
            quality_metric="auc",
            losses=_cross_entropies,
            loss_unit=1.0,
            predictions=Tensor.sigmoid,
            mean_output=math.log(max(mean, 1e-9) / max(1 - mean, 1e-9)),
        )
    return Objective(
        metric_names=["rmse", "mae", "mse", "r2"],
        loss_metric="mse",
        quality_metric="r2",
        losses=lambda outputs, labels: (outputs - (labels - mean) / scale).square(),
        loss_unit=scale**2,
        predictions=lambda outputs: outputs * scale + mean,
        mean_output=0.0,
    )


def _cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    """PyTorch's own function wakes its threads for any number of samples."""
    return functional.softplus(logits).addcmul(logits, labels, value=-1)

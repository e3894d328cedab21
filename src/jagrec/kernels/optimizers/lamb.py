"""LAMB (You et al., 2020), with a trust ratio for each row."""

import torch

from jagrec.kernels.optimizers.adam import (
    MOMENTS,
    OPTIONS,
    AdamLike,
    kernel_direction,
    new_moments,
    reference_direction,
    update_moments,
)
from jagrec.kernels.optimizers.base import Hyperparameters, OptimizerKind, OptimizerSpec
from jagrec.kernels.optimizers.primitives import Value, norms, where
from jagrec.kernels.optimizers.reference import Rows


def _reference(rows: Rows, h: Hyperparameters) -> None:
    first, second = update_moments(rows, rows.g.square(), h)
    direction = reference_direction(first, second, rows.step, h).add_(rows.w, alpha=h.decay)
    w_norm, direction_norm = rows.norms(rows.w, direction)
    direction *= torch.where((w_norm > 0) & (direction_norm > 0), w_norm / direction_norm, 1.0)
    rows.w.sub_(direction, alpha=h.lr)


def _kernel(w: Value, g: Value, state: Value, f: Value, whole: Value) -> Value:
    first, second = new_moments(g, state, f)
    direction = kernel_direction(first, second, f) + f.decay * w
    w_norm, direction_norm = norms(w, direction, whole)
    rate = where((w_norm > 0) & (direction_norm > 0), f.lr * w_norm / direction_norm, f.lr)
    return w - rate * direction, first, second


_KIND = OptimizerKind("lamb", MOMENTS, _reference, _kernel, statistics=2, corrects_bias=True)


class LAMB(AdamLike):
    """AdamW's direction u, decay included, scaled for each row: w -= lr * (‖w‖ / ‖u‖) * u."""

    spec = OptimizerSpec("LAMB", OPTIONS, _KIND, decouples_decay=True)

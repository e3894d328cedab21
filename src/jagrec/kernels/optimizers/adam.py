"""torch.optim.Adam and AdamW, with and without AMSGrad, and PartialRowWiseAdam."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from jagrec.kernels.optimizers.base import (
    COMMON_OPTIONS,
    Hyperparameters,
    OptimizerKind,
    OptimizerSpec,
    StateSlot,
)
from jagrec.kernels.optimizers.primitives import Value, gradient_mean_square, maximum, sqrt
from jagrec.kernels.optimizers.reference import RowOptimizer, Rows


def update_moments(rows: Rows, squares: Tensor, h: Hyperparameters) -> tuple[Tensor, Tensor]:
    first = rows.state[0].mul_(h.beta1).add_(rows.g, alpha=1 - h.beta1)
    return first, rows.state[1].mul_(h.beta2).add_(squares, alpha=1 - h.beta2)


def reference_direction(first: Tensor, second: Tensor, step: int, h: Hyperparameters) -> Tensor:
    return first / (1 - h.beta1**step) / ((second / (1 - h.beta2**step)).sqrt() + h.eps)


def new_moments(g: Value, state: Value, f: Value) -> Value:
    return f.beta1 * state[0] + f.gain1 * g, f.beta2 * state[1] + f.gain2 * g * g


def kernel_direction(first: Value, second: Value, f: Value) -> Value:
    return f.unbias1 * first / (f.unbias2 * sqrt(second) + f.eps)


def _adam_reference(rows: Rows, h: Hyperparameters) -> None:
    first, second = update_moments(rows, rows.g.square(), h)
    rows.descend(reference_direction(first, second, rows.step, h), h)


def _adam_kernel(w: Value, g: Value, state: Value, f: Value, whole: Value) -> Value:
    first, second = new_moments(g, state, f)
    return f.keep * w - f.lr * kernel_direction(first, second, f), first, second


def _amsgrad_reference(rows: Rows, h: Hyperparameters) -> None:
    first, second = update_moments(rows, rows.g.square(), h)
    largest = torch.maximum(rows.state[2], second, out=rows.state[2])
    rows.descend(reference_direction(first, largest, rows.step, h), h)


def _amsgrad_kernel(w: Value, g: Value, state: Value, f: Value, whole: Value) -> Value:
    first, second = new_moments(g, state, f)
    largest = maximum(state[2], second)
    return f.keep * w - f.lr * kernel_direction(first, largest, f), first, second, largest


def _partial_reference(rows: Rows, h: Hyperparameters) -> None:
    first, second = update_moments(rows, rows.gradient_mean_square(), h)
    rows.descend(reference_direction(first, second[:, None], rows.step, h), h)


def _partial_kernel(w: Value, g: Value, state: Value, f: Value, whole: Value) -> Value:
    first = f.beta1 * state[0] + f.gain1 * g
    second = f.beta2 * state[1] + f.gain2 * gradient_mean_square(whole)
    rate = f.lr * f.unbias1 / (f.unbias2 * sqrt(second) + f.eps)
    return f.keep * w - rate * first, first, second


MOMENTS = StateSlot("exp_avg"), StateSlot("exp_avg_sq")
ADAM = OptimizerKind("adam", MOMENTS, _adam_reference, _adam_kernel, corrects_bias=True)
AMSGRAD = OptimizerKind(
    "amsgrad",
    (*MOMENTS, StateSlot("max_exp_avg_sq")),
    _amsgrad_reference,
    _amsgrad_kernel,
    corrects_bias=True,
)
PARTIAL_ROWWISE_ADAM = OptimizerKind(
    "partial_rowwise_adam",
    (StateSlot("exp_avg"), StateSlot("exp_avg_sq", per_row=True)),
    _partial_reference,
    _partial_kernel,
    statistics=1,
    corrects_bias=True,
)

OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, **COMMON_OPTIONS}
_ADAM_OPTIONS = OPTIONS | {"amsgrad": False, "decoupled_weight_decay": False}
_ADAMW_OPTIONS = _ADAM_OPTIONS | {"weight_decay": 1e-2, "decoupled_weight_decay": True}
ADAM_SPEC = OptimizerSpec("Adam", _ADAM_OPTIONS, ADAM, variants={"amsgrad": AMSGRAD})
ADAMW_SPEC = OptimizerSpec("AdamW", _ADAMW_OPTIONS, ADAM, variants={"amsgrad": AMSGRAD})


class AdamLike(RowOptimizer):
    """A row optimizer that takes Adam's arguments."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "maximize": maximize})


class PartialRowWiseAdam(AdamLike):
    """AdamW with one second moment for each row, of mean(g²)."""

    spec = OptimizerSpec("PartialRowWiseAdam", OPTIONS, PARTIAL_ROWWISE_ADAM, decouples_decay=True)

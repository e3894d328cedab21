"""torch.optim.SGD, without and with momentum."""

from jagrec.kernels.optimizers.base import (
    COMMON_OPTIONS,
    Hyperparameters,
    OptimizerKind,
    OptimizerSpec,
    StateSlot,
)
from jagrec.kernels.optimizers.primitives import Value, where
from jagrec.kernels.optimizers.reference import Rows


def _sgd_reference(rows: Rows, h: Hyperparameters) -> None:
    rows.descend(rows.g, h)


def _sgd_kernel(w: Value, g: Value, state: Value, f: Value, whole: Value) -> Value:
    return (w - f.lr * g,)


def _momentum_reference(rows: Rows, h: Hyperparameters) -> None:
    velocity = rows.state[0].mul_(h.beta1)
    velocity.add_(rows.g, alpha=1 if rows.step == 1 else 1 - h.dampening)
    rows.descend(rows.g + h.beta1 * velocity if h.nesterov else velocity, h)


def _momentum_kernel(w: Value, g: Value, state: Value, f: Value, whole: Value) -> Value:
    velocity = f.beta1 * state[0] + f.gain1 * g
    return w - f.lr * where(f.nesterov != 0, g + f.beta1 * velocity, velocity), velocity


SGD = OptimizerKind("sgd", (), _sgd_reference, _sgd_kernel)
MOMENTUM = OptimizerKind(
    "momentum", (StateSlot("momentum_buffer"),), _momentum_reference, _momentum_kernel
)
_OPTIONS = {"lr": 1e-3, "momentum": 0, "dampening": 0, "nesterov": False, **COMMON_OPTIONS}
SGD_SPEC = OptimizerSpec("SGD", _OPTIONS, SGD, variants={"momentum": MOMENTUM})

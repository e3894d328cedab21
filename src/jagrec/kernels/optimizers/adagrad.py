"""torch.optim.Adagrad, and RowWiseAdagrad."""

from torch.optim.optimizer import ParamsT

from jagrec.kernels.optimizers.base import (
    COMMON_OPTIONS,
    Hyperparameters,
    OptimizerKind,
    OptimizerSpec,
    StateSlot,
)
from jagrec.kernels.optimizers.primitives import Value, gradient_mean_square, sqrt
from jagrec.kernels.optimizers.reference import RowOptimizer, Rows


def _adagrad_reference(rows: Rows, h: Hyperparameters) -> None:
    squares = rows.state[0].add_(rows.g.square())
    rows.descend(rows.g / (squares.sqrt() + h.eps), h)


def _adagrad_kernel(w: Value, g: Value, state: Value, f: Value, whole: Value) -> Value:
    squares = state[0] + g * g
    return w - f.lr * g / (sqrt(squares) + f.eps), squares


def _rowwise_reference(rows: Rows, h: Hyperparameters) -> None:
    squares = rows.state[0].add_(rows.gradient_mean_square())
    rows.descend(rows.g / (squares[:, None].sqrt() + h.eps), h)


def _rowwise_kernel(w: Value, g: Value, state: Value, f: Value, whole: Value) -> Value:
    squares = state[0] + gradient_mean_square(whole)
    return f.keep * w - f.lr / (sqrt(squares) + f.eps) * g, squares


ADAGRAD = OptimizerKind("adagrad", (StateSlot("sum"),), _adagrad_reference, _adagrad_kernel)
ROWWISE_ADAGRAD = OptimizerKind(
    "rowwise_adagrad",
    (StateSlot("sum", per_row=True),),
    _rowwise_reference,
    _rowwise_kernel,
    statistics=1,
)
_OPTIONS = {
    "lr": 1e-2,
    "lr_decay": 0,
    "initial_accumulator_value": 0,
    "eps": 1e-10,
    **COMMON_OPTIONS,
}
ADAGRAD_SPEC = OptimizerSpec("Adagrad", _OPTIONS, ADAGRAD)


class RowWiseAdagrad(RowOptimizer):
    """Adagrad with one sum for each row: s += mean(g²); w -= lr * g / (√s + eps).

    The arguments are those of torch.optim.Adagrad. Weight decay joins the gradient; with
    `decoupled_weight_decay` it scales w by 1 - lr * weight_decay instead.
    """

    spec = OptimizerSpec(
        "RowWiseAdagrad", _OPTIONS | {"decoupled_weight_decay": False}, ROWWISE_ADAGRAD
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

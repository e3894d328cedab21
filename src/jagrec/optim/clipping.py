"""Clip dense and sparse gradients together."""

import enum
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.kernels.interface import vector_dtype
from jagrec.optim.fused import defer, refuse_plain_in_backward, stores_of
from jagrec.optim.in_backward import optimizer_of
from jagrec.optim.keyed import Closure, CombinedOptimizer, KeyedOptimizer, run_closure
from jagrec.support import torch_compat
from jagrec.tables.sharded import Sharded
from jagrec.tables.store import fused_tables
from jagrec.tables.torchrec_scripts import is_torchrec_script


class GradientClipping(enum.Enum):
    """What GradientClippingOptimizer limits: the total norm, each value, or nothing."""

    NORM = "norm"
    VALUE = "value"
    NONE = "none"


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients of dense parameters and tables so that their one norm is <= max_norm.

    Returns the norm before clipping. Fused tables must have been given to defer_updates.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"clip_grad_norm_ takes the model, and got a {type(model).__name__}.")
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    refuse_plain_in_backward(named)
    for store in stores_of(named):
        if not store.deferred:
            raise ValueError(
                f"table '{store.configs[0].name}' is updated within backward(), before its "
                "gradient can be clipped. Call jagrec.defer_updates(model) before training."
            )
    return _clip_norm([p for _, p in named], _limit(max_norm), float(norm_type))


class GradientClippingOptimizer(CombinedOptimizer):
    """Clips the gradients of `optimizer`'s parameters before each step.

    Fused tables among them have their updates deferred from now on, so that they are clipped too.
    """

    def __init__(
        self,
        optimizer: KeyedOptimizer,
        clipping: GradientClipping = GradientClipping.NONE,
        max_gradient: float = 0.1,
        norm_type: float | str = 2.0,
    ) -> None:
        super().__init__([optimizer])
        self._clipping = GradientClipping(clipping)
        self._max_gradient = _limit(max_gradient)
        self._norm_type = float(norm_type)
        self.last_total_grad_norm: Tensor | None = None
        if self._clipping is not GradientClipping.NONE:
            defer(self.params.items())

    def step(self, closure: Closure = None) -> Any:
        loss = run_closure(closure)
        if self._clipping is GradientClipping.NORM:
            self.clip_grad_norm_()
        elif self._clipping is GradientClipping.VALUE:
            for gradient in _gradient_values(self.params.values()):
                gradient.clamp_(-self._max_gradient, self._max_gradient)
        super().step()
        return loss

    def compute_total_grad_norm(self) -> Tensor:
        return _total_norm(list(self.params.values()), self._norm_type)

    def clip_grad_norm_(self) -> Tensor:
        parameters = list(self.params.values())
        self.last_total_grad_norm = _clip_norm(parameters, self._max_gradient, self._norm_type)
        return self.last_total_grad_norm


@functools.cache
def watch_clipping() -> None:
    """Make torch.nn.utils refuse to clip parameters that backward() has already updated."""
    torch_compat.before_clipping(_refuse_updated)


def _refuse_updated(parameters: list[Tensor]) -> None:
    if torch.compiler.is_compiling() or is_torchrec_script():
        return
    passed_over = [p for p in parameters if p.grad is None and p.requires_grad]
    fused = fused_tables() if passed_over else {}
    for parameter in passed_over:
        store, table = fused.get(id(parameter), (None, 0))
        if store is not None and not store.deferred:
            name = f"table '{store.configs[table].name}'"
            remedy = "Call jagrec.defer_updates(model) before training"
        elif optimizer_of(parameter) is not None:
            name = f"a parameter of shape {list(parameter.shape)}"
            remedy = "Give it an ordinary optimizer"
        else:
            continue
        raise ValueError(
            f"{name} is updated within backward(), before its gradient can be clipped. {remedy}, "
            "or clip only the parameters that in_backward_optimizer_filter() gives."
        )


def _limit(value: float) -> float:
    if not value >= 0:
        raise ValueError(f"gradients cannot be clipped to {value}. Use a number from 0 up.")
    return float(value)


def _gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return dense views of the gradients, with one entry for each element."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        if gradient is not None and gradient.numel():
            values.append(gradient.detach())
    return values


def _total_norm(parameters: list[Tensor], norm_type: float) -> Tensor:
    """Return the norm over all ranks, in which copies count once. Sharded, it is collective."""
    cut = [parameter for parameter in parameters if isinstance(parameter, Sharded)]
    gradients = _gradient_values(p for p in parameters if not isinstance(p, Sharded))
    if cut:
        if not norm_type > 0:
            raise ValueError(f"a norm over ranks needs a norm_type above 0, and got {norm_type}.")
        mine = float(torch.nn.utils.get_total_norm(_gradient_values(cut), norm_type))
        norms = cut[0].ranks.all_gather_floats("clipping", [mine]).ravel()
        gradients.append(torch.tensor(norms, dtype=vector_dtype(cut[0]), device=cut[0].device))
    return torch.nn.utils.get_total_norm(gradients, norm_type)


def _clip_norm(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    norm = _total_norm(parameters, norm_type)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in _gradient_values(parameters):
        gradient.mul_(factor.to(gradient.device))
    return norm

"""The two autograd nodes of a look-up, for one rank or many. Neither runs a collective."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jagrec.support import torch_compat

with torch.inference_mode(False):
    # The weights are no inputs of the graph, which would cost time for each table. This stands in.
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
    _NOTHING = torch.empty(0, device="cpu")

Receiver = Callable[[Sequence[Tensor | None]], None]


def track_tables(outputs: list[Tensor], frozen: list[Tensor], receive: Receiver) -> list[Tensor]:
    """Return `outputs` with a node that gives `receive` their gradients, or None for unused ones.

    Those of them that are in `frozen` need no gradient.
    """
    # Only if a pass has a leaf on the GPU does its end, and so the update, get the caller's stream.
    anchor = _ANCHOR if outputs[0].is_cpu else outputs[0].new_empty(0).requires_grad_()
    return list(_TableGradient.apply(anchor, outputs, frozen, receive))


def track_weights(output: Tensor, weights: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `output` with a node that gives the per-id `weights` compute(its gradient)."""
    return _WeightGradient.apply(output, weights, compute)


class _TableGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: Tensor, outputs: list[Tensor], frozen: list[Tensor], receive: Receiver
    ) -> tuple[Tensor, ...]:
        _save(ctx, receive)
        ctx.set_materialize_grads(False)
        if frozen:
            ctx.mark_non_differentiable(*frozen)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        _restore(ctx)(gradients)
        return None, None, None, None


class _WeightGradient(torch.autograd.Function):
    """A node of its own, so that asking for this gradient alone does not train the tables."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, _: Tensor, compute: Callable[..., Tensor]) -> Tensor:
        _save(ctx, compute)
        ctx.mark_dirty(output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, _restore(ctx)(gradient), None


def _save(ctx: Any, function: Callable[..., Any]) -> None:
    """Keep `function`, and the route that it holds, only as long as saved tensors are kept."""
    ctx.function = function
    ctx.save_for_backward(_NOTHING)


def _restore(ctx: Any) -> Callable[..., Any]:
    _ = ctx.saved_tensors  # Raises PyTorch's own error on a second backward pass.
    function = ctx.function
    if not torch_compat.backward_keeps_graph():
        del ctx.function
    return function

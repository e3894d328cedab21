"""The nodes that join a sharded look-up to autograd. Neither runs a collective."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from jagrec.engine.layouts import dense_gradients, place
from jagrec.engine.runs import starts_of
from jagrec.engine.sharded.backward import Filed
from jagrec.engine.sharded.dispatch import Dispatch
from jagrec.kernels.interface import BAGS, STRIDE
from jagrec.support import torch_compat

if TYPE_CHECKING:
    from jagrec.engine.sharded.engine import ShardedEngine


class Trained(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        engine: "ShardedEngine",
        call: int,
        dispatch: Dispatch,
        frozen: frozenset[int],
        outputs: Sequence[Tensor],
    ) -> Any:
        ctx.engine, ctx.call, ctx.frozen = engine, call, frozen
        _hold(ctx, dispatch)
        ctx.set_materialize_grads(False)
        if engine._is_sequence:
            pairs = zip(outputs, engine._wiring.feature_table.tolist(), strict=True)
            ctx.mark_non_differentiable(*(output for output, table in pairs if table in frozen))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        engine, dispatch = ctx.engine, _held(ctx)
        route, tables = dispatch.route, engine._wiring.feature_table.tolist()
        found = [g.detach() for g in gradients if g is not None]
        if not found:
            return (None,) * 6
        frozen = engine.store.bind().frozen
        has = [g is not None for g in gradients] if engine._is_sequence else [True] * len(tables)
        # A table that was frozen during the forward call gets no gradient from it, as in PyTorch.
        used = [f for f, t in enumerate(tables) if has[f] and t not in ctx.frozen]
        is_whole = len(used) == len(tables) or (all(has) and ctx.frozen <= frozen)
        if engine._is_sequence:
            lookups = route.lookups.numpy()
            starts = starts_of(lookups[:, BAGS] * lookups[:, STRIDE] * np.array(has))
            layout = place(route, None, starts, lookups[:, STRIDE])
            gradient = torch.cat([g.to_dense().reshape(-1) for g in found])
        else:
            layout, gradient = dense_gradients(route, found[0])
        filed = Filed(ctx.call, dispatch, layout, gradient, None if is_whole else used)
        engine._backward.file(engine, filed)
        return (None,) * 6


class WeightGradient(torch.autograd.Function):
    """The rows came to this rank, so it needs no exchange."""

    @staticmethod
    def forward(
        ctx: Any,
        vectors: Tensor,
        _: Tensor,
        engine: "ShardedEngine",
        dispatch: Dispatch,
        rows: Tensor,
    ) -> Tensor:
        ctx.engine, ctx.dispatch = engine, dispatch
        ctx.save_for_backward(rows)
        ctx.mark_dirty(vectors)
        return vectors

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        shards, (rows,) = ctx.engine.store.bind().shards.backend, ctx.saved_tensors
        layout, flat = dense_gradients(ctx.dispatch.route, gradient)
        return gradient, ctx.dispatch.weight_gradients(shards, rows, layout, flat), None, None, None


def _hold(ctx: Any, dispatch: Dispatch) -> None:
    """Keep the dispatch as long as saved tensors are kept, and not as long as the loss is."""
    ctx.dispatch = dispatch
    ctx.save_for_backward(torch.empty(0, device="cpu"))


def _held(ctx: Any) -> Dispatch:
    _ = ctx.saved_tensors  # Raises PyTorch's own error on a second backward pass.
    dispatch = ctx.dispatch
    if not torch_compat.backward_keeps_graph():
        del ctx.dispatch
    return dispatch

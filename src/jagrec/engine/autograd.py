"""Join lookups to autograd, and update the tables once, when a backward pass has succeeded."""

import weakref
from typing import Any

import torch
from torch import Tensor

from jagrec.engine.deferred import keep_gradients
from jagrec.engine.layouts import dense_gradients, merge
from jagrec.kernels.interface import Route
from jagrec.tables.store import Binding, TableStore

# The weights are no inputs of the graph, which would cost time for each table. This stands in.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def look_up(store: TableStore, binding: Binding, route: Route) -> Tensor:
    """The route's vectors. Their gradient updates the tables, and reaches per-id weights."""
    if not torch.is_grad_enabled():
        return binding.backend.look_up(route)
    weights = route.weights
    if weights is not None:
        route = route._replace(weights=weights.detach())
    if binding.trains:
        vectors = _TrainedLookup.apply(_ANCHOR, store, binding, route)
    else:
        vectors = binding.backend.look_up(route)
    if weights is not None and weights.requires_grad:
        vectors = _WeightGradient.apply(vectors, weights, store, route)
    return vectors


class _PendingUpdate:
    """The gradients that one backward pass has found for one store.

    Only that pass holds it, so if the pass fails it is dropped, and no weight changes.
    """

    def __init__(self, store: TableStore) -> None:
        self.store = store
        self.parts: list[tuple[Route, Tensor]] = []

    def __call__(self) -> None:
        route, gradients = merge(self.parts)
        if self.store.deferred:
            keep_gradients(self.store, route, gradients)
        else:
            self.store.update(route, gradients)


_pending: weakref.WeakValueDictionary[tuple[int, int], _PendingUpdate] = (
    weakref.WeakValueDictionary()
)


def _save(ctx: Any, store: TableStore, route: Route) -> None:
    ctx.store, ctx.lookups, ctx.shape = store, route.lookups, route.shape
    ctx.save_for_backward(route.rows, route.offsets, route.weights)


def _restore(ctx: Any, gradient: Tensor) -> tuple[Route, Tensor]:
    rows, offsets, weights = ctx.saved_tensors
    if gradient.requires_grad:  # Under create_graph=True.
        gradient = gradient.detach()
    return dense_gradients(Route(ctx.lookups, rows, offsets, weights, ctx.shape), gradient)


class _TrainedLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, store: TableStore, binding: Binding, route: Route) -> Tensor:
        _save(ctx, store, route)
        return binding.backend.look_up(route)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        key = (torch._C._current_graph_task_id(), id(ctx.store))
        update = _pending.get(key)
        if update is None:
            update = _pending[key] = _PendingUpdate(ctx.store)
            torch.autograd.Variable._execution_engine.queue_callback(update)
        update.parts.append(_restore(ctx, gradient))
        return None, None, None, None


class _WeightGradient(torch.autograd.Function):
    """A node of its own, so that asking for this gradient alone does not train the tables."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, _: Tensor, store: TableStore, route: Route) -> Tensor:
        _save(ctx, store, route)
        ctx.updates = store.updates
        ctx.mark_dirty(vectors)
        return vectors

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.store.updates != ctx.updates:
            raise ValueError(
                "the tables were updated after this forward call, so the gradient of its per-id "
                "weights is lost. Add the losses up for one backward pass, or use defer_updates()."
            )
        per_id = ctx.store.bind().backend.weight_gradients(*_restore(ctx, gradient))
        return gradient, per_id, None, None

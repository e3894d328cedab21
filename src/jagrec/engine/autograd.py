"""Join lookups to autograd, and update the tables once, when a backward pass has succeeded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.engine.deferred import keep_gradients
from jagrec.engine.layouts import dense_gradients, merge, row_by_row, select, split_sequences
from jagrec.engine.passes import current_pass, pass_is_scaled
from jagrec.kernels.interface import BAGS, STRIDE, TABLE, Route
from jagrec.tables.store import Binding, TableStore

# The weights are no inputs of the graph, which would cost time for each table. This stands in.
with torch.inference_mode(False):
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def look_up(store: TableStore, binding: Binding, route: Route) -> Tensor:
    """The route's vectors. Their gradient updates the tables, and reaches per-id weights."""
    if not torch.is_grad_enabled():
        return binding.shards.backend.look_up(route)
    weights = route.weights
    if weights is not None:
        route = route._replace(weights=weights.detach())
    if binding.trains:
        vectors = _TrainedLookup.apply(ANCHOR, store, binding, route)
    else:
        vectors = binding.shards.backend.look_up(route)
    if weights is not None and weights.requires_grad:
        vectors = _WeightGradient.apply(vectors, weights, store, route)
    return vectors


def look_up_sequences(store: TableStore, binding: Binding, route: Route) -> list[Tensor]:
    """The vectors of each lookup of a row-by-row route. Those that a loss uses get updated."""
    if torch.is_grad_enabled() and binding.trains:
        return list(_TrainedSequences.apply(ANCHOR, store, binding, route))
    return _sequences(binding, route)


def _sequences(binding: Binding, route: Route) -> list[Tensor]:
    return split_sequences(route, binding.shards.backend.look_up(route))


def apply_gradients(
    store: TableStore, parts: list[tuple[Route, Tensor]], tables: list[int] | None
) -> None:
    """Update `tables`, by default all, by the sum of these gradients; or keep that for step()."""
    route, gradients = merge(parts)
    if store.deferred:
        keep_gradients(store, route, gradients, tables)
    elif pass_is_scaled():
        raise ValueError(
            f"table '{store.configs[0].name}' is updated within backward(), where its gradient "
            "cannot be unscaled, and a GradScaler or float16 autocast is in use. Call "
            "jagrec.defer_updates(model) before training, and let the scaler step its "
            "fused_optimizer() too. Or use bfloat16, with no scaler."
        )
    else:
        store.update(route, gradients, tables)


def file_gradient(
    store: TableStore, route: Route, gradient: Tensor, frozen: frozenset[int]
) -> None:
    """For the end of this backward pass. Tables `frozen` in the forward call get none of it."""
    thawed = frozen and frozen - store.bind().frozen
    if thawed:
        tables = route.lookups[:, TABLE].tolist()
        route = select(route, np.flatnonzero([table not in thawed for table in tables]))
    _file(store, route, gradient, reaches_all_tables=not thawed)


def per_id_gradients(store: TableStore, route: Route, gradient: Tensor, updates: int) -> Tensor:
    """That of each id's weight. `updates` is the store's count at the forward call."""
    if store.updates != updates:
        raise ValueError(
            "the tables were updated after this forward call, so the gradient of its per-id "
            "weights is lost. Add the losses up for one backward pass, or use defer_updates()."
        )
    return store.bind().shards.backend.weight_gradients(*dense_gradients(route, gradient))


def _update(store: TableStore, filed: list[tuple[tuple[Route, Tensor], bool]]) -> None:
    """The end of a pass. Each part says whether it counts as reaching all tables."""
    parts, reaches_all_tables = zip(*filed, strict=True)
    tables = None
    if not any(reaches_all_tables):
        tables = sorted({t for route, _ in parts for t in route.lookups[:, TABLE].tolist()})
    apply_gradients(store, list(parts), tables)


def _save(ctx: Any, store: TableStore, route: Route) -> None:
    ctx.store, ctx.lookups, ctx.shape = store, route.lookups, route.shape
    ctx.save_for_backward(route.rows, route.offsets, route.weights)


def _restore(ctx: Any) -> Route:
    rows, offsets, weights = ctx.saved_tensors
    return Route(ctx.lookups, rows, offsets, weights, ctx.shape)


def _file(store: TableStore, route: Route, gradient: Tensor, reaches_all_tables: bool) -> None:
    if gradient.requires_grad:  # Under create_graph=True.
        gradient = gradient.detach()
    current_pass().file(_update, store, (dense_gradients(route, gradient), reaches_all_tables))


class _TrainedLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, store: TableStore, binding: Binding, route: Route) -> Tensor:
        _save(ctx, store, route)
        ctx.frozen = binding.frozen
        return binding.shards.backend.look_up(route)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        file_gradient(ctx.store, _restore(ctx), gradient, ctx.frozen)
        return None, None, None, None


class _TrainedSequences(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, store: TableStore, binding: Binding, route: Route) -> Any:
        _save(ctx, store, route)
        ctx.set_materialize_grads(False)
        blocks = _sequences(binding, route)
        pairs = zip(blocks, route.lookups[:, TABLE].tolist(), strict=True)
        ctx.mark_non_differentiable(*(block for block, table in pairs if table in binding.frozen))
        return tuple(blocks)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        route = _restore(ctx)
        used = {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}
        if used:
            runs = route.rows.split(route.lookups[:, BAGS].tolist())
            tables, counts, dims = route.lookups[list(used)][:, [TABLE, BAGS, STRIDE]].T.tolist()
            route = row_by_row(tables, counts, dims, torch.cat([runs[i] for i in used]))
            joined = torch.cat([gradient.to_dense().reshape(-1) for gradient in used.values()])
            _file(ctx.store, route, joined, reaches_all_tables=False)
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
        per_id = per_id_gradients(ctx.store, _restore(ctx), gradient, ctx.updates)
        return gradient, per_id, None, None

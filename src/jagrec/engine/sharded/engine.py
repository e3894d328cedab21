"""The engine, where the cells of a collection are on several ranks."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.engine.autograd import ANCHOR, apply_gradients
from jagrec.engine.engine import Engine, Routed
from jagrec.engine.layouts import (
    dense_gradients,
    id_counts,
    make_route,
    place,
    split_sequences,
)
from jagrec.engine.ranks import Ranks
from jagrec.engine.runs import repeat, starts_of
from jagrec.engine.sharded.backward import Backward, Filed
from jagrec.engine.sharded.dispatch import Codecs, Dispatch
from jagrec.engine.sharded.requests import Requests
from jagrec.engine.sharded.store import ShardedStore
from jagrec.engine.sharded.tickets import tickets_of
from jagrec.engine.sharded.wiring import Wiring
from jagrec.errors import RankError
from jagrec.jagged import KeyedJaggedTensor
from jagrec.kernels.interface import BAGS, STRIDE, Route
from jagrec.planning.grids import Hosts
from jagrec.tables.configs import pools_by_mean

Ahead = Future[tuple[Routed, Dispatch]]


class ShardedEngine(Engine):
    """Every call is collective. A bad batch on one rank raises on all, before any is looked up."""

    store: ShardedStore

    def __init__(
        self,
        store: ShardedStore,
        weighted: bool,
        skip: bool,
        name: str,
        hosts: Hosts,
        codecs: Codecs,
        backward: Backward,
    ) -> None:
        super().__init__(store, weighted, skip)
        self.name, self._codecs, self._backward = name, codecs, backward
        self._wiring = Wiring(store.configs, store.grids, store.ranks.rank, hosts)
        self._means = np.array([pools_by_mean(c) for c in store.configs])[self._wiring.feed_table]
        self._calls = 0
        backward.engines.append(self)

    def route(self, features: KeyedJaggedTensor, ranks: Ranks) -> tuple[Routed, Dispatch]:
        """Check the batch, and send its ids to their cells."""
        try:
            routed = self._check(features)
        except Exception as error:
            ranks.meet(self._activity(), self._empty_header(), error)
            raise
        return routed, self._dispatch(routed.route, ranks)

    def route_ahead(self, features: KeyedJaggedTensor, ranks: Ranks) -> None:
        """Leave the route with features that have tickets, for the forward call to find."""
        tickets, route = tickets_of(features), Ahead()
        assert tickets is not None
        try:
            route.set_result(self.route(features, ranks))
        except RankError:
            raise
        except Exception as error:  # It counts only if the model makes that call.
            route.set_exception(error)
        tickets.routes[self] = route

    def route_again(self, filed: list[Filed]) -> list[Filed]:
        """Where ranks' losses used different outputs: route just the ids that have a gradient."""
        feeds, ranks = len(self._means), self.store.ranks
        used = np.zeros(feeds, bool)
        for one in filed:
            used[slice(None) if one.feeds is None else one.feeds] = True
        everyone = ranks.meet("a backward pass", [len(filed), *used])
        again, reached = [], np.flatnonzero(everyone[:, 1:].any(0)).tolist()
        for turn in range(everyone[:, 0].max()):
            route, gradient = self._nothing() if turn >= len(filed) else _used_part(filed[turn])
            again.append(Filed(turn, self._dispatch(route, ranks), route, gradient, reached))
        return again

    def train_on(self, filed: list[Filed]) -> None:
        if not filed:
            return
        ranks, cells = self.store.ranks, self.store.bind().cells.backend
        parts = [f.dispatch.return_gradients(ranks, cells, f.layout, f.gradient) for f in filed]
        feeds = filed[0].feeds
        tables = None if feeds is None else np.unique(self._wiring.feed_table[feeds]).tolist()
        apply_gradients(self.store, parts, tables)

    def _vectors(self, features: KeyedJaggedTensor) -> tuple[Routed, Any]:
        tickets = tickets_of(features)
        ahead: Ahead | None = tickets.redeem(self, features) if tickets else None
        routed, dispatch = ahead.result() if ahead else self.route(features, self.store.ranks)
        binding, weights = self.store.bind(), routed.route.weights
        dtype = self._dtype()
        with torch.no_grad():
            vectors, buffer = dispatch.look_up(self.store.ranks, binding.cells.backend, dtype)
        outputs = split_sequences(routed.route, vectors) if self._is_sequence else [vectors]
        self._calls += 1
        if torch.is_grad_enabled():
            has_bags = len(routed.bags.offsets) > 1
            self._backward.had_samples = has_bags or bool(self._backward.had_samples)
        if torch.is_grad_enabled() and binding.trains:
            outputs = _Trained.apply(ANCHOR, self, self._calls, dispatch, binding.frozen, outputs)
        if torch.is_grad_enabled() and weights is not None and weights.requires_grad:
            outputs = [_WeightGradient.apply(outputs[0], weights, self, dispatch, buffer)]
        return routed, list(outputs) if self._is_sequence else outputs[0]

    def _dispatch(self, route: Route, ranks: Ranks) -> Dispatch:
        wiring, weights = self._wiring, route.weights
        rows_only = self._is_sequence or (weights is not None and weights.requires_grad)
        if weights is not None:
            route = route._replace(weights=weights.detach())
        requests = Requests(wiring, self.store.bind().cells.checker, route, rows_only)
        header = ranks.meet(self._activity(), requests.header())
        return Dispatch(wiring, ranks, self._codecs, self._means, route, requests, header)

    def _activity(self) -> str:
        return f"a forward call of {self.name} in {self._backward.name}"

    def _empty_header(self) -> np.ndarray:
        return np.zeros(len(self._means) + self._wiring.most_channels, np.int64)

    def _dtype(self) -> torch.dtype:
        return self.store.bind().cells.backend.dtype

    def _nothing(self) -> tuple[Route, Tensor]:
        weight = self.store.weights()[0]
        gradient = torch.zeros(0, dtype=self._dtype(), device=weight.device)
        bags = np.zeros(len(self._means), np.int64)
        route = make_route(bags, gradient.long(), None, gradient if self._weighted else None)
        return place(route, self._wiring.feed_table, 0, 0), gradient


def _used_part(filed: Filed) -> tuple[Route, Tensor]:
    """The feeds that have no gradient lose their ids, and keep their bags."""
    route = filed.layout
    if filed.feeds is None:
        return route, filed.gradient
    lookups, device = route.lookups.numpy(), route.rows.device
    used = np.isin(np.arange(len(lookups)), filed.feeds)
    kept = repeat(used, id_counts(route), device)
    lengths = route.offsets.diff() * repeat(used, lookups[:, BAGS], device)
    weights = None if route.weights is None else route.weights[kept]
    emptied = make_route(lookups[:, BAGS], route.rows[kept], lengths, weights)
    return emptied._replace(lookups=route.lookups, shape=route.shape), filed.gradient


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        engine: ShardedEngine,
        call: int,
        dispatch: Dispatch,
        frozen: frozenset[int],
        outputs: Sequence[Tensor],
    ) -> Any:
        ctx.engine, ctx.call, ctx.frozen = engine, call, frozen
        _hold(ctx, dispatch)
        ctx.set_materialize_grads(False)
        if engine._is_sequence:
            pairs = zip(outputs, engine._wiring.feed_table.tolist(), strict=True)
            ctx.mark_non_differentiable(*(output for output, table in pairs if table in frozen))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        engine, dispatch = ctx.engine, _held(ctx)
        route, tables = dispatch.route, engine._wiring.feed_table.tolist()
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


class _WeightGradient(torch.autograd.Function):
    """The rows came to this rank, so it needs no exchange."""

    @staticmethod
    def forward(
        ctx: Any,
        vectors: Tensor,
        _: Tensor,
        engine: ShardedEngine,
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
        cells, (rows,) = ctx.engine.store.bind().cells.backend, ctx.saved_tensors
        layout, flat = dense_gradients(ctx.dispatch.route, gradient)
        return gradient, ctx.dispatch.weight_gradients(cells, rows, layout, flat), None, None, None


def _hold(ctx: Any, dispatch: Dispatch) -> None:
    """Keep the dispatch as long as saved tensors are kept, and not as long as the loss is."""
    ctx.dispatch = dispatch
    ctx.save_for_backward(torch.empty(0, device="cpu"))


def _held(ctx: Any) -> Dispatch:
    _ = ctx.saved_tensors  # Raises PyTorch's own error on a second backward pass.
    dispatch = ctx.dispatch
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        del ctx.dispatch
    return dispatch

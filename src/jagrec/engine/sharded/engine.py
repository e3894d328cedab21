"""The engine of a collection whose shards are on several ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.codecs import QCommsConfig
from jagrec.comm.communicator import Communicator
from jagrec.comm.subgroups import among
from jagrec.engine.engine import Engine, ForwardCall, PendingGradient, RoutedBatch
from jagrec.engine.layouts import dense_gradients, detached, id_counts, make_route, place
from jagrec.engine.runs import repeat, take_runs
from jagrec.engine.sharded.batch_exchange import BatchExchange
from jagrec.engine.sharded.input_dist import InputDist, empty_header
from jagrec.engine.sharded.shard_layout import ShardLayout
from jagrec.engine.sharded.store import ShardedStore
from jagrec.jagged import KeyedJaggedTensor
from jagrec.kernels.interface import BAGS, Route
from jagrec.planning.grids import Grid, Groups, Hosts
from jagrec.tables.store import Binding


class ModelSync(Protocol):
    """What the engines of one sharded model need of its GradientSync."""

    name: str
    comm: Communicator
    engines: list["ShardedEngine"]

    def note_call(self, outputs: Sequence[Tensor], has_samples: bool) -> None:
        """Record a forward call that a backward pass may reach."""

    def join_pass(self) -> object:
        """Have the ranks exchange the model's gradients when the running backward pass ends."""


@dataclass(frozen=True)
class Sharding:
    """How a collection is spread over the ranks."""

    name: str  # Of the collection, for messages.
    grids: Sequence[Grid]  # Of each table, within a sharding group.
    hosts: Hosts  # Of one group.
    qcomms: QCommsConfig
    sync: ModelSync
    groups: Groups
    average_every: int | None  # The steps for which each group trains by itself, if it does.

    def group(self, comm: Communicator | None = None) -> Communicator:
        """Return this rank's sharding group, which is the whole job unless there are several."""
        comm = comm or self.sync.comm
        return among(comm, self.groups.members(comm.rank))


class ShardedEngine(Engine):
    """Every call is collective. A bad batch on one rank raises on all, before any is looked up."""

    store: ShardedStore

    def __init__(
        self, store: ShardedStore, weighted: bool, skipped: list[int] | None, sharding: Sharding
    ) -> None:
        super().__init__(store, weighted, skipped)
        self.sharding, self.comm, self._group = sharding, store.comm, store.group
        self.follow_resizing()

    def follow_resizing(self) -> None:
        super().follow_resizing()
        self.sharding = sharding = replace(self.sharding, grids=self.store.grids)
        configs = self.store.configs
        self._shards = ShardLayout(configs, sharding.grids, self._group.rank, sharding.hosts)
        self._shards.always_relays = sharding.groups.copies > 1

    def gains_from_prefetching(self) -> bool:
        return True

    def queue_gradients(self, call: ForwardCall, gradients: Sequence[Tensor | None]) -> None:
        super().queue_gradients(call, gradients)
        self.sharding.sync.join_pass()

    def route_again(self, pending: list[PendingGradient]) -> list[PendingGradient]:
        """Route just the ids that have a gradient, since the ranks' losses used different ones."""
        used = np.zeros(len(self._shards.feature_table), bool)
        for one in pending:
            used[slice(None) if one.features is None else one.features] = True
        everyone = self.comm.sync("a backward pass", [len(pending), *used])
        again, features = [], np.flatnonzero(everyone[:, 1:].any(0)).tolist()
        for i in range(everyone[:, 0].max()):
            route, gradient = _used_part(pending[i]) if i < len(pending) else self._no_gradient()
            call = ForwardCall(route, exchange=self._send_ids(route, self.comm))
            again.append(PendingGradient(call, route, gradient, features))
        return again

    def _forward(self, features: KeyedJaggedTensor) -> tuple[RoutedBatch, list[Tensor]]:
        with self.comm.exclusive():
            routed, outputs = super()._forward(features)
        if torch.is_grad_enabled():
            self.sharding.sync.note_call(outputs, has_samples=len(routed.bags.offsets) > 1)
        return routed, outputs

    def _route(
        self, features: KeyedJaggedTensor, comm: Communicator, may_defer: bool = False
    ) -> RoutedBatch:
        try:
            routed = self.check(features)
        except Exception as error:
            self.sharding.group(comm).sync(self._activity(), empty_header(self._shards), error)
            raise
        return routed._replace(exchange=self._send_ids(routed.route, comm))

    def _route_at_shards(self, routed: RoutedBatch) -> Route:
        return routed.exchange.at_shards

    def _look_up(self, call: ForwardCall, binding: Binding) -> tuple[Tensor, Callable[..., Tensor]]:
        vectors, buffer = call.exchange.look_up(self._group, binding.shards.backend)

        def weight_gradients(gradient: Tensor) -> Tensor:
            """The rows came to this rank's buffer, so this needs no exchange."""
            route, gradient = dense_gradients(call.route, gradient)
            return call.exchange.weight_gradients(self.backend(), buffer, route, gradient)

        return vectors, weight_gradients

    def _whole_gradient(self, pending: list[PendingGradient]) -> tuple[Route, Tensor]:
        return self.store.over_all_groups(*super()._whole_gradient(pending))

    def _gradient_at_shards(self, pending: PendingGradient) -> tuple[Route, Tensor]:
        call, route, gradient, _ = pending
        return call.exchange.return_gradients(self._group, self.backend(), route, gradient)

    def _send_ids(self, route: Route, comm: Communicator) -> BatchExchange:
        rows_only = self._is_sequence or (route.weights is not None and route.weights.requires_grad)
        route, comm = detached(route), self.sharding.group(comm)
        checker = self.store.bind().shards.checker
        requests = InputDist(self._shards, checker, route, rows_only, comm.sends_from_host())
        header = comm.sync(self._activity(), requests.header())
        codecs = self.sharding.qcomms.codecs(self._is_sequence)
        return BatchExchange(self._shards, comm, codecs, route, requests, header)

    def _activity(self) -> str:
        return f"a forward call of {self.sharding.name} in {self.sharding.sync.name}"

    def _no_gradient(self) -> tuple[Route, Tensor]:
        gradient, tables = self.backend().empty((0,)), self._shards.feature_table
        weights = gradient if self._weighted else None
        route = make_route(np.zeros_like(tables), gradient.long(), None, weights)
        return place(route, tables, 0, 0), gradient


def _used_part(pending: PendingGradient) -> tuple[Route, Tensor]:
    """Drop the ids of the features that have no gradient, and keep their bags."""
    route = pending.route
    if pending.features is None:
        return route, pending.gradient
    lookups, device = route.lookups.numpy(), route.rows.device
    used = np.isin(np.arange(len(lookups)), pending.features)
    starts, ids = route.id_bounds()[0], id_counts(route) * used
    lengths = route.offsets.diff() * repeat(used, lookups[:, BAGS], device)
    weights = None if route.weights is None else take_runs(route.weights, starts, ids)
    rows = take_runs(route.rows, starts, ids)
    emptied = make_route(lookups[:, BAGS], rows, lengths, weights, ids)
    return emptied._replace(lookups=route.lookups, shape=route.shape), pending.gradient

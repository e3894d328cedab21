"""The engine, where the shards of a collection are on several ranks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.engine.autograd import ANCHOR, apply_gradients
from jagrec.engine.engine import Engine, Routed
from jagrec.engine.layouts import (
    id_counts,
    make_route,
    place,
    split_sequences,
)
from jagrec.engine.runs import repeat
from jagrec.engine.sharded.autograd import Trained, WeightGradient
from jagrec.engine.sharded.backward import Backward, Filed
from jagrec.engine.sharded.dispatch import Codecs, Dispatch
from jagrec.engine.sharded.requests import Requests
from jagrec.engine.sharded.store import ShardedStore
from jagrec.engine.sharded.wiring import Wiring
from jagrec.jagged import KeyedJaggedTensor
from jagrec.kernels.interface import BAGS, Route
from jagrec.planning.grids import Hosts
from jagrec.tables.configs import pools_by_mean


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
        self.name, self.hosts, self._codecs, self._backward = name, hosts, codecs, backward
        self._wiring = Wiring(store.configs, store.grids, store.ranks.rank, hosts)
        self._means = np.array([pools_by_mean(c) for c in store.configs])[
            self._wiring.feature_table
        ]
        self._calls = 0
        backward.engines.append(self)

    def gains_from_routing_ahead(self) -> bool:
        return True

    def route_again(self, filed: list[Filed]) -> list[Filed]:
        """Where ranks' losses used different outputs: route just the ids that have a gradient."""
        table_features, ranks = len(self._means), self.store.ranks
        used = np.zeros(table_features, bool)
        for one in filed:
            used[slice(None) if one.table_features is None else one.table_features] = True
        everyone = ranks.meet("a backward pass", [len(filed), *used])
        again, reached = [], np.flatnonzero(everyone[:, 1:].any(0)).tolist()
        for turn in range(everyone[:, 0].max()):
            route, gradient = self._nothing() if turn >= len(filed) else _used_part(filed[turn])
            again.append(Filed(turn, self._dispatch(route, ranks), route, gradient, reached))
        return again

    def train_on(self, filed: list[Filed]) -> None:
        if not filed:
            return
        ranks, shards = self.store.ranks, self.store.bind().shards.backend
        parts = [f.dispatch.return_gradients(ranks, shards, f.layout, f.gradient) for f in filed]
        table_features = filed[0].table_features
        tables = (
            None
            if table_features is None
            else np.unique(self._wiring.feature_table[table_features]).tolist()
        )
        apply_gradients(self.store, parts, tables)

    def _route(self, features: KeyedJaggedTensor, ranks: Communicator) -> tuple[Routed, Dispatch]:
        """Check the batch, and send its ids to their shards."""
        try:
            routed = self._check(features)
        except Exception as error:
            ranks.meet(self._activity(), self._empty_header(), error)
            raise
        return routed, self._dispatch(routed.route, ranks)

    def _at_shards(self, routed: tuple[Routed, Dispatch]) -> Route:
        return routed[1].at_shards

    def _vectors(self, features: KeyedJaggedTensor) -> tuple[Routed, Any]:
        with self.store.ranks.taking_turns():
            routed, dispatch = self._routed(features, self.store.ranks)
            binding, weights = self.store.bind(), routed.route.weights
            with torch.no_grad():
                vectors, buffer = dispatch.look_up(self.store.ranks, binding.shards.backend)
        outputs = split_sequences(routed.route, vectors) if self._is_sequence else [vectors]
        self._calls += 1
        if torch.is_grad_enabled() and binding.trains:
            outputs = Trained.apply(ANCHOR, self, self._calls, dispatch, binding.frozen, outputs)
        if torch.is_grad_enabled() and weights is not None and weights.requires_grad:
            outputs = [WeightGradient.apply(outputs[0], weights, self, dispatch, buffer)]
        if torch.is_grad_enabled():
            self._backward.idleness.note_call(outputs, len(routed.bags.offsets) > 1)
        return routed, list(outputs) if self._is_sequence else outputs[0]

    def _dispatch(self, route: Route, ranks: Communicator) -> Dispatch:
        wiring, weights = self._wiring, route.weights
        rows_only = self._is_sequence or (weights is not None and weights.requires_grad)
        if weights is not None:
            route = route._replace(weights=weights.detach())
        requests = Requests(wiring, self.store.bind().shards.checker, route, rows_only)
        header = ranks.meet(self._activity(), requests.header())
        return Dispatch(wiring, ranks, self._codecs, self._means, route, requests, header)

    def _activity(self) -> str:
        return f"a forward call of {self.name} in {self._backward.name}"

    def _empty_header(self) -> np.ndarray:
        return np.zeros(len(self._means) + self._wiring.most_channels, np.int64)

    def _nothing(self) -> tuple[Route, Tensor]:
        gradient = self.store.bind().shards.backend.empty((0,))
        bags = np.zeros(len(self._means), np.int64)
        route = make_route(bags, gradient.long(), None, gradient if self._weighted else None)
        return place(route, self._wiring.feature_table, 0, 0), gradient


def _used_part(filed: Filed) -> tuple[Route, Tensor]:
    """The feeds that have no gradient lose their ids, and keep their bags."""
    route = filed.layout
    if filed.table_features is None:
        return route, filed.gradient
    lookups, device = route.lookups.numpy(), route.rows.device
    used = np.isin(np.arange(len(lookups)), filed.table_features)
    kept = repeat(used, id_counts(route), device)
    lengths = route.offsets.diff() * repeat(used, lookups[:, BAGS], device)
    weights = None if route.weights is None else route.weights[kept]
    emptied = make_route(lookups[:, BAGS], route.rows[kept], lengths, weights)
    return emptied._replace(lookups=route.lookups, shape=route.shape), filed.gradient

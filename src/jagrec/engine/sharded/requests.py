"""Route: cut a checked batch into requests for the shards, send them, and take in the others'."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.engine.layouts import id_counts, make_route, place, select
from jagrec.engine.runs import repeat, starts_of, take_runs, totals_by
from jagrec.engine.sharded.wiring import Wiring
from jagrec.kernels.interface import BAGS, Backend, Route, Uses

_IDS, _LENGTHS, _WEIGHTS = range(3)  # The parts of a request, in the order in which they travel.


class Distinct(NamedTuple):
    """The feeds whose rows come back. Each row is asked for once, through a table's first feed."""

    table_features: np.ndarray
    route: Route  # of those feeds alone
    uses: Uses
    bounds: np.ndarray  # strip s has the distinct rows bounds[s]:bounds[s + 1]


class Requests:
    """What this rank asks of each channel. It chooses the return mode, by table and by batch."""

    def __init__(self, wiring: Wiring, backend: Backend, route: Route, rows_only: bool) -> None:
        word = torch.int64 if wiring.has_wide_ids or backend.dtype == torch.float64 else torch.int32
        self._wiring, self._backend, self._word = wiring, backend, word
        self._is_weighted = route.weights is not None
        tables, feature_table = wiring.tables, wiring.feature_table
        bags, ids = route.lookups.numpy()[:, BAGS], id_counts(route)
        table_bags, table_ids = (totals_by(feature_table, x, len(tables.rows)) for x in (bags, ids))
        rows_are_fewer = np.minimum(table_ids, tables.rows) <= table_bags * tables.sums_a_bag
        by_rows = np.where(tables.returns == "auto", rows_are_fewer, tables.returns == "rows")
        by_rows = (by_rows | rows_only)[feature_table]
        is_cut = tables.strips[feature_table] > 1

        self.bags = np.where(by_rows, 0, bags)  # Of each feed whose partial sums come back.
        self._parts: list[Tensor] = [route.rows[:0].to(word)]
        self._starts, self._counts = np.zeros((2, len(wiring.segment_feature), 3), np.int64)
        self.distinct = self._ask_for_rows(route, np.flatnonzero(by_rows), ids)
        self._ask_for_sums(route, np.flatnonzero((self.bags > 0) & ~is_cut), ids, cut=False)
        self._ask_for_sums(route, np.flatnonzero((self.bags > 0) & is_cut), ids, cut=True)
        self.ids = self._counts[wiring.channels.segment, _IDS]  # Of each channel.

    def header(self) -> np.ndarray:
        """For each rank, the bags of every feed, and then the ids for each of its channels."""
        wiring, table_features = self._wiring, len(self.bags)
        header = np.zeros((wiring.size, table_features + wiring.most_channels), np.int64)
        header[:, :table_features] = self.bags
        header[wiring.channels.owner, table_features + wiring.channels.place] = self.ids
        return header

    def swap(self, ranks: Communicator, bags: np.ndarray, ids: np.ndarray) -> Route:
        """Send the requests. Returns the bags of the others', with a lookup for each of `ids`.

        `bags` and `ids` are [my channels, sources]. A row that is asked for is a bag of its own.
        """
        channels = self._wiring.channels
        starts, counts = self._starts[channels.segment], self._counts[channels.segment]
        outgoing = take_runs(torch.cat(self._parts), starts.ravel(), counts.ravel())
        self._parts = []
        parts = np.stack([ids.T, bags.T, ids.T * (bags.T > 0) * self._is_weighted], axis=-1)
        incoming = outgoing.new_empty(int(parts.sum()))
        sent = totals_by(channels.owner, counts.sum(1), ranks.size)
        ranks.exchange("ids", outgoing, sent, incoming, parts.sum((1, 2)))

        at = starts_of(parts).transpose(2, 1, 0).reshape(3, -1)
        ids, is_pooled = ids.ravel(), bags.ravel() > 0
        vectors = np.where(is_pooled, bags.ravel(), ids)

        def or_ones(words: Tensor, part: int, counts: np.ndarray) -> Tensor:
            padded = torch.cat([words, words.new_ones(int(counts.max(initial=0)))])
            return take_runs(padded, np.where(is_pooled, at[part], len(words)), counts)

        rows, lengths, weights = take_runs(incoming, at[_IDS], ids).long(), None, None
        if is_pooled.any():
            lengths = or_ones(incoming, _LENGTHS, vectors)
            if self._is_weighted:
                weights = or_ones(incoming.view(_FLOAT_OF[self._word]), _WEIGHTS, ids)
        shards = np.repeat(channels.shard[self._wiring.mine], ranks.size)
        return place(make_route(vectors, rows, lengths, weights), shards, 0, 0)

    def _ask_for_rows(
        self, route: Route, table_features: np.ndarray, ids: np.ndarray
    ) -> Distinct | None:
        if not len(table_features):
            return None
        wiring, route, device = self._wiring, select(route, table_features), route.rows.device
        keys = repeat(
            wiring.tables.base[wiring.feature_table[table_features]], ids[table_features], device
        )
        uses = self._backend.group(keys.add_(route.rows), int(wiring.edges[-1]))
        edges = torch.as_tensor(wiring.edges, device=device)
        bounds = torch.searchsorted(uses.distinct, edges).cpu().numpy()
        counts = np.diff(bounds)
        rows = uses.distinct - repeat(wiring.edges[:-1], counts, device)
        self._file(_IDS, self._segments(wiring.tables.first_feature), rows, counts)
        return Distinct(table_features, route, uses, bounds)

    def _ask_for_sums(
        self, route: Route, table_features: np.ndarray, ids: np.ndarray, cut: bool
    ) -> None:
        if not len(table_features):
            return
        route, segments = select(route, table_features), self._segments(table_features)
        bags = self.bags[self._wiring.segment_feature[segments]]
        counts = ids[table_features]
        if cut:
            cuts = [
                self._wiring.row_cuts[table] for table in self._wiring.feature_table[table_features]
            ]
            route = self._backend.cut_bags(route, cuts)
            ends = torch.as_tensor(bags.cumsum(), device=route.rows.device)
            counts = np.diff(route.offsets[ends].cpu().numpy(), prepend=0)
        self._file(_IDS, segments, route.rows, counts)
        self._file(_LENGTHS, segments, route.offsets.diff(), bags)
        if route.weights is not None:
            bits = route.weights.to(_FLOAT_OF[self._word]).view(self._word)
            self._file(_WEIGHTS, segments, bits, counts)

    def _segments(self, table_features: np.ndarray) -> np.ndarray:
        chosen = np.zeros(len(self.bags), bool)
        chosen[table_features] = True
        return np.flatnonzero(chosen[self._wiring.segment_feature])

    def _file(self, part: int, segments: np.ndarray, values: Tensor, counts: np.ndarray) -> None:
        self._starts[segments, part] = sum(len(filed) for filed in self._parts) + starts_of(counts)
        self._counts[segments, part] = counts
        self._parts.append(values.to(self._word))


_FLOAT_OF = {torch.int32: torch.float32, torch.int64: torch.float64}  # Weights travel as bits.

"""The input dist: cut a checked batch into requests for the shards, and exchange them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jagrec.comm.communicator import Communicator
from jagrec.engine.layouts import id_counts, make_route, place, select
from jagrec.engine.runs import repeat, starts_of, take_runs, totals_by
from jagrec.engine.sharded.shard_layout import ShardLayout
from jagrec.kernels.interface import BAGS, Backend, Route, Uses
from jagrec.support.devices import constant, fetch, upload

_IDS, _LENGTHS, _WEIGHTS = range(3)  # The parts of a request, in the order in which they travel.
_FLOAT_OF = {torch.int32: torch.float32, torch.int64: torch.float64}  # Weights travel as bits.


class DistinctRows(NamedTuple):
    """The features that get rows back. A table's first feature asks for each row, once."""

    features: np.ndarray
    route: Route  # of those features alone
    uses: Uses
    bounds: np.ndarray  # row block s has the distinct rows bounds[s]:bounds[s + 1]
    ids: np.ndarray  # how many uses those have


class _Part(NamedTuple):
    """One part of the requests of some segments. `values` may go on beyond the last count."""

    part: int
    segments: np.ndarray
    values: Tensor
    counts: Tensor  # Of each segment, on the host or the device.


class InputDist:
    """What this rank asks of each channel.

    For each table it chooses what comes back: each bag's partial sums, or the distinct rows.
    """

    def __init__(
        self, shards: ShardLayout, backend: Backend, route: Route, rows_only: bool, via_host: bool
    ) -> None:
        """It waits for the device once, which `via_host` also brings the requests to the host."""
        word = torch.int64 if shards.has_wide_ids or backend.dtype == torch.float64 else torch.int32
        self._shards, self._backend, self._word = shards, backend, word
        self._is_weighted = route.weights is not None
        tables, feature_table = shards.tables, shards.feature_table
        bags, ids = route.lookups.numpy()[:, BAGS], id_counts(route)
        table_bags, table_ids = (totals_by(feature_table, x, len(tables.rows)) for x in (bags, ids))
        rows_are_fewer = np.minimum(table_ids, tables.rows) <= table_bags * tables.sums_per_bag
        by_rows = np.where(tables.returns == "auto", rows_are_fewer, tables.returns == "rows")
        by_rows = (by_rows | rows_only)[feature_table]
        is_cut = tables.row_blocks[feature_table] > 1

        self.bags = np.where(by_rows, 0, bags)  # Of each feature whose partial sums come back.
        self._device, self._parts = route.rows.device, list[_Part]()
        grouped = self._ask_for_rows(route, np.flatnonzero(by_rows), ids)
        self._ask_for_sums(route, np.flatnonzero((self.bags > 0) & ~is_cut), ids, cut=False)
        self._ask_for_sums(route, np.flatnonzero((self.bags > 0) & is_cut), ids, cut=True)
        words = torch.cat([route.rows[:0].to(word), *(part.values for part in self._parts)])
        wanted = words if via_host else words[:0], grouped[2] if grouped else words[:0]
        on_host, bounds, *counts = fetch(*wanted, *(part.counts for part in self._parts))
        self._words: Tensor | None = on_host if via_host else words
        self._starts, self._counts = np.zeros((2, len(shards.segment_feature), 3), np.int64)
        start = 0
        for (part, segments, values, _), found in zip(self._parts, counts, strict=True):
            self._starts[segments, part] = start + starts_of(found.numpy())
            self._counts[segments, part], start = found.numpy(), start + len(values)
        self._parts, self.distinct = [], None
        if grouped:
            (rows, uses), count = bounds.numpy(), int(bounds[0, -1])
            found_uses = grouped[1]._replace(offsets=grouped[1].offsets[: count + 1])
            features = np.flatnonzero(by_rows)
            self.distinct = DistinctRows(features, grouped[0], found_uses, rows, np.diff(uses))
        self.ids = self._counts[shards.channels.segment, _IDS]  # Of each channel.

    def header(self) -> np.ndarray:
        """Return, for each rank, the bags of each feature, and the ids of each of its channels."""
        shards, features, header = self._shards, len(self.bags), empty_header(self._shards)
        header[:, :features] = self.bags
        header[shards.channels.owner, features + shards.channels.place] = self.ids
        return header

    def send(self, comm: Communicator, bags: np.ndarray, ids: np.ndarray) -> Route:
        """Send the requests, and return those that arrive, as a lookup for each entry of `ids`.

        `bags` and `ids` are [my channels, sources]. A row that is asked for is a bag of its own.
        """
        channels = self._shards.channels
        starts, counts = self._starts[channels.segment], self._counts[channels.segment]
        assert self._words is not None
        outgoing, self._words = take_runs(self._words, starts.ravel(), counts.ravel()), None
        parts = np.stack([ids.T, bags.T, ids.T * (bags.T > 0) * self._is_weighted], axis=-1)
        incoming = outgoing.new_empty(int(parts.sum()))
        sent = totals_by(channels.owner, counts.sum(1), comm.size)
        comm.all_to_all("ids", outgoing, sent, incoming, parts.sum((1, 2)))
        incoming = upload(incoming, self._device)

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
        shard_of = np.repeat(channels.shard[self._shards.mine], comm.size)
        return place(make_route(vectors, rows, lengths, weights, ids), shard_of, 0, 0)

    def _ask_for_rows(
        self, route: Route, features: np.ndarray, ids: np.ndarray
    ) -> tuple[Route, Uses, Tensor] | None:
        """Also return where each row block starts, among the distinct rows and their uses."""
        if not len(features):
            return None
        shards, route, device = self._shards, select(route, features), route.rows.device
        keys = repeat(shards.tables.base[shards.feature_table[features]], ids[features], device)
        uses = self._backend.group(keys.add_(route.rows), int(shards.edges[-1]))
        edges, size = constant(shards.edges, device), len(uses.distinct)
        bounds = torch.searchsorted(uses.distinct, edges)
        counts = functional.pad(bounds, (0, 1), value=size).diff()
        rows = uses.distinct - repeat(edges, counts, device, size)
        self._add(_IDS, self._segments(shards.tables.first_feature), rows, counts[:-1])
        return route, uses, torch.stack([bounds, uses.offsets[bounds]])

    def _ask_for_sums(self, route: Route, features: np.ndarray, ids: np.ndarray, cut: bool) -> None:
        if not len(features):
            return
        route, segments = select(route, features), self._segments(features)
        bags = self.bags[self._shards.segment_feature[segments]]
        counts = torch.from_numpy(ids[features])
        if cut:
            cuts = [self._shards.row_cuts[table] for table in self._shards.feature_table[features]]
            route = self._backend.cut_bags(route, cuts)
            counts = route.offsets[constant(np.append(0, bags.cumsum()), self._device)].diff()
        self._add(_IDS, segments, route.rows, counts)
        self._add(_LENGTHS, segments, route.offsets.diff(), torch.from_numpy(bags))
        if route.weights is not None:
            bits = route.weights.to(_FLOAT_OF[self._word]).view(self._word)
            self._add(_WEIGHTS, segments, bits, counts)

    def _segments(self, features: np.ndarray) -> np.ndarray:
        chosen = np.zeros(len(self.bags), bool)
        chosen[features] = True
        return np.flatnonzero(chosen[self._shards.segment_feature])

    def _add(self, part: int, segments: np.ndarray, values: Tensor, counts: Tensor) -> None:
        self._parts.append(_Part(part, segments, values.to(self._word), counts))


def empty_header(shards: ShardLayout) -> np.ndarray:
    return np.zeros((shards.size, len(shards.feature_table) + shards.most_channels), np.int64)

"""One routed batch: the look-ups that its vectors, and then its gradients, pass through."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.codecs import Codec
from jagrec.comm.communicator import Communicator
from jagrec.engine.layouts import id_counts, make_route, place, select
from jagrec.engine.runs import progressions, repeat, starts_of, take_runs
from jagrec.engine.sharded.requests import Requests
from jagrec.engine.sharded.sums import add_runs, over_buffer, shifted, transpose
from jagrec.engine.sharded.traffic import Traffic
from jagrec.engine.sharded.wiring import Wiring
from jagrec.kernels.interface import BAGS, FIRST_BAG, START, STRIDE, Backend, Route


class Codecs(NamedTuple):
    forward: Codec
    backward: Codec


class Dispatch:
    """It is made collectively, and holds no weight, so it may be made a batch ahead."""

    def __init__(
        self,
        wiring: Wiring,
        ranks: Communicator,
        codecs: Codecs,
        means: np.ndarray,
        route: Route,
        requests: Requests,
        header: np.ndarray,
    ) -> None:
        self.route, self._wiring, self._codecs, self._means = route, wiring, codecs, means
        self._device, self._distinct = route.rows.device, requests.distinct
        channels, table_features = wiring.channels, len(wiring.feature_table)
        bags, ids = (
            header[:, :table_features],
            header[:, table_features : table_features + len(wiring.mine)],
        )
        my_bags = bags[:, channels.feature[wiring.mine]]
        self._served = requests.swap(ranks, my_bags.T, ids.T)
        self._is_pooled = np.concatenate(
            [requests.bags[channels.feature] > 0, wiring.bundles.is_far]
        )
        served = np.where(my_bags > 0, my_bags, ids)
        asked = np.where(
            requests.bags[channels.feature] > 0, requests.bags[channels.feature], requests.ids
        )

        self._out = Traffic(wiring, bags, served, asked, codecs.forward.granule, backward=False)
        self._back = self._out
        if wiring.has_replicas or codecs.forward.granule != codecs.backward.granule:
            self._back = Traffic(wiring, bags, served, asked, codecs.backward.granule, True)
        self.at_shards = self._at_owner(self._out)
        self._relay = self._add_bundles() if self._out.first else None
        self._sums = self._add_partial_sums()
        self._rows = self._pool_rows() if self._distinct else None

    def look_up(self, ranks: Communicator, shards: Backend) -> tuple[Tensor, Tensor]:
        """This rank's vectors, in its route's shape, and the buffer that they were made from."""
        traffic, buffer = self._out, self._buffer(shards, self._out, self._codecs.forward)
        shards.look_up(self._in(self.at_shards, shards.dtype), buffer)
        arrived = over_buffer(shards, buffer, self._wiring.widths)
        if traffic.first and self._relay:
            traffic.first.forward(ranks, "vectors", buffer, Codec())
            arrived.look_up(self._relay, buffer)
        traffic.last.forward(ranks, "vectors", buffer, self._codecs.forward)
        output = shards.empty(self.route.shape)
        for route in filter(None, (self._sums, self._rows)):
            arrived.look_up(route, output)
        for feature in np.flatnonzero(self._means).tolist():
            self._divide_by_lengths(output, feature)
        return output, buffer

    def return_gradients(
        self, ranks: Communicator, shards: Backend, layout: Route, gradient: Tensor
    ) -> tuple[Route, Tensor]:
        """Send `gradient`, which `layout` indexes. Returns the shards' route, and its gradients."""
        traffic, codec = self._back, self._codecs.backward
        buffer = self._buffer(shards, traffic, codec)
        source, scales = over_buffer(shards, gradient, self._wiring.widths), self._scales(gradient)
        source.look_up(self._copy_to_partial_sums(layout, scales), buffer)
        if self._distinct:
            source.look_up(self._sum_by_row(layout, scales), buffer)
        traffic.last.backward(ranks, "gradients", buffer, codec)
        if self._wiring.has_replicas:  # Every copy has to get the same bits.
            codec.round(traffic.last.own(buffer))
        if traffic.first:
            over_buffer(shards, buffer, self._wiring.widths).look_up(self._copy_bundles(), buffer)
            traffic.first.backward(ranks, "gradients", buffer, Codec())
        route = self._in(self._at_owner(traffic), buffer.dtype)
        weights = buffer.new_ones(len(route.rows)) if route.weights is None else route.weights
        return route._replace(weights=weights / ranks.size), buffer

    def weight_gradients(
        self, shards: Backend, buffer: Tensor, layout: Route, gradient: Tensor
    ) -> Tensor:
        """The gradient of each id's weight. Learned weights make all feeds ask for rows."""
        blocks, ids = self._wiring.blocks, id_counts(self.route)
        assert self._rows is not None
        route = self._in_blocks(self._rows, layout, np.arange(len(blocks.feature)))
        parts = over_buffer(shards, buffer, self._wiring.widths).weight_gradients(route, gradient)
        positions = torch.arange(len(self.route.rows), device=self._device)
        index = take_runs(positions, starts_of(ids)[blocks.feature], ids[blocks.feature])
        per_id = parts.new_zeros(len(positions)).index_add_(0, index, parts)
        if (scales := self._scales(gradient)) is not None:
            per_id *= repeat(scales, self.route.offsets.diff(), self._device)
        return per_id

    def _at_owner(self, traffic: Traffic) -> Route:
        widths = np.repeat(self._wiring.channels.width[self._wiring.mine], self._wiring.size)
        route = place(self._served, None, traffic.served_at.T.ravel(), widths)
        return route._replace(lookups=route.lookups[torch.from_numpy(traffic.serves.T.ravel())])

    def _add_bundles(self) -> Route:
        wiring, traffic = self._wiring, self._out
        assert traffic.first is not None
        bundle = wiring.channels.bundle[wiring.bundled_here]
        fan = np.tile(np.unique(bundle, return_counts=True)[1], len(wiring.served))
        terms = traffic.first.taken_at[:, bundle.argsort(kind="stable")].ravel()
        widths = np.tile(wiring.bundles.width[wiring.bundles_here], len(wiring.served))
        bags, starts = (
            x[wiring.served].ravel() for x in (traffic.relayed_bags, traffic.relayed_at)
        )
        return self._place(add_runs(terms, fan, widths, bags, self._device), widths, starts)

    def _copy_bundles(self) -> Route:
        wiring, traffic = self._wiring, self._back
        assert traffic.first is not None
        bundle = wiring.bundles_here.searchsorted(wiring.channels.bundle[wiring.bundled_here])
        bags, terms = (
            x[wiring.served][:, bundle].ravel() for x in (traffic.relayed_bags, traffic.relayed_at)
        )
        widths = np.tile(wiring.channels.width[wiring.bundled_here], len(wiring.served))
        route = make_route(bags, progressions(terms, widths, bags, self._device))
        return self._place(route, widths, traffic.first.taken_at.ravel())

    def _partial_sums(self, traffic: Traffic) -> tuple[np.ndarray, np.ndarray]:
        """The parcels that hold any, and the block of each, in the order of the blocks."""
        parcels = np.flatnonzero(self._is_pooled & (traffic.vectors > 0))
        blocks = np.concatenate([self._wiring.channels.block, self._wiring.bundles.block])[parcels]
        order = blocks.argsort(kind="stable")
        return parcels[order], blocks[order]

    def _add_partial_sums(self) -> Route | None:
        parcels, blocks = self._partial_sums(self._out)
        if not len(parcels):
            return None
        blocks, fan = np.unique(blocks, return_counts=True)
        bags = self.route.lookups.numpy()[self._wiring.blocks.feature[blocks], BAGS]
        terms, widths = self._out.last.taken_at[parcels], self._wiring.blocks.width[blocks]
        return self._in_blocks(add_runs(terms, fan, widths, bags, self._device), self.route, blocks)

    def _copy_to_partial_sums(self, layout: Route, scales: Tensor | None) -> Route:
        parcels, block = self._partial_sums(self._back)
        blocks = self._wiring.blocks
        lookups = layout.lookups.numpy()[blocks.feature[block]]
        bags, starts = lookups[:, BAGS], lookups[:, START] + blocks.column[block]
        rows = progressions(starts, lookups[:, STRIDE], bags, self._device)
        weights = None if scales is None else take_runs(scales, lookups[:, FIRST_BAG], bags)
        route = make_route(bags, rows, None, weights)
        return self._place(route, blocks.width[block], self._back.last.taken_at[parcels])

    def _pool_rows(self) -> Route:
        wiring, traffic, distinct = self._wiring, self._out, self._distinct
        assert distinct is not None
        channels, tables, blocks = wiring.channels, wiring.tables, wiring.blocks
        # Where each distinct row arrives, for each column block of its table in turn.
        chosen = wiring.by_block[~self._is_pooled[wiring.by_block]]
        counts = traffic.vectors[chosen]
        at = progressions(
            traffic.last.taken_at[chosen], channels.width[chosen], counts, self._device
        )

        wanted = np.flatnonzero(np.isin(blocks.feature, distinct.table_features))
        feature = blocks.feature[wanted]
        table = wiring.feature_table[feature]
        asking = (
            wiring.first_block[tables.first_feature[table]] + wanted - wiring.first_block[feature]
        )
        shifts = starts_of(counts)[channels.block[chosen].searchsorted(asking)]
        shifts -= distinct.bounds[tables.first_strip[table]]
        weights = distinct.route.weights
        route = distinct.route._replace(
            rows=distinct.uses.distinct_at, weights=None if weights is None else weights.detach()
        )
        route = shifted(select(route, distinct.table_features.searchsorted(feature)), shifts)
        route = route._replace(rows=at.index_select(0, route.rows))
        return self._in_blocks(route, self.route, wanted)

    def _sum_by_row(self, layout: Route, scales: Tensor | None) -> Route:
        wiring, traffic, distinct = self._wiring, self._back, self._distinct
        assert distinct is not None
        lookups = layout.lookups.numpy()[distinct.table_features]
        if scales is not None:
            scales = take_runs(scales, lookups[:, FIRST_BAG], lookups[:, BAGS])
        table_features = place(distinct.route, None, lookups[:, START], lookups[:, STRIDE])
        by_strip = transpose(table_features, distinct.uses, np.diff(distinct.bounds), scales)
        chosen = wiring.by_strip
        chosen = chosen[~self._is_pooled[chosen] & (traffic.vectors[chosen] > 0)]
        columns = wiring.blocks.column[wiring.channels.block[chosen]]
        route = shifted(select(by_strip, wiring.channels.strip[chosen]), columns)
        return self._place(route, wiring.channels.width[chosen], traffic.last.taken_at[chosen])

    def _scales(self, like: Tensor) -> Tensor | None:
        """What the gradient of each bag is multiplied by, if any feed is a mean."""
        if not self._means.any():
            return None
        is_mean = repeat(self._means, self.route.lookups.numpy()[:, BAGS], self._device)
        return 1 / torch.where(is_mean, self.route.offsets.diff().clamp(min=1), 1).to(like.dtype)

    def _divide_by_lengths(self, output: Tensor, feature: int) -> None:
        _, _, first, bags, start, stride = self.route.lookups[feature].tolist()
        dim = int(self._wiring.blocks.width[self._wiring.blocks.feature == feature].sum())
        lengths = self.route.offsets[first : first + bags + 1].diff().clamp_(min=1)
        output.view(-1)[start:].as_strided((bags, dim), (stride, 1)).div_(lengths[:, None])

    def _in_blocks(self, route: Route, layout: Route, chosen: np.ndarray) -> Route:
        """Lookup i is of block chosen[i], in an output or a gradient that `layout` indexes."""
        blocks = self._wiring.blocks
        lookups = layout.lookups.numpy()[blocks.feature[chosen]]
        table = self._wiring.widths.searchsorted(blocks.width[chosen])
        return place(route, table, lookups[:, START] + blocks.column[chosen], lookups[:, STRIDE])

    def _place(self, route: Route, widths: np.ndarray, starts: np.ndarray) -> Route:
        return place(route, self._wiring.widths.searchsorted(widths), starts, widths)

    def _buffer(self, shards: Backend, traffic: Traffic, codec: Codec) -> Tensor:
        buffer = shards.empty((traffic.size,))
        return buffer.zero_() if codec.granule > 1 else buffer  # Padding must not set a scale.

    @staticmethod
    def _in(route: Route, dtype: torch.dtype) -> Route:
        return route if route.weights is None else route._replace(weights=route.weights.to(dtype))

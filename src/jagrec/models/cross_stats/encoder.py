"""The inputs of `CrossStats` that are fitted and not trained. All of it is plain operators.

A *group* is one column or a cross of several, and a *cell* one combination of its values. Numbers
take part by their bins. For each cell, a hash table has the weight of its training rows and the
sum of their standardised labels.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jagrec.jagged.graphs import run_of_each

MOST_COLUMNS = 4  # Of a cross. With codes below 2^31, their keys stay within int64.
MULTIPLIER_BITS, PRIME, WINDOW = 29, 2**31 - 1, 4
_PRIOR_WEIGHTS = 0.5, 10.0  # Two views of a cell's mean: nearly as it is, and shrunk.
_TRUSTED_COUNT = 20.0  # At which an id's vector counts half.


class Encoded(NamedTuple):
    inputs: Tensor  # [batch, width]
    trust: Tensor  # [batch, ids]: how far each id's vector counts.
    linear: Tensor | None  # [batch, labels]: the linear model's outputs, unless this is training.


class Encoder(nn.Module):
    """Turns dense features and ids into an MLP's inputs. It has only buffers."""

    # Dense features that go in as they are, after standardising.
    linear: Tensor  # [n] their places
    linear_scaling: Tensor  # [2, n] mean and factor
    # A piecewise-linear encoding: each piece rises from 0 to 1 over one range of a number.
    pieces: Tensor  # [n] their numbers' places
    piece_scaling: Tensor  # [3, n] start, slope and mean
    # The columns of codes are the ids, then each of these numbers' fine bins, then its coarse ones.
    binned: Tensor  # [numbers] their places
    fine_edges: Tensor  # [numbers, edges], padded with infinity
    coarse_edges: Tensor
    ids: Tensor  # [ids] the first sparse features, which take part
    # The first groups are the ids alone.
    groups: Tensor  # [MOST_COLUMNS, groups] columns of codes
    multipliers: Tensor  # [MOST_COLUMNS + 1, groups]: 0 for no column, and last a summand
    count_scaling: Tensor  # [2, groups] mean and factor
    # A key's bucket says where its WINDOW slots start. Slot 0 stands for any absent cell.
    starts: Tensor  # [buckets]
    fingerprints: Tensor  # [slots]
    sums: Tensor  # [slots, 2 * labels]: weights, and then weighted labels
    # A linear model of the numbers, the cells and the lists' items, to blend the network with.
    slopes: Tensor  # [linear + pieces + 1, labels], with the intercept last
    effects: Tensor  # [slots, labels]
    item_starts: Tensor  # [sparse features] where a list's items start, modulo the items; or -1
    item_effects: Tensor  # [items, labels]
    blend: Tensor  # [labels] its share

    def __init__(self, fitted: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in fitted.items():
            self.register_buffer(name, tensor)
        self.num_ids, self.num_groups = len(self.ids), self.groups.size(1)
        self.num_labels, self.num_buckets = self.sums.size(1) // 2, len(self.starts)
        self.num_items = len(self.item_effects)
        self._has_pieces, self._has_bins = len(self.pieces) > 0, len(self.binned) > 0
        by_group = 1 + len(_PRIOR_WEIGHTS) * self.num_labels
        self.width = len(self.linear) + len(self.pieces) + self.num_groups * by_group

    def forward(self, dense: Tensor, ids: Tensor, own: Tensor | None) -> Encoded:
        """Encode a batch.

        Args:
            ids: [batch, ids] table rows, or -1.
            own: What each sample has added to `sums`, if it is a training row. That is left out,
                or the statistics would give its label away.
        """
        numbers = self.numbers(dense)
        linear = torch.addmm(self.slopes[-1], numbers, self.slopes[:-1]) if own is None else None
        if not self.num_groups:
            return Encoded(numbers, ids.float(), linear)
        parts, slots = [numbers], self.slots(self.keys(self.codes(dense, ids)))
        weights, totals = self.statistics(slots, own)
        for prior in _PRIOR_WEIGHTS:
            means = (totals / (weights + prior)).flatten(1)
            parts.append(2 * means * (1 + means.abs()).rsqrt())  # A rare label has large means.
        counts, (mean, factor) = weights.amax(2), self.count_scaling.unbind(0)
        parts.append(((counts + 1).log() - mean) * factor)
        seen = counts[:, : self.num_ids]
        if linear is not None:
            linear = linear + self.effects.index_select(0, slots.flatten()).view_as(totals).sum(1)
        return Encoded(torch.cat(parts, 1), seen / (seen + _TRUSTED_COUNT), linear)

    def numbers(self, dense: Tensor) -> Tensor:
        mean, factor = self.linear_scaling.unbind(0)
        scaled = (dense.index_select(1, self.linear) - mean) * factor
        if not self._has_pieces:
            return scaled
        start, slope, mean = self.piece_scaling.unbind(0)
        pieces = ((dense.index_select(1, self.pieces) - start) * slope).clamp(0, 1)
        return torch.cat([scaled, pieces - mean], 1)

    def items(self, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each id's bag, its place in `item_effects`, and what it counts for there."""
        sizes, total = lengths.flatten().long(), values.size(0)
        bags = run_of_each(sizes, total)
        starts = self.item_starts.index_select(0, run_of_each(lengths.sum(1), total))
        places = (starts.clamp(min=0) + values) % self.num_items
        return bags, places, (starts >= 0) * sizes.index_select(0, bags).float().rsqrt()

    def list_effects(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Return the lists' part of the linear model's outputs, as [batch, labels]."""
        bags, places, weights = self.items(values, lengths)
        terms = self.item_effects.index_select(0, places) * weights.unsqueeze(1)
        sums = terms.new_zeros(lengths.numel(), self.num_labels)
        sums = sums.scatter_add(0, bags.unsqueeze(1).expand_as(terms), terms)
        return sums.view(lengths.size(0), lengths.size(1), self.num_labels).sum(0)

    def codes(self, dense: Tensor, ids: Tensor) -> Tensor:
        if not self._has_bins:
            return ids
        numbers = dense.index_select(1, self.binned).unsqueeze(2)
        bins = [
            (numbers > e).sum(2, dtype=torch.int32) for e in (self.fine_edges, self.coarse_edges)
        ]
        return torch.cat([ids, torch.cat(bins, 1).long()], 1)

    def keys(self, codes: Tensor) -> Tensor:
        """[batch, codes] -> [batch, groups]. Runtimes may round a reduction, so this has none."""
        keys = self.multipliers[MOST_COLUMNS]
        for place in range(MOST_COLUMNS):
            keys = keys + codes.index_select(1, self.groups[place]) * self.multipliers[place]
        return keys

    def slots(self, keys: Tensor) -> Tensor:
        flat = keys.flatten()
        window = torch.arange(WINDOW, dtype=torch.int32, device=keys.device).unsqueeze(1)
        slots = self.starts.index_select(0, flat % self.num_buckets) + window
        found = self.fingerprints.index_select(0, slots.flatten()).view_as(slots)
        return (slots * (found == (flat % PRIME).int()).int()).amax(0).view_as(keys)

    def statistics(self, slots: Tensor, own: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the cells' weights and sums of labels, each as [batch, groups, labels]."""
        sums = self.sums.index_select(0, slots.flatten())
        sums = sums.view(slots.size(0), self.num_groups, 2 * self.num_labels)
        if own is not None:
            sums = sums - own.unsqueeze(1) * (slots > 0).unsqueeze(2)
        return sums[:, :, : self.num_labels].clamp(min=0), sums[:, :, self.num_labels :]


def first_ids(values: Tensor, lengths: Tensor, keys: int) -> Tensor:
    """Return [batch, keys]: the first id of each bag of the first keys, or -1 if it is empty."""
    sizes = lengths[:keys].flatten().long()
    places = (sizes.cumsum(0) - sizes + 1) * (sizes > 0).long()
    padded = torch.cat([values.new_full([1], -1), values])
    return padded.index_select(0, places).view(keys, lengths.size(1)).t().long()

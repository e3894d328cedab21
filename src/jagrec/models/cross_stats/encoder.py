"""The inputs of `CrossStats` that are fitted and not trained.

A *group* is one column or a cross of several, and a *cell* one combination of its values. Numbers
take part by their bins. For each cell, a hash table has the weight of its training rows and the
sum of their standardised labels.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.jagged.graphs import is_in_a_graph, run_of_each
from jagrec.models.cross_stats import kernels
from jagrec.models.cross_stats.kernels import (
    MOST_COLUMNS,
    PRIME,
    PRIOR_WEIGHTS,
    TRUSTED_COUNT,
    WINDOW,
)
from jagrec.modules.kernel_use import kernels_can_take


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
        by_group = 1 + len(PRIOR_WEIGHTS) * self.num_labels
        self._num_numbers = len(self.linear) + len(self.pieces)
        self.width = self._num_numbers + self.num_groups * by_group

    def forward(self, dense: Tensor, ids: Tensor, own: Tensor | None) -> Encoded:
        """Encode a batch.

        Args:
            ids: [batch, ids] table rows, or -1.
            own: What each sample has added to `sums`, if it is a training row. That is left out,
                or the statistics would give its label away.
        """
        slots = self.slots_of(dense, ids)
        encode = self._with_kernels if _takes_kernels(dense, self.sums) else self._with_operators
        inputs, trust = encode(dense, slots, own)
        if own is not None:
            return Encoded(inputs, trust, None)
        linear = torch.addmm(self.slopes[-1], inputs[:, : self._num_numbers], self.slopes[:-1])
        if self.num_groups:
            effects = self.effects.index_select(0, slots.flatten())
            linear = linear + effects.view(slots.size(0), self.num_groups, self.num_labels).sum(1)
        return Encoded(inputs, trust, linear)

    def slots_of(self, dense: Tensor, ids: Tensor) -> Tensor:
        """Return the slot of each sample's cell in each group, as [batch, groups]."""
        if not self.num_groups:
            return ids.int()
        if not _takes_kernels(dense, self.sums):
            return self._slots(self._keys(self.codes(dense, ids)))
        slots = np.empty((len(ids), self.num_groups), np.int32)
        scratch = np.empty(self.num_groups + self.num_ids + 2 * len(self.binned), np.int64)
        bins = self.binned, self.fine_edges, self.coarse_edges
        table = self.groups, self.multipliers, self.starts, self.fingerprints
        kernels.find_slots(*_arrays(dense, ids, *bins, *table), scratch, slots)
        return torch.from_numpy(slots)

    def _with_kernels(
        self, dense: Tensor, slots: Tensor, own: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inputs, trust = (np.empty((len(dense), n), np.float32) for n in (self.width, self.num_ids))
        numbers = self.linear, self.linear_scaling, self.pieces, self.piece_scaling
        kernels.fill_numbers(*_arrays(dense, *numbers), inputs)
        own = dense.new_zeros(len(dense), 2 * self.num_labels) if own is None else own
        given = _arrays(slots, self.sums, own, self.count_scaling)
        kernels.fill_statistics(*given, self._num_numbers, inputs, trust)
        return torch.from_numpy(inputs), torch.from_numpy(trust)

    def _with_operators(
        self, dense: Tensor, slots: Tensor, own: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        parts = [self.numbers(dense)]
        if not self.num_groups:
            return parts[0], slots.float()
        weights, totals = self.statistics(slots, own)
        for prior in PRIOR_WEIGHTS:
            means = (totals / (weights + prior)).flatten(1)
            parts.append(2 * means * (1 + means.abs()).rsqrt())  # A rare label has large means.
        counts, (mean, factor) = weights.amax(2), self.count_scaling.unbind(0)
        parts.append(((counts + 1).log() - mean) * factor)
        seen = counts[:, : self.num_ids]
        return torch.cat(parts, 1), seen / (seen + TRUSTED_COUNT)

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

    def _keys(self, codes: Tensor) -> Tensor:
        """[batch, codes] -> [batch, groups]. Runtimes may round a reduction, so this has none."""
        keys = self.multipliers[MOST_COLUMNS]
        for place in range(MOST_COLUMNS):
            keys = keys + codes.index_select(1, self.groups[place]) * self.multipliers[place]
        return keys

    def _slots(self, keys: Tensor) -> Tensor:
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


def _takes_kernels(dense: Tensor, buffer: Tensor) -> bool:
    return not (is_in_a_graph() or dense.requires_grad) and kernels_can_take(dense, buffer)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.contiguous().numpy() for tensor in tensors]


def first_ids(values: Tensor, lengths: Tensor, keys: int) -> Tensor:
    """Return [batch, keys]: the first id of each bag of the first keys, or -1 if it is empty."""
    sizes = lengths[:keys].flatten().long()
    places = (sizes.cumsum(0) - sizes + 1) * (sizes > 0).long()
    padded = torch.cat([values.new_full([1], -1), values])
    return padded.index_select(0, places).view(keys, lengths.size(1)).t().long()

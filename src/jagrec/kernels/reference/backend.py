"""Route, look up and update with ordinary tensor operations."""

import copy
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.ops import offsets_from_lengths
from jagrec.jagged.validation import checked_features
from jagrec.kernels.interface import BAGS, Layout, Lookup, Route, Table, Uses, vector_dtype
from jagrec.kernels.optimizers import Hyperparameters
from jagrec.kernels.optimizers.reference import Rows
from jagrec.kernels.packed import unpack
from jagrec.kernels.rng import round_stochastically
from jagrec.kernels.verdicts import Verdicts
from jagrec.support.devices import constant


class ReferenceBackend:
    name, copies_rows = "reference", False

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._device = tables[0].weight.device
        wide = any(table.weight.dtype == torch.float64 for table in tables)
        self.dtype = torch.float64 if wide else torch.float32

    def over(self, tables: Sequence[Table]) -> "ReferenceBackend":
        other = copy.copy(self)
        other._tables = tables
        return other

    def route(
        self, features: KeyedJaggedTensor, layout: Layout, weighted: bool, skip: bool
    ) -> tuple[Route, Sequence[int]]:
        bags, skipped = checked_features(
            features, layout.table_features, weighted, skip, self._device
        )
        route = Route(
            layout.lookups,
            torch.cat([feature.values() for feature in bags]),
            offsets_from_lengths(torch.cat([feature.lengths() for feature in bags])),
            torch.cat([feature.weights() for feature in bags]).to(self.dtype) if weighted else None,
            layout.shape,
        )
        return route, skipped

    def route_without_waiting(
        self,
        features: KeyedJaggedTensor,
        layout: Layout,
        weighted: bool,
        verdicts: Verdicts,
        counts: bool,
    ) -> Route | None:
        return None

    def cut_bags(self, route: Route, cuts: Sequence[Sequence[int]]) -> Route:
        # The rows of all lookups are numbered through, and so are their shards.
        bags, device, count = route.lookups.numpy()[:, BAGS], route.rows.device, len(route.rows)
        shards, heights = np.array([(len(edges) - 1, edges[-1]) for edges in cuts]).T
        bases, new_bags = heights.cumsum() - heights, bags.repeat(shards)
        edges = np.concatenate(
            [base + np.array(e[:-1]) for base, e in zip(bases, cuts, strict=True)]
        )
        shifts = new_bags.cumsum() - new_bags - (bags.cumsum() - bags).repeat(shards)
        edges_at, shifts_at, bases_at, ends = (
            constant(array, device) for array in (edges, shifts, bases, bags.cumsum())
        )
        bag = torch.repeat_interleave(route.offsets.diff(), output_size=count)
        rows = route.rows + bases_at[torch.searchsorted(ends, bag, right=True)]
        shard = torch.searchsorted(edges_at, rows, right=True) - 1
        bag, order = (bag + shifts_at[shard]).sort(stable=True)
        offsets = torch.searchsorted(bag, torch.arange(int(new_bags.sum()) + 1, device=device))
        weights = None if route.weights is None else route.weights[order]
        return Route(route.lookups[:0], (rows - edges_at[shard])[order], offsets, weights, ())

    def group(self, keys: Tensor, limit: int) -> Uses:
        keys, order = keys.sort(stable=True)
        numbers = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
        distinct = torch.full_like(keys, limit).scatter_(0, numbers, keys)
        offsets = torch.searchsorted(numbers, torch.arange(len(keys) + 1, device=keys.device))
        return Uses(distinct, order, offsets, torch.empty_like(keys).scatter_(0, order, numbers))

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self._device)

    def look_up(self, route: Route, output: Tensor | None = None) -> Tensor:
        output = self.empty(route.shape) if output is None else output
        for lookup in _lookups(route):
            ids, bag_of_id, divisors = self._spread(route, lookup)
            found = self._rows(lookup, route.rows[ids])
            if route.weights is not None:
                found *= route.weights[ids, None]
            sums = found.new_zeros(lookup.bags, found.size(1)).index_add_(0, bag_of_id, found)
            self._vectors(output, lookup).copy_(sums / divisors)
        return output

    def weight_gradients(self, route: Route, gradients: Tensor) -> Tensor:
        parts = []
        for lookup in _lookups(route):
            ids, per_id = self._id_gradients(route, gradients, lookup)
            parts.append((per_id * self._rows(lookup, route.rows[ids])).sum(1))
        return torch.cat(parts)

    def update(
        self,
        route: Route,
        gradients: Tensor,
        hyperparameters: Sequence[Hyperparameters],
        steps: Tensor,
    ) -> None:
        for t, lookups in itertools.groupby(_lookups(route), key=lambda lookup: lookup.table):
            table = self._tables[t]
            if table.optimizer is None:
                continue
            ids, summed = self._row_gradients(route, gradients, list(lookups))
            step, dtype = int(steps[t]), vector_dtype(table.weight)
            own = ids if table.row_of is None else table.row_of[ids]
            state = [tensor[ids] for tensor in table.state]
            rows = Rows(table.weight[ids].to(dtype), summed.to(dtype), state, step)
            if table.statistics is not None and table.only_measures:
                rows.sums_of_squares = []
                rows.update(table.optimizer, hyperparameters[table.param_group])  # Only copies.
                share = torch.stack(rows.sums_of_squares, dim=1).to(self.dtype) / table.whole_dim
                table.statistics[own, : share.size(1)] = share
                continue
            if table.statistics is not None:
                rows.statistics = table.statistics[own].to(dtype)
            rows.update(table.optimizer, hyperparameters[table.param_group])
            place = table.first_row + own, table.first_column
            table.weight[ids] = round_stochastically(
                rows.w, table.weight.dtype, table.key, step, *place
            )
            for tensor, updated in zip(table.state, state, strict=True):
                tensor[ids] = updated

    def _row_gradients(
        self, route: Route, gradients: Tensor, lookups: list[Lookup]
    ) -> tuple[Tensor, Tensor]:
        """The distinct rows of one table's lookups, and the summed gradient of each."""
        rows, parts = [], []
        for lookup in lookups:
            ids, per_id = self._id_gradients(route, gradients, lookup)
            rows.append(route.rows[ids])
            parts.append(per_id if route.weights is None else per_id * route.weights[ids, None])
        distinct, index = torch.cat(rows).unique(return_inverse=True)
        summed = gradients.new_zeros(len(distinct), parts[0].size(1))
        # Replicas stay equal only if sums have one order. Each device has its own way to that.
        if summed.is_cpu:
            return distinct, summed.index_add_(0, index, torch.cat(parts))
        return distinct, summed.index_put_((index,), torch.cat(parts), accumulate=True)

    def _rows(self, lookup: Lookup, rows: Tensor) -> Tensor:
        table = self._tables[lookup.table]
        found = table.weight[rows]
        return (unpack(found, table.bits, table.dim) if table.bits else found).to(self.dtype)

    def _id_gradients(
        self, route: Route, gradients: Tensor, lookup: Lookup
    ) -> tuple[slice, Tensor]:
        ids, bag_of_id, divisors = self._spread(route, lookup)
        return ids, (self._vectors(gradients, lookup) / divisors)[bag_of_id]

    def _spread(self, route: Route, lookup: Lookup) -> tuple[slice, Tensor, Tensor | int]:
        """A lookup's run of ids, the bag of each, and what each bag's sum is divided by."""
        offsets = route.offsets[lookup.first_bag : lookup.first_bag + lookup.bags + 1]
        lengths = offsets.diff()
        divisors = lengths.clamp(min=1)[:, None] if self._tables[lookup.table].mean else 1
        return slice(int(offsets[0]), int(offsets[-1])), torch.repeat_interleave(lengths), divisors

    def _vectors(self, vectors: Tensor, lookup: Lookup) -> Tensor:
        dim = self._tables[lookup.table].dim
        return vectors.view(-1)[lookup.start :].as_strided((lookup.bags, dim), (lookup.stride, 1))


def _lookups(route: Route) -> list[Lookup]:
    return [Lookup(*fields) for fields in route.lookups.tolist()]

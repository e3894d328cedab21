"""Decide where each lookup's vectors go."""

import itertools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.faults import raise_fault, strides_fault
from jagrec.jagged.ops import offsets_from_lengths, run_positions, running_totals
from jagrec.jagged.validation import find_features
from jagrec.kernels.interface import (
    BAGS,
    FIRST_BAG,
    START,
    STRIDE,
    TABLE,
    Layout,
    Lookup,
    Route,
)
from jagrec.tables.configs import TableConfig, list_feeds

_MOST_LAYOUTS = 64


class Layouts:
    """Works out the layout for each order of keys and batch size once."""

    def __init__(self, configs: Sequence[TableConfig]) -> None:
        self.feeds = list_feeds(configs)
        self.dims = [c.embedding_dim for c in configs for _ in c.feature_names]
        self._tables = [t for t, c in enumerate(configs) for _ in c.feature_names]
        self._known: dict[tuple[object, ...], Layout] = {}

    def of(self, features: KeyedJaggedTensor, side_by_side: bool) -> Layout:
        """Vectors go `side_by_side` in a [batch, sum of dims] matrix, or lookup after lookup."""
        variable = features.variable_stride_per_key()
        sizes = tuple(features.stride_per_key()) if variable else features.stride()
        form = (tuple(features.keys()), sizes, features.lengths().shape[0], side_by_side)
        layout = self._known.get(form)
        if layout is None:
            if len(self._known) >= _MOST_LAYOUTS:
                self._known.clear()
            layout = self._known[form] = self._lay_out(features, side_by_side)
        return layout

    def _lay_out(self, features: KeyedJaggedTensor, side_by_side: bool) -> Layout:
        keys, strides = features.keys(), features.stride_per_key()
        positions = find_features(keys, self.feeds)
        raise_fault(strides_fault(keys, strides, features.lengths().numel()))
        bags = [strides[k] for k in positions]
        first_bags = running_totals(bags)
        shape: tuple[int, ...]
        if side_by_side:
            starts = running_totals(self.dims)
            shape, steps = (bags[0], starts[-1]), [starts[-1]] * len(bags)
        else:
            starts = running_totals([n * dim for n, dim in zip(bags, self.dims, strict=True)])
            shape, steps = (starts[-1],), self.dims
        lookups = list(map(Lookup, self._tables, positions, first_bags, bags, starts, steps))
        most_readers = max(Counter(positions).values())
        return Layout(
            self.feeds,
            lookups=torch.tensor(lookups, device="cpu"),
            key_bags=torch.tensor(running_totals(strides), device="cpu"),
            bags=first_bags[-1],
            most_readers=most_readers,
            even=most_readers * len(keys) == len(positions),
            shape=shape,
        )


def count_ids(route: Route) -> list[int]:
    """The number of ids of each lookup."""
    first = route.lookups[:, FIRST_BAG]
    return (route.offsets[first + route.lookups[:, BAGS]] - route.offsets[first]).tolist()


def row_by_row(tables: list[int], counts: list[int], dims: list[int], rows: Tensor) -> Route:
    """The route in which each id is a bag of its own. Lookup i has counts[i] of the `rows`."""
    starts = running_totals([count * dim for count, dim in zip(counts, dims, strict=True)])
    no_key = itertools.repeat(0)
    lookups = list(map(Lookup, tables, no_key, running_totals(counts), counts, starts, dims))
    offsets = torch.arange(len(rows) + 1, device=rows.device)
    return Route(torch.tensor(lookups, device="cpu"), rows, offsets, None, (starts[-1],))


def dense_gradients(route: Route, gradient: Tensor) -> tuple[Route, Tensor]:
    """The gradient of a route's output as one run of memory, and the route that indexes it.

    The gradients of `cat` and `sum` are strided views, which are read where they are.
    """
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    elif gradient._is_zerotensor() or gradient.is_neg():  # Their memory is not what they mean.
        gradient = gradient.new_empty(gradient.shape).copy_(gradient)
    if gradient.is_contiguous():
        return route, gradient
    if gradient.dim() == 2 and gradient.stride(0) == 0:
        gradient = gradient[0].contiguous().expand_as(gradient)
    if gradient.dim() == 1 or gradient.stride(1) != 1:
        return route, gradient.contiguous()
    (samples, width), stride = gradient.shape, gradient.stride(0)
    lookups = route.lookups.clone()
    lookups[:, STRIDE] = stride
    flat = gradient.as_strided(((samples - 1) * stride + width,), (1,))
    return route._replace(lookups=lookups), flat


def select(route: Route, chosen: list[int]) -> Route:
    """The route of only the chosen lookups, whose vectors stay where they were."""
    device, kept = route.rows.device, torch.tensor(chosen, dtype=torch.int64, device="cpu")
    bags = run_positions(route.lookups[:, BAGS], kept).to(device)
    ids = run_positions(kept.new_tensor(count_ids(route)), kept).to(device)
    lookups = route.lookups[kept]
    lookups[:, FIRST_BAG] = offsets_from_lengths(lookups[:, BAGS])[:-1]
    offsets = offsets_from_lengths(route.offsets.diff()[bags])
    weights = None if route.weights is None else route.weights[ids]
    return Route(lookups, route.rows[ids], offsets, weights, route.shape)


def split_vectors(flat: Tensor, counts: list[int], dims: list[int]) -> list[Tensor]:
    """The [count, dim] block of each lookup, from an output that has them one after another."""
    shapes = list(zip(counts, dims, strict=True))
    # Unsafe only in that autograd does not track the pieces as views. They do not overlap and
    # nothing else sees `flat`, so users may edit them in place.
    pieces = flat.unsafe_split_with_sizes([count * dim for count, dim in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def merge(parts: Sequence[tuple[Route, Tensor]]) -> tuple[Route, Tensor]:
    """One route and one flat gradient for several, so that each row is updated once."""
    if len(parts) == 1:
        return parts[0]
    lookups, offsets = [], [parts[0][0].offsets[:1]]
    bags = ids = values = 0
    for route, gradients in parts:
        shifted = route.lookups.clone()
        shifted[:, FIRST_BAG] += bags
        shifted[:, START] += values
        lookups.append(shifted)
        offsets.append(route.offsets[1:] + ids)
        bags += len(route.offsets) - 1
        ids += len(route.rows)
        values += gradients.numel()
    joined = torch.cat(lookups)
    weights = [route.weights for route, _ in parts if route.weights is not None]
    merged = Route(
        joined[joined[:, TABLE].argsort(stable=True)],
        torch.cat([route.rows for route, _ in parts]),
        torch.cat(offsets),
        torch.cat(weights) if weights else None,
        (values,),
    )
    return merged, torch.cat([gradients.view(-1) for _, gradients in parts])

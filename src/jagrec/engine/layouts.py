"""Make and rearrange routes, which say where each lookup reads its ids and writes its vectors."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from jagrec.engine.runs import starts_of, take_runs
from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.faults import raise_fault, strides_fault
from jagrec.jagged.ops import offsets_from_lengths, running_totals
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
    known_offsets,
)
from jagrec.support import torch_compat
from jagrec.support.devices import constant
from jagrec.tables.configs import TableConfig, list_table_features

_MOST_LAYOUTS = 64


class Layouts:
    """A cache of a collection's layouts, by the order of a batch's keys and its size."""

    def __init__(self, configs: Sequence[TableConfig]) -> None:
        self.table_features = list_table_features(configs)
        self.dims = [c.embedding_dim for c in configs for _ in c.feature_names]
        self.tables = [t for t, c in enumerate(configs) for _ in c.feature_names]
        self._known: dict[tuple[object, ...], Layout] = {}

    def of(self, features: KeyedJaggedTensor, side_by_side: bool) -> Layout:
        """Return the layout: `side_by_side` as [batch, sum of dims], or lookup after lookup."""
        variable = features.variable_stride_per_key()
        sizes = tuple(features.stride_per_key()) if variable else features.stride()
        form = (tuple(features.keys()), sizes, features.num_bags(), side_by_side)
        layout = self._known.get(form)
        if layout is None:
            if len(self._known) >= _MOST_LAYOUTS:
                self._known.clear()
            layout = self._known[form] = self._lay_out(features, side_by_side)
        return layout

    def _lay_out(self, features: KeyedJaggedTensor, side_by_side: bool) -> Layout:
        keys, strides = features.keys(), features.stride_per_key()
        positions = find_features(keys, self.table_features)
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
        lookups = list(map(Lookup, self.tables, positions, first_bags, bags, starts, steps))
        most_readers = max(Counter(positions).values())
        return Layout(
            self.table_features,
            lookups=torch.tensor(lookups, device="cpu"),
            key_bags=torch.tensor(running_totals(strides), device="cpu"),
            bags=first_bags[-1],
            most_readers=most_readers,
            even=most_readers * len(keys) == len(positions),
            shape=shape,
        )


def id_counts(route: Route) -> np.ndarray:
    """Return the number of ids of each lookup."""
    return np.diff(route.id_bounds(), axis=0)[0]


def make_route(
    bags: np.ndarray,
    rows: Tensor,
    lengths: Tensor | None = None,
    weights: Tensor | None = None,
    ids: np.ndarray | None = None,
) -> Route:
    """Return a route whose lookup i has the next bags[i] bags, by default of one id each.

    With `lengths`, it has ids[i] ids. `place` sets its tables, and the places of its vectors.
    """
    lookups = np.zeros((len(bags), len(Lookup._fields)), np.int64)
    lookups[:, FIRST_BAG], lookups[:, BAGS] = starts_of(bags), bags
    if lengths is None:
        offsets = torch.arange(len(rows) + 1, device=rows.device)
    else:
        offsets = offsets_from_lengths(lengths.long())
    ids = bags if lengths is None else ids
    known = None if rows.is_cpu or ids is None else known_offsets(bags, ids)
    return Route(torch.from_numpy(lookups), rows, offsets, weights, (), known)


def place(route: Route, tables: ArrayLike | None, starts: ArrayLike, strides: ArrayLike) -> Route:
    """Return the same bags, with other places for their vectors, and perhaps in other tables."""
    lookups = route.lookups.numpy().copy()
    lookups[:, START], lookups[:, STRIDE] = starts, strides
    if tables is not None:
        lookups[:, TABLE] = tables
    return route._replace(lookups=torch.from_numpy(lookups))


def row_by_row(tables: list[int], counts: list[int], dims: list[int], rows: Tensor) -> Route:
    """Return the route in which each id is a bag, and lookup i has counts[i] of the `rows`."""
    sizes = np.array(counts, np.int64) * np.array(dims, np.int64)
    route = place(make_route(np.array(counts, np.int64), rows), tables, starts_of(sizes), dims)
    return route._replace(shape=(int(sizes.sum()),))


def close_gaps(route: Route, chosen: list[int]) -> Route:
    """Return a row-by-row route in which the chosen lookups' vectors follow each other."""
    lookups, sizes = route.lookups.numpy(), np.zeros(len(route.lookups), np.int64)
    sizes[chosen] = lookups[chosen, BAGS] * lookups[chosen, STRIDE]
    return place(route, None, starts_of(sizes), lookups[:, STRIDE])


def detached(route: Route) -> Route:
    return route if route.weights is None else route._replace(weights=route.weights.detach())


def dense_gradients(route: Route, gradient: Tensor) -> tuple[Route, Tensor]:
    """Return a route that indexes the gradient of `route`'s output, and that as flat memory.

    The gradients of `cat` and `sum` are strided views, which are read where they are.
    """
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    elif not torch_compat.memory_is_its_values(gradient):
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


def select(route: Route, chosen: np.ndarray) -> Route:
    """Return the route of only the chosen lookups, whose vectors stay where they were.

    Its ids come lookup after lookup, even if `route` is a merged one.
    """
    lookups = route.lookups.numpy()
    if np.array_equal(chosen, np.arange(len(lookups))) and _has_just_these_bags(route):
        return route
    lookups, (first, end) = lookups[chosen], route.id_bounds()[:, chosen]
    lengths = take_runs(route.offsets.diff(), lookups[:, FIRST_BAG], lookups[:, BAGS])
    lookups[:, FIRST_BAG] = starts_of(lookups[:, BAGS])
    return Route(
        torch.from_numpy(lookups),
        take_runs(route.rows, first, end - first),
        offsets_from_lengths(lengths),
        None if route.weights is None else take_runs(route.weights, first, end - first),
        route.shape,
        None if route.rows.is_cpu else known_offsets(lookups[:, BAGS], end - first),
        route.is_good,
    )


def _has_just_these_bags(route: Route) -> bool:
    """Whether the bags are those of the lookups, in the lookups' order."""
    lookups = route.lookups.numpy()
    ends = lookups[:, BAGS].cumsum()
    is_in_order = np.array_equal(lookups[:, FIRST_BAG] + lookups[:, BAGS], ends)
    return is_in_order and ends[-1:].sum() == len(route.offsets) - 1


def unless_bad(route: Route, is_good: Tensor | None) -> Route:
    """Return the route with all its bags empty if the device finds `is_good` to be 0."""
    if is_good is None or is_good is route.is_good:
        return route
    is_good = is_good.to(route.offsets.device)
    return route._replace(offsets=route.offsets * is_good, is_good=is_good)


def lengths_of(route: Route) -> Tensor:
    """Return the bags' lengths. If the device has emptied them, each lookup's first has all ids."""
    lengths = route.offsets.diff()
    if route.is_good is None:
        return lengths
    firsts = route.lookups.numpy()[:, FIRST_BAG].clip(max=len(lengths) - 1)
    places, counts = constant(np.stack([firsts, id_counts(route)]), lengths.device)
    return lengths.index_add_(0, places, counts * (1 - route.is_good))


def split_sequences(route: Route, flat: Tensor) -> list[Tensor]:
    """Return the vectors of each lookup of a row-by-row route, outside of any graph."""
    counts, dims = route.lookups[:, [BAGS, STRIDE]].T.tolist()
    return [block.detach() for block in split_vectors(flat, counts, dims)]


def split_vectors(flat: Tensor, counts: list[int], dims: list[int]) -> list[Tensor]:
    """Split an output that has one lookup after another into their [count, dim] blocks."""
    shapes = list(zip(counts, dims, strict=True))
    # Unsafe only in that autograd does not track the pieces as views. They do not overlap and
    # nothing else sees `flat`, so users may edit them in place.
    pieces = flat.unsafe_split_with_sizes([count * dim for count, dim in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def merge(parts: Sequence[tuple[Route, Tensor]]) -> tuple[Route, Tensor]:
    """Join several routes and their gradients, so that each row is updated once.

    Its lookups are ordered by table, and its ids part after part. `select` puts those in order.
    """
    if len(parts) == 1:
        return parts[0]
    lookups, offsets, known = [], [], [np.zeros((2, 1), np.int64)]
    bags = ids = values = 0
    for route, gradients in parts:
        shifted = route.lookups.clone()
        shifted[:, FIRST_BAG] += bags
        shifted[:, START] += values
        lookups.append(shifted)
        offsets.append(route.offsets + ids)
        if route.known is not None:
            known.append(route.known + np.array([[bags], [ids]]))
        bags += len(route.offsets)  # Between two parts is a bag of no lookup, for any spare rows.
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
        np.hstack(known),
    )
    return merged, torch.cat([gradients.view(-1) for _, gradients in parts])

"""Lay out the buffers of a `CrossStats` encoder for numbers and lists."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.data.batching import Batcher
from jagrec.data.columns.schema import TIME
from jagrec.data.features import Features

_MOST_ITEMS, _MOST_PIECES, _PIECES, _FINE_BINS, _COARSE_BINS = 1 << 21, 1024, 16, 64, 8
_VECTOR_LENGTH, _TIME_FACTOR = 6.0, 0.25


def dense_buffers(features: Features, dense: np.ndarray) -> dict[str, Tensor]:
    """Choose how each dense feature goes in. Popularity does not, since cells have counts."""
    inputs, times = features.schema.number_inputs, features.schema.names(TIME)
    numbers = [
        i for i, (name, form) in enumerate(inputs) if form != "element" and name not in times
    ]
    of_events = list(range(features.dense.width, dense.shape[1]))
    linear = [*range(max(len(inputs) + len(features.dense.flagged), 1)), *of_events]
    spreads = dense[:, linear].std(axis=0, dtype=np.float64)
    factors = 1 / np.where(np.array(linear) < len(inputs), 1, spreads.clip(0.5))
    for i, (name, form) in enumerate(inputs):
        if form == "element":  # So that a long vector does not drown the other columns.
            factors[i] = min(_VECTOR_LENGTH / math.sqrt(inputs.count((name, form))), 1)
        elif name in times:  # A time all but names a session, which the network would memorise.
            factors[i] = _TIME_FACTOR
    curved = [*numbers, *of_events]
    count = min(max(_MOST_PIECES // max(len(curved), 1), 2), _PIECES)
    pieces, scalings = [], []
    for i in curved:
        knots = _knots(values := dense[:, i], count)[0]
        for start, end in zip(knots, knots[1:] if len(knots) > 2 else (), strict=False):
            if end - start > 1e-4:
                pieces.append(i)
                mean = ((values - start) / (end - start)).clip(0, 1).mean(dtype=np.float64)
                scalings.append([start, 1 / (end - start), mean])
    binned = [i for i in numbers if inputs[i][0] not in features.schema.ambiguous_names]
    arrays: dict[str, Any] = {
        "linear_scaling": [dense[:, linear].mean(axis=0, dtype=np.float64), factors],
        "piece_scaling": np.reshape(scalings, (-1, 3)).T,
        "fine_edges": _edges(dense[:, binned], _FINE_BINS),
        "coarse_edges": _edges(dense[:, binned], _COARSE_BINS),
    }
    places = {"linear": linear, "pieces": pieces, "binned": binned}
    return {
        name: torch.tensor(np.array(a, np.float32, order="C")) for name, a in arrays.items()
    } | {name: torch.tensor(found, dtype=torch.int64) for name, found in places.items()}


def _knots(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return values that bound `count` ranges of equal use, and the next larger value of each.

    A frequent value, such as 0, counts only as one range, so that the others get the rest.
    """
    distinct, uses = np.unique(values, return_counts=True)
    shares = np.minimum(uses, len(values) / count).cumsum()
    places = shares.searchsorted(shares[-1] * np.arange(count + 1) / count)
    places = np.unique(np.r_[0, places].clip(max=len(distinct) - 1))
    return distinct[places], distinct[(places + 1).clip(max=len(distinct) - 1)]


def _edges(numbers: np.ndarray, count: int) -> np.ndarray:
    """An edge lies between two values, so that rounding does not move one to another bin."""
    edges = np.full((numbers.shape[1], count), np.inf)
    for row, values in zip(edges, numbers.T, strict=True):
        knots, nexts = _knots(values, count)
        found = ((knots + nexts) / 2)[nexts - knots > 1e-5]
        row[: len(found)] = found
    return edges[:, : max(np.isfinite(edges).sum(axis=1).max(initial=0), 1)]


def item_buffers(
    batcher: Batcher, has_ids: bool, room: Callable[[int], int] = int
) -> dict[str, Tensor]:
    starts, count = torch.full([len(batcher.keys)], -1), 0
    for i in range(batcher.singles, batcher.singles + batcher.lists) if has_ids else ():
        starts[i], count = count, count + room(batcher.table_rows[i])
    effects = torch.zeros(min(count, _MOST_ITEMS), batcher.num_labels)
    return {"item_starts": starts, "item_effects": effects}

"""Fit the buffers of a `CrossStats` encoder: bins, crosses, and the cells' sums."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.data.batch import Batch
from jagrec.data.batching import Batcher
from jagrec.data.columns.schema import CATEGORICAL, TIME
from jagrec.data.features import Features
from jagrec.models.cross_stats import kernels as layout
from jagrec.models.cross_stats.encoder import Encoder, first_ids
from jagrec.tasks.ranking.cross_search import Cross, choose_crosses
from jagrec.tasks.ranking.samples import Samples, Sampling, Use

# These bound the time and the memory, whatever the number of rows and columns.
_COUNTED_ROWS, _SAMPLED_ROWS, _SEARCHED_ROWS = 1 << 21, 1 << 18, 1 << 15
_SAMPLED_VALUES, _BATCH_VALUES, _MOST_CELLS, _MOST_PIECES = 1 << 24, 1 << 18, 1 << 21, 1024
_PIECES, _FINE_BINS, _COARSE_BINS = 16, 64, 8
_BUCKETS_A_CELL, _VECTOR_LENGTH, _TIME_FACTOR = 1.4, 6.0, 0.25


class Statistics:
    """Makes an encoder, and knows what each training sample has added to it."""

    def __init__(self, sampling: Sampling, has_ids: bool, crosses: int, refit: bool) -> None:
        """Without `has_ids`, the ids are not table rows that stay, and get no statistics."""
        self._sampling, self._features = sampling, sampling.features
        self._ids = sampling.batcher.singles if has_ids else 0
        self._stride = math.ceil(sampling.count("train") / _COUNTED_ROWS)
        width = sampling.batcher.num_dense + len(sampling.batcher.keys)
        self._most_rows = min(_SAMPLED_ROWS, _SAMPLED_VALUES // width)
        train = self._sample("train")
        self.fitted = _dense_buffers(self._features, train.dense_features.numpy())
        self.fitted |= _cell_buffers(_grouped([]), [], len(self._features.label_means))
        self.fitted["ids"] = torch.arange(self._ids)
        numbers = len(self.fitted["linear"]) + len(self.fitted["pieces"])
        self.fitted["slopes"] = torch.zeros(numbers + 1, len(self._features.label_means))
        self.fitted |= _item_buffers(sampling.batcher, has_ids)
        codes = self._codes(train)
        groups: list[Cross] = [
            (column,) for column in range(self._ids + len(self.fitted["binned"]))
        ]
        groups += self._crosses(codes, train, crosses)
        # The held-out rows' cells get slots now, and stay empty until the refit.
        held = [self._codes(self._sample("refit"))] if refit else []
        both = torch.cat([codes, *held]).numpy()
        self.fitted |= _cell_buffers(_grouped(groups), both.T, len(self._features.label_means))
        if groups:
            self.count(encoder := Encoder(self.fitted), "train")
            self._describe_counts(encoder)

    def own(self, samples: Samples) -> Tensor:
        """Return what these training or refit samples add to each of their cells."""
        batch, features = samples.batch, self._features
        labels = batch.labels.view(len(samples.rows), len(features.label_means))
        about = zip(labels.unbind(1), features.label_means, features.label_scales, strict=True)
        labels = torch.stack([(label - mean) / scale for label, mean, scale in about], 1)
        weights = (~labels.isnan() & (samples.rows % self._stride == 0).unsqueeze(1)).float()
        if batch.weights is not None:
            weights = weights * (batch.weights / features.weight_mean).unsqueeze(1)
        return torch.cat([weights, weights * labels.nan_to_num()], 1)

    def hidden_ids(self, batch: Batch) -> Tensor | None:
        """Return which ids are new as far as the samples' events go, and so must seem new."""
        features, history = self._features, self._features.history
        if history is None or not self._ids:
            return None
        schema, dense = features.schema, batch.dense_features
        hidden = dense.new_zeros(len(dense), self._ids, dtype=torch.bool)
        for entity, name in ("user", schema.user), ("item", schema.item):
            place = features.dense.width + history.inputs.index((entity, "count", None))
            hidden[:, schema.names(CATEGORICAL).index(str(name))] = dense[:, place] == 0
        return hidden

    def count(self, encoder: Encoder, use: Use) -> None:
        """Add the rows of this use to the encoder's sums, wherever those are."""
        if not encoder.num_groups:
            return
        local, sums = Encoder(self.fitted), encoder.sums.cpu().double().numpy()
        for samples in self._batches(use, self._stride):
            slots = self.slots(local, samples.batch).numpy().ravel()
            for column, terms in enumerate(self.own(samples).numpy().T):
                np.add.at(sums[:, column], slots, terms.astype(float).repeat(local.num_groups))
        sums[0] = 0
        encoder.sums.copy_(torch.from_numpy(sums))

    def _describe_counts(self, encoder: Encoder) -> None:
        values = self._sampling.count("train") * encoder.num_groups
        counts = [
            encoder.statistics(self.slots(encoder, samples.batch), self.own(samples))[0]
            for samples in self._batches("train", math.ceil(values / _BATCH_VALUES))
        ]
        logs = torch.cat(counts).amax(2).double().log1p()
        factors = 1 / logs.std(0, correction=0).clamp(min=1)
        encoder.count_scaling.copy_(torch.stack([logs.mean(0), factors]))

    def _crosses(self, codes: Tensor, train: Batch, count: int) -> list[Cross]:
        features, numbers = self._features, len(self.fitted["binned"])
        columns = [*range(self._ids), *range(self._ids + numbers, self._ids + 2 * numbers)]
        rows = np.random.default_rng(0).permutation(len(codes))[:_SEARCHED_ROWS]
        searched = np.ascontiguousarray(codes.numpy()[rows][:, columns].T)
        labels = train.labels.view(len(codes), -1).double().numpy()[rows]
        weights = (
            np.ones(len(rows)) if train.weights is None else train.weights.double().numpy()[rows]
        )
        found: list[Cross] = []
        for i, label in enumerate(features.schema.labels):
            values, mean, scale = labels[:, i], features.label_means[i], features.label_scales[i]
            counted = weights * ~np.isnan(values) / features.weight_mean
            values = np.nan_to_num(values if label.is_binary else (values - mean) / scale)
            share = math.ceil(count / len(features.schema.labels))
            found += choose_crosses(searched, values, counted, label.is_binary, share)
        return [tuple(columns[i] for i in cross) for cross in dict.fromkeys(found)]

    def _sample(self, use: Use) -> Batch:
        count = self._sampling.count(use)
        stride = self._stride * math.ceil(count / self._stride / self._most_rows)
        return self._sampling.every(use, stride)

    def _batches(self, use: Use, stride: int) -> Iterator[Samples]:
        rows, groups = (
            np.arange(0, self._sampling.count(use), stride),
            self.fitted["groups"].size(1),
        )
        for part in np.array_split(
            rows, min(math.ceil(len(rows) * groups / _BATCH_VALUES), len(rows))
        ):
            yield self._sampling.of(use, part)

    def _ids_of(self, batch: Batch) -> Tensor:
        sparse = batch.sparse_features
        return first_ids(sparse.values(), sparse.lengths().view(len(sparse.keys()), -1), self._ids)

    def _codes(self, batch: Batch) -> Tensor:
        encoder, size = Encoder(self.fitted), max(_BATCH_VALUES // batch.dense_features.size(1), 1)
        parts = batch.dense_features.split(size), self._ids_of(batch).split(size)
        return torch.cat(list(map(encoder.codes, *parts)))

    def slots(self, encoder: Encoder, batch: Batch) -> Tensor:
        return encoder.slots_of(batch.dense_features, self._ids_of(batch))


def _dense_buffers(features: Features, dense: np.ndarray) -> dict[str, Tensor]:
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


def _item_buffers(batcher: Batcher, has_ids: bool) -> dict[str, Tensor]:
    starts, count = torch.full([len(batcher.keys)], -1), 0
    for i in range(batcher.singles, batcher.singles + batcher.lists) if has_ids else ():
        starts[i], count = count, count + batcher.table_rows[i]
    effects = torch.zeros(min(count, _MOST_CELLS), batcher.num_labels)
    return {"item_starts": starts, "item_effects": effects}


def _grouped(groups: list[Cross]) -> tuple[np.ndarray, np.ndarray]:
    """Return the encoder's `groups` and `multipliers`."""
    random, top = np.random.default_rng(0), 1 << layout.MULTIPLIER_BITS
    columns = np.zeros((layout.MOST_COLUMNS, len(groups)), np.int64)
    multipliers = np.zeros((layout.MOST_COLUMNS + 1, len(groups)), np.int64)
    for i, group in enumerate(groups):
        columns[: len(group), i] = group
        multipliers[: len(group), i] = random.integers(top // 2, top, len(group))
        multipliers[-1, i] = random.integers(1 << 40, 1 << 61)
    return columns, multipliers


def _cell_buffers(
    grouped: tuple[np.ndarray, np.ndarray], codes: Any, labels: int
) -> dict[str, Tensor]:
    """Return a table with empty sums, for the most frequent cells of `codes`, [columns, rows]."""
    (groups, multipliers), cells, uses = grouped, [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for columns, factors in zip(groups.T, multipliers.T, strict=True):
        keys = sum((codes[c] * f for c, f in zip(columns, factors, strict=False) if f), factors[-1])
        distinct, counts = np.unique(keys, return_counts=True)
        kept = np.argsort(-counts, kind="stable")[: _MOST_CELLS // groups.shape[1]]
        cells.append(distinct[kept])
        uses.append(counts[kept])
    keys = np.concatenate(cells)
    # A factor that a multiplier shared with this number would crowd its cells into few buckets.
    buckets = next(
        count
        for count in itertools.count(int(len(keys) * _BUCKETS_A_CELL) + 2)
        if (np.gcd(multipliers[:-1][multipliers[:-1] > 0], count) == 1).all()
    )
    # The one cell in a thousand that is past its bucket's window is never found. It is the rarest.
    keys = keys[np.lexsort([-np.concatenate(uses), keys % buckets])]
    starts = np.bincount(keys % buckets, minlength=buckets)
    arrays = {
        "groups": groups,
        "multipliers": multipliers,
        "count_scaling": np.zeros((2, groups.shape[1]), np.float32),
        "starts": (starts.cumsum() - starts + 1).astype(np.int32),
        "fingerprints": np.r_[-1, keys % layout.PRIME, [-1] * layout.WINDOW].astype(np.int32),
        "sums": np.zeros((len(keys) + 1, 2 * labels), np.float32),
        "effects": np.zeros((len(keys) + 1, labels), np.float32),
        "blend": np.zeros(labels, np.float32),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}

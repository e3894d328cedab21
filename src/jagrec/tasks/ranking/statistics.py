"""Count the training rows into the cells of a `CrossStats` encoder."""

import math
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from jagrec.data.batch import Batch
from jagrec.data.columns.schema import CATEGORICAL
from jagrec.data.updating.popularity import with_room
from jagrec.models.cross_stats.encoder import Encoder, first_ids
from jagrec.tasks.ranking.buffers import dense_buffers, item_buffers
from jagrec.tasks.ranking.cells import Groups, first_table, revised_table
from jagrec.tasks.ranking.cross_search import Cross, choose_crosses
from jagrec.tasks.ranking.samples import Samples, Sampling, Use

# These bound the time and the memory, whatever the number of rows and columns.
_COUNTED_ROWS, _SAMPLED_ROWS, _SEARCHED_ROWS = 1 << 21, 1 << 18, 1 << 15
_SAMPLED_VALUES, _BATCH_VALUES = 1 << 24, 1 << 18


class Statistics:
    """Has an encoder's buffers, and knows what each training sample has added to them.

    Attributes:
        stride: One row in so many is counted.
        members: Of the cells' slots. See cells.py.
    """

    fitted: dict[str, Tensor]
    members: np.ndarray

    def __init__(self, sampling: Sampling, ids: int, stride: int) -> None:
        self._sampling, self._features = sampling, sampling.features
        self._ids, self.stride = ids, stride
        width = sampling.batcher.num_dense + len(sampling.batcher.keys)
        self._most_rows = min(_SAMPLED_ROWS, _SAMPLED_VALUES // width)

    @classmethod
    def first(cls, sampling: Sampling, has_ids: bool, crosses: int, refit: bool) -> Self:
        """Without `has_ids`, the ids are not table rows that stay, and get no statistics."""
        stride, labels = (
            math.ceil(sampling.count("train") / _COUNTED_ROWS),
            sampling.batcher.num_labels,
        )
        self = cls(sampling, sampling.batcher.singles if has_ids else 0, stride)
        train = self._sample("train")
        self.fitted = dense_buffers(self._features, train.dense_features.numpy())
        self.fitted |= first_table(Groups.of([]), np.empty((0, 0), np.int64), labels)[0]
        self.fitted["ids"] = torch.arange(self._ids)
        numbers = len(self.fitted["linear"]) + len(self.fitted["pieces"])
        self.fitted["slopes"] = torch.zeros(numbers + 1, labels)
        self.fitted |= item_buffers(sampling.batcher, has_ids)
        codes = self._codes(train)
        groups: list[Cross] = [
            (column,) for column in range(self._ids + len(self.fitted["binned"]))
        ]
        groups += self._crosses(codes, train, crosses)
        table, self.members = first_table(
            Groups.of(groups), self._with_held_out(codes, refit), labels
        )
        self.fitted |= table
        if groups:
            self.count(encoder := Encoder(self.fitted), "train")
            self._describe_counts(encoder)
        return self

    @classmethod
    def carried(
        cls,
        sampling: Sampling,
        earlier: tuple[Mapping[str, Tensor], np.ndarray, int],
        freed: Mapping[int, np.ndarray],
        refit: bool,
    ) -> Self:
        """Go on from a run's buffers, members and stride, without the `freed` rows of id columns.

        The new rows have their cells, and are yet to be counted.
        """
        fitted, members, stride = earlier
        self = cls(sampling, len(fitted["ids"]), stride)
        self.fitted, self.members = {name: one.clone() for name, one in fitted.items()}, members
        if len(old := fitted["item_effects"]):
            self.fitted |= item_buffers(sampling.batcher, True, with_room)
            new, starts = self.fitted["item_effects"], fitted["item_starts"].tolist()
            for i in (i for i, start in enumerate(starts) if start >= 0):
                end = min([*(one for one in starts if one > starts[i]), len(old)])
                rows = torch.arange(min(max(end - starts[i], 0), sampling.batcher.table_rows[i]))
                places = (self.fitted["item_starts"][i] + rows) % len(new)
                is_kept = torch.from_numpy(~np.isin(rows.numpy(), freed.get(i, ())))
                new[places[is_kept]] = old[starts[i] + rows[is_kept]]
        if fitted["groups"].size(1):
            codes = self._with_held_out(self._codes(self._sample("train")), refit)
            singles = {column: rows for column, rows in freed.items() if column < self._ids}
            table, self.members = revised_table(fitted, members, codes, singles)
            self.fitted |= table
        return self

    def _with_held_out(self, codes: Tensor, refit: bool) -> np.ndarray:
        """The held-out rows' cells get slots now, and stay empty until the refit."""
        return torch.cat([codes, *([self._codes(self._sample("refit"))] if refit else [])]).numpy()

    def own(self, samples: Samples) -> Tensor:
        """Return what these training or refit samples add to each of their cells."""
        batch, features = samples.batch, self._features
        labels = batch.labels.view(len(samples.rows), len(features.label_means))
        about = zip(labels.unbind(1), features.label_means, features.label_scales, strict=True)
        labels = torch.stack([(label - mean) / scale for label, mean, scale in about], 1)
        weights = (~labels.isnan() & (samples.rows % self.stride == 0).unsqueeze(1)).float()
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
        for samples in self._batches(use, self.stride):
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
        stride = self.stride * math.ceil(count / self.stride / self._most_rows)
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

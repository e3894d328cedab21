"""Collections over nn.EmbeddingBag and nn.Embedding. They take any optimizer, and they script."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagrec.jagged.graphs import is_recorded
from jagrec.jagged.validation import checked_features, sample_bags
from jagrec.modules.collection import (
    Collection,
    Device,
    OutOfRange,
    PooledCollection,
    SequenceCollection,
    resolve_device,
)
from jagrec.tables.configs import EmbeddingBagConfig, EmbeddingConfig, pools_by_mean
from jagrec.tables.weights import weight_shapes


class EmbeddingBagCollection(PooledCollection):
    """Pools each feature's bags of ids into one vector for each sample.

    With `is_weighted`, each row is multiplied by its id's weight. An id that is no row of its
    table raises; with out_of_range="skip" it is left out of its bag, and `skipped_ids` counts it.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: Device = None,
        *,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        super().__init__(tables, is_weighted, out_of_range)
        self._means = [pools_by_mean(config) for config in self.configs]
        _create_tables(self, device)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """A [batch, sum of dims] tensor with a key for each feature, in declared order."""
        if not torch.jit.is_scripting():
            return _call(self, features)
        return self._look_up(features)

    def _look_up(self, features: KeyedJaggedTensor) -> KeyedTensor:
        tables = [module.weight for module in self.embedding_bags.values()]  # type: ignore[operator]
        samples = sample_bags(features, self._table_features)
        bags, skipped = checked_features(
            features, self._table_features, self._is_weighted, self._skips, tables[0].device
        )
        self._count_skipped(skipped)
        pooled: list[Tensor] = []
        for t, table in enumerate(tables):
            for _ in range(self._features_per_table[t]):
                pooled.append(_pool(table, bags[len(pooled)], self._means[t]))
        for i, chosen in enumerate(samples):
            pooled[i] = pooled[i].index_select(0, chosen)
        return self._keyed(torch.cat(pooled, dim=1))


class EmbeddingCollection(SequenceCollection):
    """Gives one vector for each id. With `need_indices`, each output's weights are its ids."""

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: Device = None,
        need_indices: bool = False,
        *,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        super().__init__(tables, need_indices, out_of_range)
        _create_tables(self, device)

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """For each feature, a jagged tensor of its lengths with [ids, dim] values."""
        if not torch.jit.is_scripting():
            return _call(self, features)
        return self._look_up(features)

    def _look_up(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        tables = [module.weight for module in self.embeddings.values()]  # type: ignore[operator]
        bags, skipped = checked_features(
            features, self._table_features, False, self._skips, tables[0].device
        )
        self._count_skipped(skipped)
        sequences: list[JaggedTensor] = []
        for t, table in enumerate(tables):
            for _ in range(self._features_per_table[t]):
                ids = bags[len(sequences)]
                rows, positions = _widened(table, ids.values())
                vectors = functional.embedding(positions, rows)
                sequences.append(JaggedTensor(vectors, ids.values(), ids.lengths()))
        return self._by_name(features, sequences)


def _call(collection: Any, features: KeyedJaggedTensor) -> Any:
    look_up = collection._look_up
    if collection._skips and is_recorded():
        raise TypeError(
            'a trace or an export cannot count skipped ids. Use out_of_range="raise", or '
            "torch.jit.script."
        )
    if collection._skips and torch.compiler.is_compiling():
        look_up = torch.compiler.disable(look_up)
    return collection._through_maps(look_up, features)


def _create_tables(collection: Collection, device: Device) -> None:
    place = resolve_device(device)
    shapes = weight_shapes(collection.configs)
    collection._hold([torch.zeros(shape, dtype=dtype, device=place) for shape, dtype in shapes])
    collection.reset_parameters()


def _pool(table: Tensor, bags: JaggedTensor, mean: bool) -> Tensor:
    ids, weights = bags.values(), bags.weights_or_none()
    table, ids = _widened(table, ids)
    if weights is not None:
        weights = weights.to(table.dtype)
    sums = functional.embedding_bag(
        ids, table, bags.offsets(), mode="sum", per_sample_weights=weights, include_last_offset=True
    )
    return sums / bags.lengths().clamp(min=1).unsqueeze(1) if mean else sums


def _widened(table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """For a half table, its used rows in float32, so that sums and gradients are not rounded."""
    if table.element_size() >= 4:
        return table, ids
    distinct, positions = torch.unique(ids, return_inverse=True)
    return functional.embedding(distinct, table).float(), positions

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
from jagrec.tables.configs import EmbeddingBagConfig, EmbeddingConfig
from jagrec.tables.weights import weight_shapes


class _Plain(Collection):
    def _create_tables(self, device: Device) -> None:
        place, shapes = resolve_device(device), weight_shapes(self.configs)
        self._hold([torch.zeros(shape, dtype=dtype, device=place) for shape, dtype in shapes])
        self.reset_parameters()

    def _eager_forward(self, features: KeyedJaggedTensor) -> Any:
        if self.skips_ids and not self._is_traced(features):
            if is_recorded():
                raise TypeError(
                    'a trace or an export cannot count skipped ids. Use out_of_range="raise", or '
                    "torch.jit.script."
                )
            if torch.compiler.is_compiling():
                return torch.compiler.disable(self._eager_forward)(features)
        return super()._eager_forward(features)

    def _checked_bags(
        self, features: KeyedJaggedTensor, device: torch.device
    ) -> list[JaggedTensor]:
        bags, skipped = checked_features(
            features, self.table_features, self._is_weighted, self.skips_ids, device
        )
        for i, count in enumerate(skipped):
            if count > 0:
                self._skipped[i] += count
        return bags


class EmbeddingBagCollection(PooledCollection, _Plain):
    """Embedding tables that pool each feature's bag of ids into one vector for each sample.

    Args:
        tables: The tables, and the features that read each.
        is_weighted: Whether each row is multiplied by its id's weight.
        device: Where the tables are. On "meta" they take no memory until fused or sharded.
        out_of_range: What happens to an id that is no row of its table. With "skip" it is left out
            of its bag, and `skipped_ids` counts it.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: Device = None,
        *,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        super().__init__(tables, out_of_range, is_weighted)
        self._create_tables(device)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Return a [batch, sum of dims] tensor with a key for each feature, in declared order."""
        if not torch.jit.is_scripting():
            return self._eager_forward(features)
        return self._look_up(features)

    def _look_up(self, features: KeyedJaggedTensor) -> KeyedTensor:
        tables = [module.weight for module in self.embedding_bags.values()]  # type: ignore[operator]
        samples = sample_bags(features, self.table_features)
        bags = self._checked_bags(features, tables[0].device)
        pooled: list[Tensor] = []
        for t, table in enumerate(tables):
            for _ in range(self._features_per_table[t]):
                pooled.append(_pool(table, bags[len(pooled)], self._means[t]))
        for i, chosen in enumerate(samples):
            pooled[i] = pooled[i].index_select(0, chosen)
        return self._keyed(torch.cat(pooled, dim=1))


class EmbeddingCollection(SequenceCollection, _Plain):
    """Embedding tables that give one vector for each id, as sequence models need.

    With `need_indices`, each output's weights are its ids. The other arguments are those of
    EmbeddingBagCollection.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: Device = None,
        need_indices: bool = False,
        *,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        super().__init__(tables, out_of_range, need_indices=need_indices)
        self._create_tables(device)

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """Return, for each feature, a jagged tensor of its lengths with [ids, dim] values."""
        if not torch.jit.is_scripting():
            return self._eager_forward(features)
        return self._look_up(features)

    def _look_up(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        tables = [module.weight for module in self.embeddings.values()]  # type: ignore[operator]
        bags = self._checked_bags(features, tables[0].device)
        sequences: list[JaggedTensor] = []
        for t, table in enumerate(tables):
            for _ in range(self._features_per_table[t]):
                ids = bags[len(sequences)]
                rows, positions = _widened(table, ids.values())
                vectors = functional.embedding(positions, rows)
                sequences.append(JaggedTensor(vectors, ids.values(), ids.lengths()))
        return self._by_name(features, sequences)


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
    """Return a half table's used rows in float32, so that sums and gradients are not rounded."""
    if table.element_size() >= 4:
        return table, ids
    distinct, positions = torch.unique(ids, return_inverse=True)
    return functional.embedding(distinct, table).float(), positions

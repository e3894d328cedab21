"""Retrieval by the dot product of a query's vector and a candidate's (Yi et al., 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from jagrec.jagged import KeyedJaggedTensor
from jagrec.modules.collection import Device, PooledCollection
from jagrec.modules.mlp import MLP

_FEWEST_COUNTERS, _MOST_COUNTERS = 1 << 16, 1 << 24


class _RecentCounts:
    """How often each candidate was in this process's recent training batches.

    It is no buffer, since each rank draws negatives from its own batches. The counts halve at
    regular intervals (eras), to follow changes of taste. A count decays lazily, when it is used,
    since a branch on the step's number would make torch.compile compile again.
    """

    def __init__(self, tables: PooledCollection) -> None:
        rows = max(table.num_embeddings for table in tables.embedding_bag_configs())
        self._size = min(max(4 * rows, _FEWEST_COUNTERS), _MOST_COUNTERS) + 1
        # The counts, the era of each, and the number of ids so far. Only training makes them.
        self._state: tuple[Tensor, Tensor, Tensor] | None = None

    def of(self, ids: Tensor) -> Tensor:
        if self._state is None:
            return torch.zeros_like(ids, dtype=torch.float32)
        counts, eras, seen = self._state
        slots = ids.to(counts.device, torch.int64) % self._size
        return (counts[slots] * 0.5 ** (self._era(seen) - eras[slots]).float()).to(ids.device)

    def add(self, ids: Tensor) -> None:
        slots = ids.long() % self._size
        if self._state is None or self._state[0].device != ids.device:
            counts, eras, seen = self._state or (
                slots.new_zeros(self._size, dtype=torch.float32),
                slots.new_zeros(self._size, dtype=torch.int32),
                slots.new_zeros(()),
            )
            self._state = counts.to(ids.device), eras.to(ids.device), seen.to(ids.device)
        counts, eras, seen = self._state
        counts[slots] = self.of(ids)
        eras[slots] = self._era(seen)
        counts.index_add_(0, slots, counts.new_ones(len(ids)))
        seen.add_(len(ids))

    def _era(self, seen: Tensor) -> Tensor:
        return (seen // (4 * self._size)).int()


class _Tower(nn.Module):
    def __init__(self, tables: PooledCollection, sizes: Sequence[int], device: Device) -> None:
        super().__init__()
        self.embedding_bag_collection = tables
        self.mlp = MLP(sum(tables.output_dims), sizes, device=device, activation_on_last=False)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        pooled = self.embedding_bag_collection(features).values()
        return functional.normalize(self.mlp(pooled), dim=1)


class TwoTower(nn.Module):
    """Each tower is a collection and an MLP, and gives unit vectors of `layer_sizes[-1]` values.

    `query_tower(features)` and `candidate_tower(features)` each need only their own features.
    """

    def __init__(
        self,
        query_collection: PooledCollection,
        candidate_collection: PooledCollection,
        layer_sizes: Sequence[int],
        temperature: float = 0.1,
        device: Device = None,
    ) -> None:
        super().__init__()
        if not layer_sizes:
            raise ValueError("layer_sizes is empty. Its last entry is the size of the vectors.")
        if not temperature > 0:
            raise ValueError(f"temperature is {temperature}. Use a number above 0.")
        self.query_tower = _Tower(query_collection, layer_sizes, device)
        self.candidate_tower = _Tower(candidate_collection, layer_sizes, device)
        self.temperature = float(temperature)
        self._counts = _RecentCounts(candidate_collection)

    def forward(self, features: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        """The queries' vectors and the candidates', each [batch, layer_sizes[-1]]."""
        return self.query_tower(features), self.candidate_tower(features)

    def loss(
        self, features: KeyedJaggedTensor, ids: Tensor, probabilities: Tensor | None = None
    ) -> Tensor:
        """Softmax cross-entropy, with the batch's other candidates as each query's negatives.

        `ids` [batch] names the candidates, so that a query's own is never its negative.
        Each logit is lowered by the log of its candidate's probability of being drawn, or popular
        ones would be held down for being negatives so often. `probabilities` [batch] gives those.
        By default they are counted in the training batches so far.
        """
        queries, candidates = self(features)
        for name, given in ("ids", ids), ("probabilities", probabilities):
            if given is not None and given.shape != queries.shape[:1]:
                raise ValueError(f"{name} has shape {list(given.shape)}, not [{len(queries)}].")
        is_same = ids.unsqueeze(1) == ids
        if probabilities is None:  # Counts will do, since a softmax ignores a common factor.
            probabilities = self._counts.of(ids) + is_same.sum(1)
            if self.training and torch.is_grad_enabled():
                self._counts.add(ids)
        elif not (probabilities > 0).all():
            raise ValueError("a candidate that occurs has a probability above 0.")
        logits = queries @ candidates.T / self.temperature - probabilities.log()
        is_repeat = is_same.fill_diagonal_(False)
        own = torch.arange(len(ids), device=logits.device)
        total = functional.cross_entropy(
            logits.masked_fill(is_repeat, -torch.inf), own, reduction="sum"
        )
        return total / max(len(ids), 1)

"""Retrieval by the dot product of a query's vector and a candidate's (Yi et al., 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from jagrec.jagged import KeyedJaggedTensor
from jagrec.modules.collection import Device, PooledCollection
from jagrec.modules.mlp import MLP


class _Tower(nn.Module):
    def __init__(self, tables: PooledCollection, sizes: Sequence[int], device: Device) -> None:
        super().__init__()
        self.embedding_bag_collection = tables
        self.mlp = MLP(sum(tables._dims), sizes, device=device, activation_on_last=False)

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

    def forward(self, features: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        """The queries' vectors and the candidates', each [batch, layer_sizes[-1]]."""
        return self.query_tower(features), self.candidate_tower(features)

    def loss(
        self, features: KeyedJaggedTensor, ids: Tensor, probabilities: Tensor | None = None
    ) -> Tensor:
        """Softmax cross-entropy, with the batch's other candidates as each query's negatives.

        `ids` [batch] names the candidates, so that a query's own is never its negative.
        `probabilities` [batch] says how often each occurs in the data. Without it, popular
        candidates are held down for being negatives so often.
        """
        queries, candidates = self(features)
        for name, given in ("ids", ids), ("probabilities", probabilities):
            if given is not None and given.shape != queries.shape[:1]:
                raise ValueError(f"{name} has shape {list(given.shape)}, not [{len(queries)}].")
        logits = queries @ candidates.T / self.temperature
        if probabilities is not None:
            if not (probabilities > 0).all():
                raise ValueError("a candidate that occurs has a probability above 0.")
            logits = logits - probabilities.log()
        is_repeat = (ids.unsqueeze(1) == ids).fill_diagonal_(False)
        own = torch.arange(len(ids), device=logits.device)
        total = functional.cross_entropy(
            logits.masked_fill(is_repeat, -torch.inf), own, reduction="sum"
        )
        return total / max(len(ids), 1)

"""`CrossStats`: an MLP, or a mixture of them for several labels, over statistics and vectors."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jagrec.data.history import LIST_LENGTH
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor
from jagrec.models.cross_stats.encoder import Encoder, first_ids
from jagrec.models.cross_stats.kernels import PRIME
from jagrec.models.features import FeatureSpec
from jagrec.modules.mlp import MLP
from jagrec.modules.plain import EmbeddingBagCollection, EmbeddingCollection
from jagrec.tables.configs import EmbeddingConfig

_MASKS, _MOST_EXPERTS = 251, 4


class Training(NamedTuple):
    """What the network needs of training samples beside their features."""

    own: Tensor  # See Encoder.forward.
    hidden_ids: Tensor | None  # [batch, ids] bool: those to take for new ones.
    masks: tuple[Tensor, ...]  # Of dropout: for the inputs, and for each hidden layer.


class HistoryAttention(nn.Module):
    """Pools the latest items of a history, weighted by how well each fits a query."""

    def __init__(self, query_width: int, dim: int) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, dim)
        self.position_bias = nn.Parameter(torch.zeros(LIST_LENGTH))

    def forward(self, context: Tensor, vectors: Tensor, lengths: Tensor) -> Tensor:
        """Return [batch, 3 * dim], from the vectors of all histories end to end."""
        query, back = self.query(context), torch.arange(LIST_LENGTH, device=lengths.device)
        is_real = (back < lengths.unsqueeze(1)).long()
        places = (lengths.long().cumsum(0).unsqueeze(1) - back) * is_real
        padded = torch.cat([vectors.new_zeros(1, query.size(1)), vectors.float()])
        items = padded.index_select(0, places.flatten()).unflatten(0, (-1, LIST_LENGTH))
        scores = (items * query.unsqueeze(1)).sum(2) + self.position_bias
        # The 1 lets a history in which nothing fits say little.
        weights = scores.clamp(max=20).exp() * is_real
        weights = weights / (1 + weights.sum(1, keepdim=True))
        attended = (items * weights.unsqueeze(2)).sum(1)
        mean = items.sum(1) / is_real.sum(1, keepdim=True).clamp(min=1)
        return torch.cat([attended, attended * query, mean * query], 1)


class CrossStats(nn.Module):
    """Returns [batch, labels]. With several labels, the first layer is gated experts (MMoE)."""

    def __init__(self, features: FeatureSpec) -> None:
        super().__init__()
        config, labels, tables = features.config, features.num_labels, features.tables()
        self.encoder, self._dim, self._keys = Encoder(features.fitted), config.dim, len(tables)
        pooled = [table for table in tables if table.name not in features.histories]
        self.tables = EmbeddingBagCollection(pooled, device="meta") if pooled else None
        self._pooled, context = len(pooled), self.encoder.width + len(pooled) * config.dim
        self._history_keys = list(features.histories)
        if features.histories:
            shared = ["name", "num_embeddings", "embedding_dim", "data_type"]
            shared += ["weight_init_min", "weight_init_max"]
            histories = [
                EmbeddingConfig(**{name: getattr(table, name) for name in shared})
                for table in tables
                if table.name in features.histories
            ]
            self.histories = EmbeddingCollection(histories, device="meta")
        self.attention = nn.ModuleList(
            HistoryAttention(context, config.dim) for _ in features.histories
        )
        width, sizes = context + 3 * config.dim * len(features.histories), config.layers_on_top
        self._experts = 1 if labels == 1 else min(labels + 1, _MOST_EXPERTS)
        self.experts = MLP(width, [self._experts * sizes[0]])
        self.gates = nn.Linear(width, labels * self._experts) if labels > 1 else None
        self.towers = nn.ModuleList(
            nn.ModuleList(MLP(a, [b]) for a, b in itertools.pairwise(sizes)) for _ in range(labels)
        )
        self.heads = nn.ModuleList(nn.Linear(sizes[-1], 1, bias=False) for _ in range(labels))
        self.skip = nn.Linear(width, labels)
        nn.init.zeros_(self.skip.weight)
        for head in self.heads.parameters():
            nn.init.normal_(head, std=0.01)
        rate = config.dropout or 0.0
        hidden = [self._experts * sizes[0], *sizes[1:]]
        self._dropouts = [(width, rate / 2), *((size, rate) for size in hidden)] if rate else []

    def forward(
        self, dense: Tensor, sparse: KeyedJaggedTensor, training: Training | None = None
    ) -> Tensor:
        deep, linear = self.members(dense, sparse, training)
        return deep if linear is None else deep + (linear - deep) * self.encoder.blend

    def members(
        self, dense: Tensor, sparse: KeyedJaggedTensor, training: Training | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the outputs of the network, which trains alone; and those of the linear model."""
        own, hidden_ids, masks = training or (None, None, ())
        lengths = sparse.lengths().view(self._keys, dense.size(0))
        ids = first_ids(sparse.values(), lengths, self.encoder.num_ids)
        ids = ids if hidden_ids is None else ids.masked_fill(hidden_ids, -1)
        inputs, trust, linear = self.encoder(dense, ids, own)
        if linear is not None and self.encoder.num_items:
            linear = linear + self.encoder.list_effects(sparse.values(), lengths)
        if self.tables is not None:
            vectors = self.tables(sparse).values().float().unflatten(1, (self._pooled, self._dim))
            trust = nn.functional.pad(trust, (0, self._pooled - self.encoder.num_ids), value=1.0)
            inputs = torch.cat([inputs, (vectors * trust.unsqueeze(2)).flatten(1)], 1)
        if self._history_keys:
            found: dict[str, JaggedTensor] = self.histories(sparse)
            pairs = zip(self.attention, self._history_keys, strict=True)
            attended = [
                one(inputs, found[key].values(), found[key].lengths()) for one, key in pairs
            ]
            inputs = torch.cat([inputs, *attended], 1)
        inputs = inputs * masks[0] if masks else inputs
        hidden = self.experts(inputs)
        hidden = hidden * masks[1] if masks else hidden
        mixed = [hidden]
        if self.gates is not None:
            gates = self.gates(inputs).unflatten(1, (-1, self._experts)).softmax(2)
            mixed = list((gates @ hidden.unflatten(1, (self._experts, -1))).unbind(1))
        outputs = []
        for hidden, tower, head in zip(mixed, self.towers, self.heads, strict=True):
            for depth, layer in enumerate(tower.children(), 2):
                hidden = layer(hidden) * masks[depth] if masks else layer(hidden)
            outputs.append(head(hidden))
        return torch.cat(outputs, 1) + self.skip(inputs), linear

    def masks_for(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Draw a step's dropout. It follows the samples' rows, so it is the same on any ranks."""
        draws = torch.randint(1, PRIME, (2, len(self._dropouts), 1), device="cpu")
        factors, summands = draws.to(rows.device, non_blocking=True)
        choices = (rows % PRIME * factors + summands) % PRIME % _MASKS
        return tuple(
            _masks(*dropout, layer, rows.device).index_select(0, choice)
            for layer, (dropout, choice) in enumerate(zip(self._dropouts, choices, strict=True))
        )


@functools.lru_cache(16)
def _masks(width: int, rate: float, seed: int, device: torch.device) -> Tensor:
    """Picking among fixed masks is quicker than drawing new ones. Each unit is dropped as often."""
    noise = torch.rand(_MASKS, width, generator=torch.Generator().manual_seed(seed), device="cpu")
    kept = (noise.argsort(dim=0, stable=True) >= min(rate * _MASKS, _MASKS - 1)).float()
    return (kept / kept.mean(0)).to(device)

"""Next-item models: SASRec (Kang and McAuley, 2018) and BERT4Rec (Sun et al., 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, ops
from jagrec.modules.attention import SequenceEncoder
from jagrec.modules.collection import SequenceCollection
from jagrec.modules.leaves import Leaf


class _NextItem(Leaf):
    """An item's score is the dot product of its row with what the model makes of a history."""

    def __init__(self, items: SequenceCollection, max_len: int) -> None:
        super().__init__()
        if not isinstance(items, SequenceCollection) or len(items.output_keys) != 1:
            raise ValueError("the model takes an EmbeddingCollection of one table and one feature.")
        if items.skips_ids:
            raise ValueError('a history cannot have gaps. Use out_of_range="raise".')
        if max_len < 2:
            raise ValueError(f"max_len is {max_len}. Use an integer from 2 up.")
        self.embedding_collection, self.max_len, self._key = items, max_len, items.output_keys[0]

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        """Histories, oldest item first -> [batch, dim], with which to score the next item."""
        if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript skips only this form.
            if self._is_traced(features):
                return self._recorded(features)
        states, lengths = self._states(features)
        last = torch.where(lengths > 0, lengths.cumsum(0), 0)
        return functional.pad(states, [0, 0, 1, 0]).index_select(0, last)

    @torch.jit.export
    def item_vectors(self, ids: Tensor) -> Tensor:
        """[items] -> [items, dim]."""
        batch = KeyedJaggedTensor([self._key], ids, lengths=torch.ones_like(ids))
        return self.embedding_collection(batch)[self._key].values()

    def _states(self, features: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _latest(self, features: KeyedJaggedTensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """The ids, vectors and lengths of the ends of the histories."""
        if features.inverse_indices_or_none() is not None:
            raise ValueError("the model takes a history for each sample, and no inverse indices.")
        history: JaggedTensor = features.unsync()[self._key]
        ids, lengths = history.values(), history.lengths().long()
        cut = (lengths - most).repeat_interleave(lengths, output_size=ids.size(0))
        ids, lengths = (
            ids[ops.positions_in_rows(lengths, ids.size(0)) >= cut],
            lengths.clamp(max=most),
        )
        batch = KeyedJaggedTensor([self._key], ids, lengths=lengths)
        return ids, self.embedding_collection(batch)[self._key].values(), lengths

    def _softmax_loss(self, states: Tensor, ids: Tensor, rows: Tensor, negatives: Tensor) -> Tensor:
        if negatives.dim() != 1 or not len(negatives):
            raise ValueError(f"negatives has shape {list(negatives.shape)}. Give a list of ids.")
        right = (states * rows).sum(1)
        wrong = states @ self.item_vectors(negatives).T
        wrong = wrong.masked_fill_(ids.unsqueeze(1) == negatives, torch.finfo(wrong.dtype).min)
        losses = -torch.cat([right.unsqueeze(1), wrong], 1).log_softmax(1)[:, 0]
        return losses.sum() / max(len(losses), 1)


class SASRec(_NextItem):
    """A causal transformer over the last `max_len` items. An empty history gives zeros.

    `embedding_collection` has one table, with one feature. It may be plain, fused or sharded.
    """

    def __init__(
        self,
        embedding_collection: SequenceCollection,
        max_len: int = 50,
        num_layers: int = 2,
        num_heads: int = 2,
        dropout: float = 0.5,
    ) -> None:
        super().__init__(embedding_collection, max_len)
        dim = embedding_collection.embedding_dim()
        self.encoder = SequenceEncoder(dim, max_len, num_layers, num_heads, dropout, True)

    def loss(self, features: KeyedJaggedTensor, negatives: Tensor) -> Tensor:
        """Softmax cross-entropy of each item against the ids `negatives`, given those before it."""
        ids, vectors, lengths = self._latest(features, self.max_len + 1)
        has_earlier = ops.positions_in_rows(lengths, len(ids)) > 0
        states = self.encoder(vectors[has_earlier.roll(-1)], (lengths - 1).clamp(min=0))
        return self._softmax_loss(states, ids[has_earlier], vectors[has_earlier], negatives)

    def _states(self, features: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        _, vectors, lengths = self._latest(features, self.max_len)
        return self.encoder(vectors, lengths), lengths


class BERT4Rec(_NextItem):
    """A transformer that fills in masked items. To predict, a mask follows the history.

    It takes a collection as SASRec does. The mask is a dense parameter, and needs no row.
    """

    def __init__(
        self,
        embedding_collection: SequenceCollection,
        max_len: int = 50,
        num_layers: int = 2,
        num_heads: int = 2,
        dropout: float = 0.2,
        mask_probability: float = 0.4,
    ) -> None:
        super().__init__(embedding_collection, max_len)
        if not 0 < mask_probability < 1:
            raise ValueError(f"mask_probability is {mask_probability}. Use one between 0 and 1.")
        dim, self.mask_probability = embedding_collection.embedding_dim(), mask_probability
        self.encoder = SequenceEncoder(dim, max_len, num_layers, num_heads, dropout, False)
        self.mask = nn.Parameter(torch.empty(dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.mask, std=0.02)

    def loss(self, features: KeyedJaggedTensor, negatives: Tensor) -> Tensor:
        """Softmax cross-entropy of randomly masked items against the ids `negatives`."""
        ids, vectors, lengths = self._latest(features, self.max_len)
        masked = torch.rand(len(ids), device=ids.device) < self.mask_probability
        states = self.encoder(torch.where(masked.unsqueeze(1), self.mask, vectors), lengths)
        return self._softmax_loss(states[masked], ids[masked], vectors[masked], negatives)

    def _states(self, features: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        _, vectors, lengths = self._latest(features, self.max_len - 1)
        count = vectors.size(0)
        places = torch.repeat_interleave(lengths, output_size=count)
        places = places + torch.arange(count, device=places.device)
        tokens = self.mask.repeat(count + lengths.size(0), 1).index_copy(0, places, vectors)
        return self.encoder(tokens, lengths + 1), lengths + 1

"""The network of retrieval: a vector for each item, and an encoder from a history to a query."""

from typing import Any

from torch import Tensor, nn

from jagrec.jagged import KeyedJaggedTensor, ops
from jagrec.models.config import ModelConfig
from jagrec.modules.attention import Encoder, HSTUEncoder, MeanEncoder, SequenceEncoder
from jagrec.modules.plain import EmbeddingBagCollection, EmbeddingCollection
from jagrec.tables.configs import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType

_INITIAL_RANGE = 0.03


class Retriever(nn.Module):
    """An item's score for a history is the dot product of its vector with the history's query.

    Args:
        rows: Of the table of items. With an id map it may have fewer than there are items.
        bounds: Item i has the feature tokens[bounds[i]:bounds[i + 1]].
    """

    bounds: Tensor
    tokens: Tensor

    def __init__(
        self,
        config: ModelConfig,
        encoder: Encoder,
        rows: int,
        bounds: Tensor,
        tokens: Tensor,
        num_tokens: int,
    ) -> None:
        super().__init__()
        self.encoder, dim = encoder, config.dim
        options: dict[str, Any] = {
            "data_type": DataType[config.table_dtype.upper()],
            "weight_init_min": -_INITIAL_RANGE,
            "weight_init_max": _INITIAL_RANGE,
        }
        self.items = EmbeddingCollection(
            [EmbeddingConfig(rows, dim, "item", **options)], device="meta"
        )
        self.features = None
        if num_tokens:
            table = EmbeddingBagConfig(
                num_tokens, dim, "features", pooling=PoolingType.MEAN, **options
            )
            self.features = EmbeddingBagCollection([table], device="meta")
        self.register_buffer("bounds", bounds, persistent=False)
        self.register_buffer("tokens", tokens, persistent=False)

    def item_vectors(self, items: Tensor, uses_id: Tensor | None = None) -> Tensor:
        """[items] -> [items, dim]. Where `uses_id` is false, a vector comes from features alone."""
        batch = KeyedJaggedTensor(["item"], items, lengths=items.new_full([1], len(items)))
        vectors = self.items(batch)["item"].values()
        if self.features is not None:
            starts, lengths = self.bounds[items], self.bounds[items + 1] - self.bounds[items]
            places = starts.repeat_interleave(lengths)
            tokens = self.tokens[places + ops.positions_in_rows(lengths, len(places))]
            if uses_id is not None:
                vectors = vectors * (uses_id | (lengths == 0)).unsqueeze(1)
            batch = KeyedJaggedTensor(["features"], tokens, lengths=lengths)
            vectors = vectors + self.features(batch).values()
        return vectors

    def forward(
        self,
        vectors: Tensor,
        lengths: Tensor,
        times: Tensor | None = None,
        keys: Tensor | None = None,
        only_last: bool = False,
    ) -> Tensor:
        """The vectors of histories' items -> the query after each. See `Encoder.forward`."""
        return self.encoder(vectors, lengths, times, keys, only_last)


def build_encoder(config: ModelConfig) -> Encoder:
    assert config.max_len is not None
    assert config.dropout is not None
    if config.model == "two_tower":
        return MeanEncoder(config.dim, config.max_len, config.dropout)
    sizes = config.dim, config.max_len, config.layers or 1, config.heads or 1, config.dropout
    return HSTUEncoder(*sizes) if config.model == "hstu" else SequenceEncoder(*sizes, True)

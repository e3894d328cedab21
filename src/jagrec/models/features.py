"""What a model factory is told about the data."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from jagrec.models.config import DEFAULT_MODEL, ModelConfig, is_users_own
from jagrec.modules.plain import EmbeddingBagCollection
from jagrec.tables.configs import DataType, EmbeddingBagConfig, PoolingType

# Small initial rows let an id that was seen only a few times say little.
_INITIAL_RANGE = 0.01


@dataclass(frozen=True)
class FeatureSpec:
    """The inputs of a ranking model: the argument of a factory, as in `make_model(features)`.

    The model is called as `model(dense_features, sparse_features)`, with a float tensor of
    [batch, num_dense] and a KeyedJaggedTensor. It returns [batch] or [batch, 1] logits; or for a
    regression, the standardised label.
    """

    num_dense: int
    """The width of the dense features."""
    num_embeddings: Mapping[str, int]
    """For each key of the sparse features, in order, the rows that its table needs."""
    multi_valued: Collection[str]
    """The keys whose bags are lists of any length. Each other bag has one id."""
    config: ModelConfig
    """The run's settings for the model, such as `embedding_dim` and `top_layers`."""
    histories: Collection[str] = ()
    """Those of `multi_valued` that are a user's earlier items, oldest first."""
    num_labels: int = 1
    """With several, the model returns [batch, labels]."""
    fitted: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    """What the default model has fitted to the data before training. Others get nothing."""

    def tables(self, embedding_dim: int | None = None) -> list[EmbeddingBagConfig]:
        """Return a table for each key, by default of the dimension `config.embedding_dim`.

        A list is pooled by its mean, so that a long one does not drown the other features.
        """
        # The published recipes keep TorchRec's initial range.
        model = self.config.model
        starts_small = (
            self.config.start == "additive" or model == DEFAULT_MODEL or is_users_own(model)
        )
        return [
            EmbeddingBagConfig(
                name=key,
                num_embeddings=rows,
                embedding_dim=embedding_dim or self.config.dim,
                data_type=DataType[self.config.table_dtype.upper()],
                weight_init_min=-_INITIAL_RANGE if starts_small else None,
                weight_init_max=_INITIAL_RANGE if starts_small else None,
                pooling=PoolingType.MEAN if key in self.multi_valued else PoolingType.SUM,
            )
            for key, rows in self.num_embeddings.items()
        ]

    def embedding_bags(self, embedding_dim: int | None = None) -> EmbeddingBagCollection:
        """Return a collection of `tables()`, on the meta device until it is sharded or loaded."""
        return EmbeddingBagCollection(self.tables(embedding_dim), device="meta")


Factory = Callable[[FeatureSpec], nn.Module]

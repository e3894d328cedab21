"""DeepFM (Guo et al., 2017), in TorchRec's simple form."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.jagged import KeyedJaggedTensor, KeyedTensor
from jagrec.models import dlrm
from jagrec.models.features import FeatureSpec
from jagrec.modules.collection import PooledCollection
from jagrec.modules.deepfm import DeepFM, FactorizationMachine
from jagrec.modules.mlp import ReluStack


class SparseArch(nn.Module):
    def __init__(self, embedding_bag_collection: PooledCollection) -> None:
        super().__init__()
        self.embedding_bag_collection = embedding_bag_collection

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        return self.embedding_bag_collection(features)


class DenseArch(nn.Module):
    """[batch, in_features] -> [batch, embedding_dim]."""

    def __init__(self, in_features: int, hidden_layer_size: int, embedding_dim: int) -> None:
        super().__init__()
        self.model = ReluStack.of([in_features, hidden_layer_size, embedding_dim])

    def forward(self, features: Tensor) -> Tensor:
        return self.model(features)


class _Interaction(nn.Module):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.deep_fm, self.fm = DeepFM(ReluStack.of(sizes)), FactorizationMachine()

    def _of(self, vectors: list[Tensor]) -> Tensor:
        return torch.cat([vectors[0], self.deep_fm(vectors), self.fm(vectors)], 1)


class FMInteractionArch(_Interaction):
    """The dense vector, then the deep half's `deep_fm_dimension` values, then the machine's one."""

    def __init__(
        self, fm_in_features: int, sparse_feature_names: Sequence[str], deep_fm_dimension: int
    ) -> None:
        super().__init__([fm_in_features, deep_fm_dimension])
        self.sparse_feature_names = list(sparse_feature_names)

    def forward(self, dense_features: Tensor, sparse_features: KeyedTensor) -> Tensor:
        if len(self.sparse_feature_names) == 0:
            return dense_features
        vectors = [sparse_features[name] for name in self.sparse_feature_names]
        return self._of([dense_features] + vectors)  # noqa: RUF005, for TorchScript.


class OverArch(nn.Module):
    """[batch, in_features] -> probabilities, [batch, 1]."""

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Linear(in_features, 1), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        return self.model(features)


class SimpleDeepFMNN(nn.Module):
    """Takes a plain or fused collection whose tables have one dimension."""

    def __init__(
        self,
        num_dense_features: int,
        embedding_bag_collection: PooledCollection,
        hidden_layer_size: int,
        deep_fm_dimension: int,
    ) -> None:
        super().__init__()
        shape = dlrm.SparseArch(embedding_bag_collection)
        width, names = (shape.F + 1) * shape.D, shape.sparse_feature_names
        self.sparse_arch = SparseArch(embedding_bag_collection)
        self.dense_arch = DenseArch(num_dense_features, hidden_layer_size, shape.D)
        self.inter_arch = FMInteractionArch(width, names, deep_fm_dimension)
        self.over_arch = OverArch(shape.D + deep_fm_dimension + 1)

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        """Probabilities, [batch, 1]."""
        dense, sparse = self.dense_arch(dense_features), self.sparse_arch(sparse_features)
        return self.over_arch(self.inter_arch(dense, sparse))


class _StackedInteraction(_Interaction):
    def forward(self, dense_features: Tensor, sparse_features: Tensor) -> Tensor:
        return self._of([dense_features, sparse_features])


class DeepFMLogits(dlrm.DLRM):
    """SimpleDeepFMNN with MLPs of any depth, which returns logits."""

    def __init__(
        self, tables: PooledCollection, dense_sizes: Sequence[int], deep_sizes: Sequence[int]
    ) -> None:
        nn.Module.__init__(self)
        self.sparse_arch = dlrm.SparseArch(tables)
        count, dim = self.sparse_arch.F, self.sparse_arch.D
        self.dense_arch = _as_model(ReluStack.of(dense_sizes))
        self.inter_arch = _StackedInteraction([(count + 1) * dim, *deep_sizes])
        self.over_arch = _as_model(nn.Sequential(nn.Linear(dim + deep_sizes[-1] + 1, 1)))


def _as_model(layers: nn.Module) -> Any:
    """Wrap the layers so that their weights have SimpleDeepFMNN's keys."""
    return nn.Sequential(OrderedDict(model=layers))


def build_deepfm(features: FeatureSpec) -> DeepFMLogits:
    config = features.config
    dense_sizes = [features.num_dense, *config.layers_at_bottom, config.dim]
    return DeepFMLogits(features.embedding_bags(), dense_sizes, config.layers_on_top)

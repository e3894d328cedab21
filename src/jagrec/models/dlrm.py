"""DLRM (Naumov et al., 2019): embeddings and a dense MLP, their dot products, and a top MLP."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jagrec.data.batch import Batch
from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.faults import JaggedError
from jagrec.models.features import FeatureSpec
from jagrec.modules.collection import Device, PooledCollection, resolve_device
from jagrec.modules.crossnet import LowRankCrossNet
from jagrec.modules.interaction import dot_interaction, stacked
from jagrec.modules.mlp import MLP, through_mlp_and_layer
from jagrec.tables.configs import list_table_features, output_names

torch.fx.wrap("dot_interaction")
torch.fx.wrap("stacked")


class SparseArch(nn.Module):
    """Sparse features -> [batch, features, dim]."""

    def __init__(self, embedding_bag_collection: PooledCollection) -> None:
        super().__init__()
        configs = embedding_bag_collection.embedding_bag_configs()
        dims = {config.name: config.embedding_dim for config in configs}
        if len(set(dims.values())) != 1:
            raise JaggedError(f"this model needs tables of one dimension, and these have {dims}.")
        self.embedding_bag_collection = embedding_bag_collection
        self.sparse_feature_names = output_names(list_table_features(configs))
        self.F = len(self.sparse_feature_names)
        self.D = configs[0].embedding_dim

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        pooled = self.embedding_bag_collection(features)
        # A collection of the user's own may have another order, and torch.fx cannot tell.
        is_in_order = True
        if not torch.jit.is_scripting():
            is_in_order = not isinstance(pooled, torch.fx.Proxy)
        if is_in_order and pooled.keys() == self.sparse_feature_names:
            return pooled.values().unflatten(1, [self.F, self.D])
        blocks = [pooled[name] for name in self.sparse_feature_names]
        return torch.cat(blocks, 1).unflatten(1, [self.F, self.D])


class DenseArch(nn.Module):
    """[batch, in_features] -> [batch, layer_sizes[-1]]."""

    def __init__(self, in_features: int, layer_sizes: Sequence[int], device: Device = None) -> None:
        super().__init__()
        self.model = MLP(in_features, layer_sizes, device=device)

    def forward(self, features: Tensor) -> Tensor:
        return self.model(features)


class InteractionArch(nn.Module):
    """The dense vector, followed by the dot product of each pair among it and the sparse ones."""

    def __init__(self, num_sparse_features: int) -> None:
        super().__init__()
        self.F = num_sparse_features

    def forward(self, dense_features: Tensor, sparse_features: Tensor) -> Tensor:
        """[batch, dim] and [batch, F, dim] -> [batch, dim + F (F + 1) / 2]."""
        return dot_interaction(dense_features, sparse_features) if self.F > 0 else dense_features


class InteractionDCNArch(nn.Module):
    """All vectors end to end, through a cross network."""

    def __init__(self, num_sparse_features: int, crossnet: nn.Module) -> None:
        super().__init__()
        self.F, self.crossnet = num_sparse_features, crossnet

    def forward(self, dense_features: Tensor, sparse_features: Tensor) -> Tensor:
        """[batch, dim] and [batch, F, dim] -> [batch, (F + 1) dim]."""
        if self.F <= 0:
            return dense_features
        return self.crossnet(stacked(dense_features, sparse_features).flatten(1))


class InteractionProjectionArch(nn.Module):
    """The dense vector, then the products of the few vectors that each branch makes of all."""

    def __init__(
        self,
        num_sparse_features: int,
        interaction_branch1: nn.Module,
        interaction_branch2: nn.Module,
    ) -> None:
        super().__init__()
        self.F = num_sparse_features
        self.interaction_branch1 = interaction_branch1
        self.interaction_branch2 = interaction_branch2

    def forward(self, dense_features: Tensor, sparse_features: Tensor) -> Tensor:
        """For branches that end in m dim and n dim values: [batch, dim + m n]."""
        if self.F <= 0:
            return dense_features
        joined, dim = stacked(dense_features, sparse_features).flatten(1), dense_features.size(1)
        rows = self.interaction_branch1(joined).unflatten(1, [-1, dim])
        columns = self.interaction_branch2(joined).unflatten(1, [dim, -1])
        return torch.cat([dense_features, torch.bmm(rows, columns).flatten(1)], 1)


class OverArch(nn.Module):
    """An MLP whose last layer has no activation."""

    def __init__(self, in_features: int, layer_sizes: Sequence[int], device: Device = None) -> None:
        super().__init__()
        if len(layer_sizes) < 2:
            raise ValueError(f"the top MLP needs two layers or more, and got {list(layer_sizes)}.")
        self.model = nn.Sequential(
            MLP(in_features, layer_sizes[:-1], device=device),
            nn.Linear(layer_sizes[-2], layer_sizes[-1], device=device),
        )

    def forward(self, features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript skips only this form.
            if not isinstance(features, torch.fx.Proxy):
                return through_mlp_and_layer(self.model, features)
        return self.model(features)


class DLRM(nn.Module):
    """Takes a plain or fused collection, whose dimension must be the last dense layer's size."""

    def __init__(
        self,
        embedding_bag_collection: PooledCollection,
        dense_in_features: int,
        dense_arch_layer_sizes: Sequence[int],
        over_arch_layer_sizes: Sequence[int],
        dense_device: Device = None,
    ) -> None:
        super().__init__()
        self.sparse_arch = SparseArch(embedding_bag_collection)
        count, dim = self.sparse_arch.F, self.sparse_arch.D
        if list(dense_arch_layer_sizes[-1:]) != [dim]:
            raise ValueError(
                f"dense_arch_layer_sizes is {list(dense_arch_layer_sizes)}, and must end with the "
                f"tables' dimension, {dim}."
            )
        self.dense_arch = DenseArch(dense_in_features, dense_arch_layer_sizes, dense_device)
        self.inter_arch: nn.Module = InteractionArch(count)
        pairs = count * (count + 1) // 2
        self.over_arch = OverArch(dim + pairs, over_arch_layer_sizes, dense_device)

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        """Logits, [batch, over_arch_layer_sizes[-1]]."""
        dense, sparse = self.dense_arch(dense_features), self.sparse_arch(sparse_features)
        return self.over_arch(self.inter_arch(dense, sparse))

    def compile_dense_path(self, compile_mode: str = "reduce-overhead") -> None:
        """Compile all but the look-up in place, by default with CUDA graphs."""
        for part in self.dense_arch, self.inter_arch, self.over_arch:
            part.compile(mode=compile_mode)


class DLRM_DCN(DLRM):
    """A DLRM with DCN-v2's low-rank cross network in the place of the dot products."""

    def __init__(
        self,
        embedding_bag_collection: PooledCollection,
        dense_in_features: int,
        dense_arch_layer_sizes: Sequence[int],
        over_arch_layer_sizes: Sequence[int],
        dcn_num_layers: int,
        dcn_low_rank_dim: int,
        dense_device: Device = None,
    ) -> None:
        sizes = dense_in_features, dense_arch_layer_sizes, over_arch_layer_sizes
        super().__init__(embedding_bag_collection, *sizes, dense_device)
        width = (self.sparse_arch.F + 1) * self.sparse_arch.D
        with resolve_device(dense_device):
            crossnet = LowRankCrossNet(width, dcn_num_layers, dcn_low_rank_dim)
        self.inter_arch = InteractionDCNArch(self.sparse_arch.F, crossnet)
        self.over_arch = OverArch(width, over_arch_layer_sizes, dense_device)


class DLRM_Projection(DLRM):
    """A DLRM whose dot products are of learned projections of all vectors.

    Each branch's last size is a multiple of the tables' dimension.
    """

    def __init__(
        self,
        embedding_bag_collection: PooledCollection,
        dense_in_features: int,
        dense_arch_layer_sizes: Sequence[int],
        over_arch_layer_sizes: Sequence[int],
        interaction_branch1_layer_sizes: Sequence[int],
        interaction_branch2_layer_sizes: Sequence[int],
        dense_device: Device = None,
    ) -> None:
        sizes = dense_in_features, dense_arch_layer_sizes, over_arch_layer_sizes
        super().__init__(embedding_bag_collection, *sizes, dense_device)
        count, dim = self.sparse_arch.F, self.sparse_arch.D
        first, second = interaction_branch1_layer_sizes, interaction_branch2_layer_sizes
        for number, layers in (1, first), (2, second):
            if not layers or layers[-1] % dim:
                raise ValueError(
                    f"interaction_branch{number}_layer_sizes is {list(layers)}, and must end with "
                    f"a multiple of the tables' dimension, {dim}."
                )
        branches = (DenseArch((count + 1) * dim, s, dense_device) for s in (first, second))
        self.inter_arch = InteractionProjectionArch(count, *branches)
        products = (first[-1] // dim) * (second[-1] // dim)
        self.over_arch = OverArch(dim + products, over_arch_layer_sizes, dense_device)


class DLRMTrain(nn.Module):
    """A DLRM with its loss, binary cross-entropy."""

    def __init__(self, dlrm_module: DLRM) -> None:
        super().__init__()
        self.model = dlrm_module
        self.loss_fn: nn.Module = nn.BCEWithLogitsLoss()

    def forward(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """The loss, and detached copies of the loss, the logits [batch] and the labels."""
        logits = self.model(batch.dense_features, batch.sparse_features).squeeze(-1)
        labels, weights = batch.labels.to(logits.dtype), getattr(batch, "weights", None)
        if weights is None:
            loss = self.loss_fn(logits, labels)
        elif type(self.loss_fn) is nn.BCEWithLogitsLoss:
            options = {"pos_weight": self.loss_fn.pos_weight, "reduction": self.loss_fn.reduction}
            loss = nn.BCEWithLogitsLoss(weights, **options)(logits, labels)  # type: ignore[arg-type]
        else:
            raise TypeError("the batch has weights, which only BCEWithLogitsLoss can be given.")
        return loss, (loss.detach(), logits.detach(), batch.labels.detach())


def build_dlrm(features: FeatureSpec) -> DLRM:
    return DLRM(features.embedding_bags(), *_layer_sizes(features))


def build_dcn(features: FeatureSpec) -> DLRM:
    layers, rank = features.config.cross_layers or 0, features.config.cross_rank or 0
    return DLRM_DCN(features.embedding_bags(), *_layer_sizes(features), layers, rank)


def build_projection(features: FeatureSpec) -> DLRM:
    config = features.config
    width = (config.projection_vectors or 0) * config.dim
    branch = [*(config.projection_layers or []), width]
    return DLRM_Projection(features.embedding_bags(), *_layer_sizes(features), branch, branch)


def _layer_sizes(features: FeatureSpec) -> tuple[int, list[int], list[int]]:
    config = features.config
    bottom, top = [*config.layers_at_bottom, config.dim], [*config.layers_on_top, 1]
    return features.num_dense, bottom, top

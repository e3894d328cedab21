"""Recommender models with huge embedding tables, for PyTorch.

The names in `__all__` are the public interface. Each loads at first use, so that the command line
starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING

from jagrec.version import __version__ as __version__

if TYPE_CHECKING:
    from jagrec.data.batch import Batch
    from jagrec.data.random import RandomRecDataset
    from jagrec.errors import PerformanceWarning
    from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
    from jagrec.metrics import BinaryMetrics
    from jagrec.models.dlrm import DLRM, DLRMTrain
    from jagrec.modules.fused import (
        FusedEmbeddingBagCollection,
        FusedEmbeddingCollection,
        fuse_embedding_optimizer,
    )
    from jagrec.modules.mlp import MLP
    from jagrec.modules.plain import EmbeddingBagCollection, EmbeddingCollection
    from jagrec.optim.clipping import GradientClipping, GradientClippingOptimizer, clip_grad_norm_
    from jagrec.optim.fused import defer_updates
    from jagrec.optim.in_backward import apply_optimizer_in_backward, in_backward_optimizer_filter
    from jagrec.optim.keyed import CombinedOptimizer, KeyedOptimizer, KeyedOptimizerWrapper
    from jagrec.optim.row_optimizers import LAMB, PartialRowWiseAdam, RowWiseAdagrad
    from jagrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage
    from jagrec.tables.configs import (
        DataType,
        EmbeddingBagConfig,
        EmbeddingConfig,
        EmbeddingLocation,
        PoolingType,
    )

_NAMES_BY_MODULE = {
    "data.batch": ["Batch"],
    "data.random": ["RandomRecDataset"],
    "errors": ["PerformanceWarning"],
    "jagged": ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor"],
    "metrics": ["BinaryMetrics"],
    "models.dlrm": ["DLRM", "DLRMTrain"],
    "modules.fused": [
        "FusedEmbeddingBagCollection",
        "FusedEmbeddingCollection",
        "fuse_embedding_optimizer",
    ],
    "modules.mlp": ["MLP"],
    "modules.plain": ["EmbeddingBagCollection", "EmbeddingCollection"],
    "optim.clipping": ["GradientClipping", "GradientClippingOptimizer", "clip_grad_norm_"],
    "optim.fused": ["defer_updates"],
    "optim.in_backward": ["apply_optimizer_in_backward", "in_backward_optimizer_filter"],
    "optim.keyed": ["CombinedOptimizer", "KeyedOptimizer", "KeyedOptimizerWrapper"],
    "optim.row_optimizers": ["LAMB", "PartialRowWiseAdam", "RowWiseAdagrad"],
    "optim.warmup": ["WarmupOptimizer", "WarmupPolicy", "WarmupStage"],
    "tables.configs": [
        "DataType",
        "EmbeddingBagConfig",
        "EmbeddingConfig",
        "EmbeddingLocation",
        "PoolingType",
    ],
}

__all__ = [
    "DLRM",
    "LAMB",
    "MLP",
    "Batch",
    "BinaryMetrics",
    "CombinedOptimizer",
    "DLRMTrain",
    "DataType",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "EmbeddingLocation",
    "FusedEmbeddingBagCollection",
    "FusedEmbeddingCollection",
    "GradientClipping",
    "GradientClippingOptimizer",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedOptimizer",
    "KeyedOptimizerWrapper",
    "KeyedTensor",
    "PartialRowWiseAdam",
    "PerformanceWarning",
    "PoolingType",
    "RandomRecDataset",
    "RowWiseAdagrad",
    "WarmupOptimizer",
    "WarmupPolicy",
    "WarmupStage",
    "apply_optimizer_in_backward",
    "clip_grad_norm_",
    "defer_updates",
    "fuse_embedding_optimizer",
    "in_backward_optimizer_filter",
]

if not TYPE_CHECKING:  # So that a type checker still reports a misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"jagrec.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'jagrec' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

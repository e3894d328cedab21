"""Recommender models with huge embedding tables, for PyTorch.

The names in `__all__` are the public interface. Each loads at first use, so that the command line
starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING

from jagrec.support.version import __version__ as __version__

if TYPE_CHECKING:
    from jagrec.checkpoint.full import load_checkpoint, save_checkpoint
    from jagrec.comm.codecs import CommType, QCommsConfig
    from jagrec.comm.collectives import all_gather, all_to_all, all_to_all_features, reduce_scatter
    from jagrec.comm.communicator import set_gradient_division
    from jagrec.data.batch import Batch
    from jagrec.data.datasets import FileDataset
    from jagrec.data.pipes.binary import InMemoryBinaryCriteoIterDataPipe
    from jagrec.data.pipes.converting import criteo_to_npy, make_ids_contiguous
    from jagrec.data.pipes.rows import CriteoIterDataPipe, MovieLensIterDataPipe
    from jagrec.data.pipes.shuffling import shuffle_criteo_days
    from jagrec.data.random import RandomRecDataset
    from jagrec.deltas.tracking import load_delta, save_delta, track_changes
    from jagrec.distributed.model_parallel import DistributedModelParallel, full_state_dict
    from jagrec.distributed.pipelines import TrainPipelineBase, TrainPipelineSparseDist
    from jagrec.distributed.planner import EmbeddingShardingPlanner
    from jagrec.distributed.replicated_groups import DMPCollection
    from jagrec.distributed.unsharding import unshard
    from jagrec.idmaps.growing import GrowingIdMap
    from jagrec.idmaps.multi_probe import (
        HashZchEvictionConfig,
        HashZchEvictionPolicyName,
        HashZchManagedCollisionModule,
    )
    from jagrec.idmaps.policies import (
        DistanceLFU_EvictionPolicy,
        LFU_EvictionPolicy,
        LRU_EvictionPolicy,
        average_threshold_filter,
        dynamic_threshold_filter,
        probabilistic_threshold_filter,
    )
    from jagrec.idmaps.sorted import MCHManagedCollisionModule
    from jagrec.integrations.accelerate import prepare_for_accelerate
    from jagrec.integrations.lightning import lightning_strategy
    from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
    from jagrec.jagged import operators as ops  # noqa: F401
    from jagrec.kernels.optimizers.adagrad import RowWiseAdagrad
    from jagrec.kernels.optimizers.adam import PartialRowWiseAdam
    from jagrec.kernels.optimizers.lamb import LAMB, PartialRowWiseLAMB
    from jagrec.kernels.optimizers.lars import LarsSGD
    from jagrec.launch.train import train
    from jagrec.machine.tuning import tune_process
    from jagrec.metrics import Metrics
    from jagrec.metrics.modules import (
        MetricsConfig,
        RecMetricDef,
        RecMetricEnum,
        RecMetricModule,
        RecTaskInfo,
        ThroughputDef,
        generate_metric_module,
    )
    from jagrec.models.deepfm import SimpleDeepFMNN
    from jagrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection, DLRMTrain
    from jagrec.models.features import FeatureSpec
    from jagrec.models.sequential import HSTU, BERT4Rec, SASRec
    from jagrec.models.two_tower import TwoTower
    from jagrec.modules.crossnet import (
        CrossNet,
        LowRankCrossNet,
        LowRankMixtureCrossNet,
        VectorCrossNet,
    )
    from jagrec.modules.deepfm import DeepFM, FactorizationMachine
    from jagrec.modules.feature_processors import (
        FeatureProcessedEmbeddingBagCollection,
        FeatureProcessor,
        FeatureProcessorsCollection,
        PositionWeightedModule,
        PositionWeightedModuleCollection,
    )
    from jagrec.modules.fused import FusedEmbeddingBagCollection, FusedEmbeddingCollection
    from jagrec.modules.fusing import fuse_embedding_optimizer
    from jagrec.modules.id_maps import ManagedCollisionCollection
    from jagrec.modules.managed import (
        ManagedCollisionEmbeddingBagCollection,
        ManagedCollisionEmbeddingCollection,
        manage_collisions,
    )
    from jagrec.modules.mlp import MLP, Perceptron, SwishLayerNorm
    from jagrec.modules.plain import EmbeddingBagCollection, EmbeddingCollection
    from jagrec.modules.quantized import QuantEmbeddingBagCollection, QuantEmbeddingCollection
    from jagrec.modules.regroup import ComputeJTDictToKJT, ComputeKJTToJTDict, KTRegroupAsDict
    from jagrec.modules.towers import EmbeddingTower, EmbeddingTowerCollection, tower_input_params
    from jagrec.optim.clipping import GradientClipping, GradientClippingOptimizer, clip_grad_norm_
    from jagrec.optim.fused import defer_updates
    from jagrec.optim.in_backward import apply_optimizer_in_backward, in_backward_optimizer_filter
    from jagrec.optim.keyed import (
        CombinedOptimizer,
        KeyedOptimizer,
        KeyedOptimizerWrapper,
        OptimizerWrapper,
    )
    from jagrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage
    from jagrec.planning.plan import ShardingPlan
    from jagrec.planning.strategies import ShardingType
    from jagrec.planning.topology import ParameterConstraints, Topology
    from jagrec.serving.predictor import Predictor
    from jagrec.serving.quantize import quantize_inference_model
    from jagrec.support.errors import PerformanceWarning, RankError
    from jagrec.tables.configs import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType
    from jagrec.tables.offload.config import CacheAlgorithm, CacheParams, EmbeddingLocation
    from jagrec.tables.state_format import torchrec_format
    from jagrec.tasks.task import Task
    from jagrec.training.config import TrainConfig
    from jagrec.training.run import Run
    from jagrec.training.trainer import Trainer

_SUBMODULES = {"compat": "compat", "ops": "jagged.operators"}
_NAMES_BY_MODULE = {
    "data.batch": ["Batch"],
    "data.datasets": ["FileDataset"],
    "data.random": ["RandomRecDataset"],
    "deltas.tracking": ["load_delta", "save_delta", "track_changes"],
    "idmaps.growing": ["GrowingIdMap"],
    "checkpoint.full": ["load_checkpoint", "save_checkpoint"],
    "distributed.model_parallel": ["DistributedModelParallel", "full_state_dict"],
    "distributed.pipelines": ["TrainPipelineBase", "TrainPipelineSparseDist"],
    "distributed.planner": ["EmbeddingShardingPlanner"],
    "distributed.replicated_groups": ["DMPCollection"],
    "distributed.unsharding": ["unshard"],
    "comm.codecs": ["CommType", "QCommsConfig"],
    "support.errors": ["PerformanceWarning", "RankError"],
    "idmaps.multi_probe": [
        "HashZchEvictionConfig",
        "HashZchEvictionPolicyName",
        "HashZchManagedCollisionModule",
    ],
    "idmaps.policies": [
        "DistanceLFU_EvictionPolicy",
        "LFU_EvictionPolicy",
        "LRU_EvictionPolicy",
        "average_threshold_filter",
        "dynamic_threshold_filter",
        "probabilistic_threshold_filter",
    ],
    "idmaps.sorted": ["MCHManagedCollisionModule"],
    "serving.predictor": ["Predictor"],
    "serving.quantize": ["quantize_inference_model"],
    "jagged": ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor"],
    "machine.tuning": ["tune_process"],
    "metrics": ["Metrics"],
    "models.deepfm": ["SimpleDeepFMNN"],
    "models.dlrm": ["DLRM", "DLRM_DCN", "DLRM_Projection", "DLRMTrain"],
    "models.sequential": ["BERT4Rec", "HSTU", "SASRec"],
    "models.two_tower": ["TwoTower"],
    "modules.crossnet": ["CrossNet", "LowRankCrossNet", "LowRankMixtureCrossNet", "VectorCrossNet"],
    "modules.deepfm": ["DeepFM", "FactorizationMachine"],
    "modules.feature_processors": [
        "FeatureProcessor",
        "FeatureProcessorsCollection",
        "FeatureProcessedEmbeddingBagCollection",
        "PositionWeightedModule",
        "PositionWeightedModuleCollection",
    ],
    "modules.fused": ["FusedEmbeddingBagCollection", "FusedEmbeddingCollection"],
    "modules.fusing": ["fuse_embedding_optimizer"],
    "modules.id_maps": ["ManagedCollisionCollection"],
    "modules.managed": [
        "ManagedCollisionEmbeddingBagCollection",
        "ManagedCollisionEmbeddingCollection",
        "manage_collisions",
    ],
    "modules.mlp": ["MLP", "Perceptron", "SwishLayerNorm"],
    "modules.plain": ["EmbeddingBagCollection", "EmbeddingCollection"],
    "modules.quantized": ["QuantEmbeddingBagCollection", "QuantEmbeddingCollection"],
    "modules.regroup": ["ComputeKJTToJTDict", "ComputeJTDictToKJT", "KTRegroupAsDict"],
    "optim.clipping": ["GradientClipping", "GradientClippingOptimizer", "clip_grad_norm_"],
    "optim.fused": ["defer_updates"],
    "optim.in_backward": ["apply_optimizer_in_backward", "in_backward_optimizer_filter"],
    "optim.keyed": [
        "OptimizerWrapper",
        "CombinedOptimizer",
        "KeyedOptimizer",
        "KeyedOptimizerWrapper",
    ],
    "kernels.optimizers.adagrad": ["RowWiseAdagrad"],
    "kernels.optimizers.adam": ["PartialRowWiseAdam"],
    "kernels.optimizers.lamb": ["PartialRowWiseLAMB", "LAMB"],
    "optim.warmup": ["WarmupOptimizer", "WarmupPolicy", "WarmupStage"],
    "planning.strategies": ["ShardingType"],
    "planning.plan": ["ShardingPlan"],
    "planning.topology": ["ParameterConstraints", "Topology"],
    "tables.configs": ["DataType", "EmbeddingBagConfig", "EmbeddingConfig", "PoolingType"],
    "tables.offload.config": ["CacheAlgorithm", "CacheParams", "EmbeddingLocation"],
    "tables.state_format": ["torchrec_format"],
    "integrations.lightning": ["lightning_strategy"],
    "integrations.accelerate": ["prepare_for_accelerate"],
    "data.pipes.binary": ["InMemoryBinaryCriteoIterDataPipe"],
    "data.pipes.rows": ["CriteoIterDataPipe", "MovieLensIterDataPipe"],
    "data.pipes.converting": ["criteo_to_npy", "make_ids_contiguous"],
    "data.pipes.shuffling": ["shuffle_criteo_days"],
    "metrics.modules": [
        "RecMetricModule",
        "generate_metric_module",
        "MetricsConfig",
        "RecMetricDef",
        "RecMetricEnum",
        "RecTaskInfo",
        "ThroughputDef",
    ],
    "modules.towers": ["EmbeddingTower", "EmbeddingTowerCollection", "tower_input_params"],
    "kernels.optimizers.lars": ["LarsSGD"],
    "comm.collectives": ["all_to_all", "all_gather", "reduce_scatter", "all_to_all_features"],
    "comm.communicator": ["set_gradient_division"],
    "launch.train": ["train"],
    "models.features": ["FeatureSpec"],
    "tasks.task": ["Task"],
    "training.config": ["TrainConfig"],
    "training.run": ["Run"],
    "training.trainer": ["Trainer"],
}

__all__ = [
    "DLRM",
    "DLRM_DCN",
    "HSTU",
    "LAMB",
    "MLP",
    "BERT4Rec",
    "Batch",
    "CacheAlgorithm",
    "CacheParams",
    "CombinedOptimizer",
    "CommType",
    "ComputeJTDictToKJT",
    "ComputeKJTToJTDict",
    "CriteoIterDataPipe",
    "CrossNet",
    "DLRMTrain",
    "DLRM_Projection",
    "DMPCollection",
    "DataType",
    "DeepFM",
    "DistanceLFU_EvictionPolicy",
    "DistributedModelParallel",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "EmbeddingLocation",
    "EmbeddingShardingPlanner",
    "EmbeddingTower",
    "EmbeddingTowerCollection",
    "FactorizationMachine",
    "FeatureProcessedEmbeddingBagCollection",
    "FeatureProcessor",
    "FeatureProcessorsCollection",
    "FeatureSpec",
    "FileDataset",
    "FusedEmbeddingBagCollection",
    "FusedEmbeddingCollection",
    "GradientClipping",
    "GradientClippingOptimizer",
    "GrowingIdMap",
    "HashZchEvictionConfig",
    "HashZchEvictionPolicyName",
    "HashZchManagedCollisionModule",
    "InMemoryBinaryCriteoIterDataPipe",
    "JaggedTensor",
    "KTRegroupAsDict",
    "KeyedJaggedTensor",
    "KeyedOptimizer",
    "KeyedOptimizerWrapper",
    "KeyedTensor",
    "LFU_EvictionPolicy",
    "LRU_EvictionPolicy",
    "LarsSGD",
    "LowRankCrossNet",
    "LowRankMixtureCrossNet",
    "MCHManagedCollisionModule",
    "ManagedCollisionCollection",
    "ManagedCollisionEmbeddingBagCollection",
    "ManagedCollisionEmbeddingCollection",
    "Metrics",
    "MetricsConfig",
    "MovieLensIterDataPipe",
    "OptimizerWrapper",
    "ParameterConstraints",
    "PartialRowWiseAdam",
    "PartialRowWiseLAMB",
    "Perceptron",
    "PerformanceWarning",
    "PoolingType",
    "PositionWeightedModule",
    "PositionWeightedModuleCollection",
    "Predictor",
    "QCommsConfig",
    "QuantEmbeddingBagCollection",
    "QuantEmbeddingCollection",
    "RandomRecDataset",
    "RankError",
    "RecMetricDef",
    "RecMetricEnum",
    "RecMetricModule",
    "RecTaskInfo",
    "RowWiseAdagrad",
    "Run",
    "SASRec",
    "ShardingPlan",
    "ShardingType",
    "SimpleDeepFMNN",
    "SwishLayerNorm",
    "Task",
    "ThroughputDef",
    "Topology",
    "TrainConfig",
    "TrainPipelineBase",
    "TrainPipelineSparseDist",
    "Trainer",
    "TwoTower",
    "VectorCrossNet",
    "WarmupOptimizer",
    "WarmupPolicy",
    "WarmupStage",
    "all_gather",
    "all_to_all",
    "all_to_all_features",
    "apply_optimizer_in_backward",
    "average_threshold_filter",
    "clip_grad_norm_",
    "criteo_to_npy",
    "defer_updates",
    "dynamic_threshold_filter",
    "full_state_dict",
    "fuse_embedding_optimizer",
    "generate_metric_module",
    "in_backward_optimizer_filter",
    "lightning_strategy",
    "load_checkpoint",
    "load_delta",
    "make_ids_contiguous",
    "manage_collisions",
    "prepare_for_accelerate",
    "probabilistic_threshold_filter",
    "quantize_inference_model",
    "reduce_scatter",
    "save_checkpoint",
    "save_delta",
    "set_gradient_division",
    "shuffle_criteo_days",
    "torchrec_format",
    "tower_input_params",
    "track_changes",
    "train",
    "tune_process",
    "unshard",
]

if not TYPE_CHECKING:  # So that a type checker still reports a misspelt name.

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"jagrec.{_SUBMODULES[name]}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"jagrec.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'jagrec' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

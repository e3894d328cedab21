"""TorchRec's import paths, and where each of their names is here."""

Names = dict[str, tuple[str, str]]


def _from(module: str, names: str) -> Names:
    """Map space-separated names to `module`. Where ours differs, write `theirs=ours`."""
    pairs = [name.partition("=") for name in names.split()]
    return {theirs: (module, ours or theirs) for theirs, _, ours in pairs}


def _public(names: str) -> Names:
    return _from("jagrec", names)


def _adapted(module: str, names: str) -> Names:
    return _from(f"jagrec.compat.{module}", names)


_JAGGED = _public("JaggedTensor KeyedJaggedTensor KeyedTensor")
_STREAMABLE = _adapted("utilities", "Multistreamable Pipelineable")
_CONFIGS = _public("DataType PoolingType") | _adapted(
    "modules", "EmbeddingBagConfig EmbeddingConfig"
)
_PLAIN = _public("EmbeddingBagCollection EmbeddingCollection")
_FX = _adapted("utilities", "Tracer symbolic_trace is_fx_tracing")
_QUANT = _adapted("quant", "EmbeddingBagCollection")
_IN_BACKWARD = _public("apply_optimizer_in_backward")
_KEYED = _public("CombinedOptimizer KeyedOptimizer KeyedOptimizerWrapper")
_CLIPPING = _public("GradientClipping GradientClippingOptimizer")
_WARMUP = _public("WarmupOptimizer WarmupPolicy WarmupStage")
_FUSED = _from("jagrec.optim.fused", "FusedOptimizer")
_OPTIMIZERS = _from("torch.optim", "SGD Adagrad Adam") | _public("LAMB PartialRowWiseAdam")
_LOCAL = _adapted("environment", "get_local_rank get_local_size")
_PIPELINES = _public("TrainPipelineBase") | _adapted(
    "sharding", "TrainPipelineSparseDist PrefetchTrainPipelineSparseDist=TrainPipelineSparseDist"
)
_MODEL_PARALLEL = _adapted("sharding", "DistributedModelParallel")
_SHARDER = _adapted("sharders", "ModuleSharder")
_DEFAULT_SHARDERS = _adapted("sharders", "get_default_sharders")
_ENV = _adapted("environment", "ShardingEnv")
_PLANNER = _adapted("planner", "EmbeddingShardingPlanner")
_PLANNER_INPUT = _public("ParameterConstraints Topology")
_LOCATION = _public("EmbeddingLocation CacheAlgorithm")

_LISTED: dict[str, Names] = {
    "torchrec": _JAGGED | _CONFIGS | _PLAIN | _STREAMABLE,
    "torchrec.streamable": _STREAMABLE,
    "torchrec.sparse.jagged_tensor": _JAGGED | _adapted("utilities", "jt_is_equal kjt_is_equal"),
    "torchrec.modules.embedding_configs": _CONFIGS | _adapted("quant", "QuantConfig"),
    "torchrec.modules.embedding_modules": _PLAIN,
    "torchrec.modules.fused_embedding_modules": _adapted(
        "modules", "FusedEmbeddingBagCollection FusedEmbeddingCollection fuse_embedding_optimizer"
    ),
    "torchrec.modules.activation": _public("SwishLayerNorm"),
    "torchrec.modules.mlp": _public("MLP Perceptron"),
    "torchrec.modules.crossnet": _public(
        "CrossNet LowRankCrossNet VectorCrossNet LowRankMixtureCrossNet"
    ),
    "torchrec.modules.deepfm": _public("DeepFM FactorizationMachine"),
    "torchrec.modules.regroup": _public("KTRegroupAsDict"),
    "torchrec.modules.feature_processor": _adapted(
        "modules", "PositionWeightedModule PositionWeightedProcessor"
    ),
    "torchrec.modules.feature_processor_": _public(
        "PositionWeightedModule PositionWeightedModuleCollection"
    ),
    "torchrec.modules.fp_embedding_modules": _public("FeatureProcessedEmbeddingBagCollection"),
    "torchrec.modules.mc_modules": _public(
        "ManagedCollisionCollection MCHManagedCollisionModule LFU_EvictionPolicy "
        "LRU_EvictionPolicy DistanceLFU_EvictionPolicy average_threshold_filter "
        "dynamic_threshold_filter probabilistic_threshold_filter"
    ),
    "torchrec.modules.mc_embedding_modules": _public(
        "ManagedCollisionEmbeddingBagCollection ManagedCollisionEmbeddingCollection"
    ),
    "torchrec.modules.hash_mc_modules": _public("HashZchManagedCollisionModule"),
    "torchrec.modules.hash_mc_evictions": _public(
        "HashZchEvictionConfig HashZchEvictionPolicyName"
    ),
    "torchrec.models.dlrm": _from(
        "jagrec.models.dlrm",
        "DLRM DLRM_DCN DLRM_Projection DLRMTrain SparseArch DenseArch OverArch InteractionArch "
        "InteractionDCNArch InteractionProjectionArch",
    ),
    "torchrec.models.deepfm": _from(
        "jagrec.models.deepfm", "SimpleDeepFMNN SparseArch DenseArch FMInteractionArch OverArch"
    ),
    "torchrec.optim": {
        **_OPTIMIZERS | _KEYED | _CLIPPING | _WARMUP | _FUSED | _IN_BACKWARD,
        **_public("RowWiseAdagrad"),
    },
    "torchrec.optim.apply_optimizer_in_backward": _IN_BACKWARD,
    "torchrec.optim.clipping": _CLIPPING,
    "torchrec.optim.fused": _FUSED,
    "torchrec.optim.keyed": _KEYED,
    "torchrec.optim.optimizers": _OPTIMIZERS | _public("in_backward_optimizer_filter"),
    "torchrec.optim.rowwise_adagrad": _public("RowWiseAdagrad"),
    "torchrec.optim.warmup": _WARMUP,
    "torchrec.datasets.random": _public("RandomRecDataset"),
    "torchrec.datasets.utils": _public("Batch"),
    "torchrec.datasets.criteo": _adapted(
        "utilities",
        "INT_FEATURE_COUNT CAT_FEATURE_COUNT DAYS DEFAULT_LABEL_NAME DEFAULT_INT_NAMES "
        "DEFAULT_CAT_NAMES DEFAULT_COLUMN_NAMES",
    ),
    "torchrec.fx": _adapted("utilities", "Tracer symbolic_trace"),
    "torchrec.fx.tracer": _FX,
    "torchrec.quant": _QUANT,
    "torchrec.quant.embedding_modules": _QUANT | _adapted("quant", "EmbeddingCollection"),
    "torchrec.inference.modules": _adapted(
        "quant", "quantize_embeddings quantize_inference_model shard_quant_model"
    ),
    "torchrec.distributed": _LOCAL | _PIPELINES | _MODEL_PARALLEL | _SHARDER | _ENV,
    "torchrec.distributed.comm": _LOCAL | _adapted("environment", "get_group_rank get_num_groups"),
    "torchrec.distributed.model_parallel": _MODEL_PARALLEL | _DEFAULT_SHARDERS,
    "torchrec.distributed.shard": _adapted("sharding", "shard shard_modules"),
    "torchrec.distributed.train_pipeline": _PIPELINES,
    "torchrec.distributed.train_pipeline.train_pipelines": _PIPELINES,
    "torchrec.distributed.types": {
        **_SHARDER | _ENV | _public("ShardingPlan ShardingType CacheAlgorithm CacheParams"),
        **_from("builtins", "EmbeddingModuleShardingPlan=dict"),
    },
    "torchrec.distributed.embedding_types": _adapted("plans", "EmbeddingComputeKernel"),
    "torchrec.distributed.embeddingbag": _adapted("sharders", "EmbeddingBagCollectionSharder"),
    "torchrec.distributed.embedding": _adapted("sharders", "EmbeddingCollectionSharder"),
    "torchrec.distributed.fused_embeddingbag": _adapted(
        "sharders", "FusedEmbeddingBagCollectionSharder"
    ),
    "torchrec.distributed.quant_embeddingbag": _adapted(
        "sharders", "QuantEmbeddingBagCollectionSharder"
    ),
    "torchrec.distributed.quant_embedding": _adapted("sharders", "QuantEmbeddingCollectionSharder"),
    "torchrec.distributed.fp_embeddingbag": _adapted(
        "sharders", "FeatureProcessedEmbeddingBagCollectionSharder"
    ),
    "torchrec.distributed.mc_embeddingbag": _adapted(
        "sharders", "ManagedCollisionEmbeddingBagCollectionSharder"
    ),
    "torchrec.distributed.mc_embedding": _adapted(
        "sharders", "ManagedCollisionEmbeddingCollectionSharder"
    ),
    "torchrec.distributed.mc_modules": _adapted("sharders", "ManagedCollisionCollectionSharder"),
    "torchrec.distributed.fbgemm_qcomm_codec": {
        **_public("CommType QCommsConfig"),
        **_adapted("sharders", "get_qcomm_codecs_registry"),
    },
    "torchrec.distributed.sharding_plan": {
        **_DEFAULT_SHARDERS,
        **_adapted("plans", "construct_module_sharding_plan apply_to_all data_parallel table_wise"),
        **_adapted("plans", "row_wise column_wise table_row_wise grid_shard"),
    },
    "torchrec.distributed.planner": _PLANNER | _PLANNER_INPUT,
    "torchrec.distributed.planner.planners": _PLANNER,
    "torchrec.distributed.planner.types": _PLANNER_INPUT,
    "torchrec.distributed.planner.storage_reservations": _adapted(
        "planner",
        "HeuristicalStorageReservation=StorageReservation "
        "FixedPercentageStorageReservation=StorageReservation",
    ),
    "fbgemm_gpu.split_embedding_configs": _adapted("optimizers", "EmbOptimType"),
    "fbgemm_gpu.split_table_batched_embeddings_ops_common": _LOCATION,
    "fbgemm_gpu.split_table_batched_embeddings_ops_training": _LOCATION,
}
NAMES: dict[str, Names] = {path.rpartition(".")[0]: {} for path in _LISTED if "." in path} | _LISTED

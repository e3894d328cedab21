"""TorchRec's ways to quantize, on quantize_inference_model."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from jagrec.compat.modules import convert_to_adapters
from jagrec.compat.planner import EmbeddingShardingPlanner
from jagrec.modules import plain, quantized
from jagrec.modules.collection import Collection
from jagrec.modules.rebuilding import check_replaceable, replace_collections
from jagrec.optim.fused import Model
from jagrec.planning.plan import ShardingPlan
from jagrec.planning.topology import ParameterConstraints, Topology
from jagrec.serving import quantize
from jagrec.serving.quantize import Dtype


class QuantConfig(NamedTuple):
    activation: Any
    weight: Any
    per_table_weight_dtype: Mapping[str, Dtype] | None = None


class _FromFloat(nn.Module):
    @classmethod
    def from_float(cls, module: Any, use_precomputed_fake_quant: bool = False) -> nn.Module:
        """What torch.ao.quantization calls. The module's `qconfig` names the dtypes."""
        if not getattr(module, "qconfig", None):
            raise ValueError("the collection needs a qconfig, which names the dtypes.")
        config = module.qconfig
        per_table = getattr(config, "per_table_weight_dtype", None)
        return _quantized(module, config.weight().dtype, per_table, config.activation().dtype)


class EmbeddingBagCollection(_FromFloat, quantized.QuantEmbeddingBagCollection):
    pass


class EmbeddingCollection(_FromFloat, quantized.QuantEmbeddingCollection):
    pass


def quantize_inference_model(model: Model, *args: Any, **kwargs: Any) -> Model:
    model = quantize.quantize_inference_model(model, *args, **kwargs)
    return convert_to_adapters(model, EmbeddingBagCollection, EmbeddingCollection)


def quantize_embeddings(
    module: Model,
    dtype: Dtype,
    inplace: bool,
    additional_qconfig_spec_keys: Sequence[type[nn.Module]] | None = None,
    additional_mapping: Mapping[type[nn.Module], type[nn.Module]] | None = None,
    output_dtype: torch.dtype = torch.float32,
    per_table_weight_dtype: Mapping[str, Dtype] | None = None,
) -> Model:
    """Quantize plain pooled collections, and the kinds that both `additional_` arguments name."""
    kinds: list[type[nn.Module]] = [plain.EmbeddingBagCollection]
    for kind, target in (additional_mapping or {}).items():
        if target not in (EmbeddingBagCollection, EmbeddingCollection):
            raise ValueError(f"jagrec quantizes to its own collections, and not to {target!r}.")
        if kind in (additional_qconfig_spec_keys or ()):
            kinds.append(kind)
    module = module if inplace else copy.deepcopy(module)
    chosen: list[Any] = [part for part in module.modules() if isinstance(part, tuple(kinds))]
    check_replaceable(module, chosen)
    return replace_collections(
        module, chosen, lambda c: _quantized(c, dtype, per_table_weight_dtype, output_dtype)
    )


def shard_quant_model(
    model: Model,
    world_size: int = 1,
    compute_device: str = "cuda",
    sharding_device: str = "meta",
    sharders: Sequence[Any] | None = None,
    device_memory_size: int | None = None,
    constraints: Mapping[str, ParameterConstraints] | None = None,
    ddr_cap: int | None = None,
) -> tuple[Model, ShardingPlan]:
    """Plan for one device, and move there. Weights are kept, whatever `sharding_device` is."""
    if world_size != 1:
        raise ValueError(
            f"world_size is {world_size}, and one jagrec process serves from one device. Start a "
            "rank for each, and use DistributedModelParallel."
        )
    topology = Topology(1, compute_device, device_memory_size, ddr_cap)
    plan = EmbeddingShardingPlanner(topology, constraints=constraints).plan(model, sharders)
    return model.to(compute_device), plan


def _quantized(
    source: Collection, dtype: Dtype, per_table: Mapping[str, Dtype] | None, output: torch.dtype
) -> Collection:
    own = {c.name: per_table[c.name] for c in source.configs if per_table and c.name in per_table}
    return quantize_inference_model(
        source, per_table_weight_dtype=own, quantization_dtype=dtype, output_dtype=output
    )

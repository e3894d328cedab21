"""Build a ranking model's network with its factory, and call it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.data.batching import Batcher
from jagrec.jagged import KeyedJaggedTensor
from jagrec.models.config import DEFAULT_MODEL, ModelConfig, is_users_own
from jagrec.models.features import Factory, FeatureSpec
from jagrec.modules.managed import manage_collisions
from jagrec.support.errors import InputError
from jagrec.tasks.ranking.checks import check_built


def build_network(
    factory: Factory,
    batcher: Batcher,
    config: ModelConfig,
    id_map: str | None,
    fitted: Mapping[str, Tensor],
) -> nn.Module:
    """Return the factory's module, with id maps if the batches have raw ids."""
    rows = dict(zip(batcher.keys, batcher.table_rows, strict=True))
    if batcher.num_labels > 1 and config.model != DEFAULT_MODEL and not is_users_own(config.model):
        raise InputError(f"{config.model} predicts one label. For several, leave out --model.")
    inputs = batcher.num_dense, rows, batcher.keys[batcher.singles :]
    network = factory(FeatureSpec(*inputs, config, batcher.histories, batcher.num_labels, fitted))
    check_built(network, rows, config, id_map)
    if id_map == "mch":
        manage_collisions(network, "mch", eviction_interval=config.eviction_interval)
    elif id_map == "mpzch":
        manage_collisions(
            network, "mpzch", **multi_probe_options(batcher.table_rows[0], config.ttl)
        )
    return network


def multi_probe_options(table_rows: int, ttl: int | None) -> dict[str, Any]:
    """An id with no row gets a reserved one, and so does not pass for some other id."""
    return {"ttl": ttl, "clock": "steps", "percent_reserved_slots": int(table_rows >= 100)}


def outputs_of(
    network: nn.Module, dense: Tensor, sparse: KeyedJaggedTensor, labels: int = 1, *more: Any
) -> Tensor:
    """Return [batch], or [batch, labels]. Training, scoring and exports all call it here."""
    try:
        outputs = network(dense, sparse, *more)
    except Exception as error:
        if isinstance(samples := dense.size(0), int) and samples == 0:
            error.add_note("This rank's share of the batch is empty. The model has to accept that.")
        raise
    if not isinstance(outputs, Tensor):
        raise InputError(f"the model returned a {type(outputs).__name__}, and not a tensor.")
    shape = outputs.shape or (1,)  # squeeze() leaves one sample no dimension.
    wanted = [(dense.size(0), labels), *([] if labels > 1 else [dense.shape[:1]])]
    if not torch.jit.is_tracing() and shape not in wanted:
        form = f"[batch, {labels}], for the labels" if labels > 1 else "[batch] or [batch, 1]"
        raise InputError(
            f"the model returned a tensor of {list(outputs.shape)} for {len(dense)} samples. It "
            f"has to be {form}."
        )
    return outputs.float() if labels > 1 else outputs.flatten().float()

"""Build a ranking model's network with its factory, and call it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.data.batching import Batcher
from jagrec.distributed.planner import collections_of
from jagrec.jagged import KeyedJaggedTensor
from jagrec.models.config import ModelConfig
from jagrec.models.features import Factory, FeatureSpec
from jagrec.modules.managed import manage_collisions
from jagrec.support.errors import InputError

_RESHAPING_NODES = ("Squeeze", "Unsqueeze", "View", "Reshape", "Select")


def build_network(
    factory: Factory, batcher: Batcher, config: ModelConfig, id_map: str | None
) -> nn.Module:
    """Return the factory's module, with id maps if the batches have raw ids."""
    rows = dict(zip(batcher.keys, batcher.table_rows, strict=True))
    network = factory(
        FeatureSpec(batcher.dense.width, rows, batcher.keys[batcher.singles :], config)
    )
    if not isinstance(network, nn.Module):
        raise InputError(f"{config.model} returned a {type(network).__name__}, not an nn.Module.")
    _check_tables(network, rows, config, id_map)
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


def outputs_of(network: nn.Module, dense: Tensor, sparse: KeyedJaggedTensor) -> Tensor:
    """Return the network's [batch] outputs. Training, scoring and exports all call it here."""
    outputs = network(dense, sparse)
    if not isinstance(outputs, Tensor):
        raise InputError(f"the model returned a {type(outputs).__name__}, and not a tensor.")
    if not torch.jit.is_tracing() and outputs.shape not in ((dense.size(0), 1), dense.shape[:1]):
        raise InputError(
            f"the model returned a tensor of {list(outputs.shape)} for {len(dense)} samples. It "
            "has to be [batch] or [batch, 1]."
        )
    return outputs.flatten().float()


def check_not_probabilities(outputs: Tensor) -> None:
    """Refuse outputs that come from a sigmoid. With a second one, a model would barely learn."""
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPING_NODES):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith("Sigmoid"):
        raise InputError("the model ends in a sigmoid, and has to return logits. Take it out.")


def _check_tables(
    network: nn.Module, rows: Mapping[str, int], config: ModelConfig, id_map: str | None
) -> None:
    tables = [table for part in collections_of(network).values() for table in part.configs]
    if not tables and (id_map or config.table_dtype != "fp32"):
        raise InputError("the model has no embedding collection for --id-map or --table-dtype.")
    for table in tables:
        if table.data_type.name.lower() != config.table_dtype:
            raise InputError(
                f"table '{table.name}' is {table.data_type.value}, and --table-dtype is "
                f"{config.table_dtype}. Make them agree, as features.tables() does."
            )
        # Exports describe one map for each key, so all tables of a key have to map it alike.
        if id_map and [rows.get(key) for key in table.feature_names] != [table.num_embeddings]:
            raise InputError(
                f"with --id-map {id_map}, table '{table.name}' has to serve one key, and have "
                "features.num_embeddings[key] rows."
            )

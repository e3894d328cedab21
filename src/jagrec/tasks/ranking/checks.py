"""Refuse a user's model that would train or load wrongly, and say what to change."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from jagrec.distributed.planner import collections_of
from jagrec.models.config import ModelConfig
from jagrec.modules.sparse_parts import sparse_parts_of
from jagrec.support import torch_compat
from jagrec.support.errors import InputError

# Autograd nodes whose output has the values of their input.
_PASSING_NODES = ("Squeeze", "Unsqueeze", "View", "Reshape", "Select", "Slice", "Clamp", "ToCopy")


def check_built(
    network: nn.Module, rows: Mapping[str, int], config: ModelConfig, id_map: str | None
) -> None:
    """Check what the factory has returned. `rows` is `FeatureSpec.num_embeddings`."""
    if not isinstance(network, nn.Module):
        raise InputError(f"{config.model} returned a {type(network).__name__}, not an nn.Module.")
    for name, parameter in network.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(
                f"'{name}' belongs to a lazy layer, which cannot be sharded or loaded. Give the "
                "layer its sizes, from features.num_dense and features.num_embeddings."
            )
    collections = collections_of(network).values()
    if not collections and (id_map or config.table_dtype != "fp32"):
        raise InputError("the model has no embedding collection for --id-map or --table-dtype.")
    for collection in collections:
        for table, weight in zip(collection.configs, collection.table_weights(), strict=True):
            if weight.is_meta and torch_compat.edit_count(weight):
                raise InputError(
                    f"table '{table.name}' was initialised on the meta device, where values are "
                    "lost. Set weight_init_min and weight_init_max, or init_fn, in its config."
                )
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


def check_not_probabilities(outputs: Tensor) -> None:
    """Refuse outputs that are probabilities already. With a sigmoid more, it would barely learn."""
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_PASSING_NODES):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(("Sigmoid", "Softmax")):
        raise InputError(
            "the model ends in a sigmoid or softmax, and has to return logits. Take it out."
        )


def check_loads(network: nn.Module, rebuilt: nn.Module, run: Callable[[nn.Module], Tensor]) -> None:
    """Refuse a network whose outputs depend on more than its `state_dict`. Collective.

    Args:
        network: In eval mode.
        rebuilt: Another result of its factory. It gets the network's state, and shares its tables.
    """
    shared = sparse_parts_of(network)
    for path in shared:
        rebuilt.set_submodule(path, nn.Module())
    state = network.state_dict()
    rebuilt.load_state_dict({key: state[key] for key in rebuilt.state_dict()}, assign=True)
    rebuilt.to(next(network.parameters()).device).eval()
    for path, part in shared.items():
        rebuilt.set_submodule(path, part)
    with torch.compiler.set_stance("force_eager"):
        outputs, again = run(network), run(rebuilt)
    if not torch.allclose(outputs, again, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise InputError(
            "the model would predict differently after saving and loading, so training has "
            "stopped. Look for state that is no parameter or persistent buffer, such as a step "
            "counter; layers in a plain list; a lambda that refers to self; or randomness in eval "
            "mode, such as F.dropout without training=self.training."
        )

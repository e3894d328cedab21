"""Checkpoints of a model and its optimizers, which load under any plan and number of ranks."""

import functools
import os
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.checkpoint import folder as checkpoint_folders
from jagrec.checkpoint.entries import check_shape, from_json, plain_name, to_json
from jagrec.checkpoint.optimizer_states import Optimizer, Optimizers, OptimizerStates
from jagrec.distributed.model_parallel import average_groups, ranks_of
from jagrec.idmaps.base import IdMap
from jagrec.modules.managed import maps_by_collection
from jagrec.support.errors import InputError
from jagrec.tables.sharded import phantom
from jagrec.tables.state_format import torchrec_format


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Write the folder `path`, or replace the checkpoint in it. Collective if `model` is sharded.

    It holds the weights, and the state and options of the fused optimizers and of `optimizer`.
    Each rank writes its own shards, so `path` has to be on a file system that all hosts share.
    """
    save(Path(path), model, optimizer, {})


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Load a checkpoint into `model`, its fused optimizers and `optimizer`, under any plan.

    It is collective if `model` is sharded.

    Raises:
        ValueError: If the checkpoint is damaged, or of another model or optimizer. All is checked
            first, so nothing has changed then.
    """
    load(Path(path), model, optimizer)


@torchrec_format(False)
def save(
    folder: Path,
    model: nn.Module,
    optimizer: Optimizers,
    metadata: Mapping[str, Any],
    with_weights: bool = True,
) -> None:
    """Save a checkpoint, with `metadata` in its document."""
    comm = ranks_of(model)
    average_groups(model)
    with comm.fail_together("save_checkpoint()"):
        states = OptimizerStates(model, optimizer)
        weights = model.state_dict() if with_weights else {}
        entries = {_key(name): value for name, value in weights.items()} | states.entries()
        tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
        _refuse_meta(tensors)
        values = {key: to_json(key, value) for key, value in entries.items() if key not in tensors}
        metadata = {**metadata, "values": values, "optimizers": states.describe()}
    checkpoint_folders.save(folder, comm, tensors, metadata)


@torchrec_format(False)
def load(
    folder: Path, model: nn.Module, optimizer: Optimizers, dry_run: bool = False
) -> dict[str, Any]:
    """Load a checkpoint, or in a dry run only check it. Return its document."""
    comm = ranks_of(model)
    with comm.fail_together("load_checkpoint()"), torch.inference_mode(False), torch.no_grad():
        document = checkpoint_folders.read_metadata(folder)
        weights, states = model.state_dict(), OptimizerStates(model, optimizer)
        _prepare_id_maps(folder, model, weights, document)
        resized = _tables_to_resize(model, document)
        targets = _weight_targets(folder, weights, document, resized)
        targets |= states.targets(folder, document, resized)
        wholes = {
            key: phantom(entry["shape"], torch.int8, torch.device("cpu"))
            for key, entry in document["tensors"].items()
            if key in targets and entry["shape"] != list(targets[key].shape)
        }
        checkpoint_folders.load(folder, document, targets | wholes, dry_run=True)
    if dry_run:
        return document
    if resized:
        for resize in resized.values():
            resize()
        return load(folder, model, optimizer)

    with comm.fail_together("load_checkpoint()"), torch.no_grad():
        checkpoint_folders.load(folder, document, targets, dry_run=False)
        for name in [name for name in weights if _key(name) not in targets]:
            weights[name] = from_json(document["values"][_key(name)])
        model.load_state_dict(weights)  # For modules whose state_dict is not their own tensors.
        states.restore(document)
    return document


@torchrec_format(False)
def load_optimizer_state(
    folder: Path, model: nn.Module, optimizer: Optimizers, resized: Container[str]
) -> None:
    """Load only the optimizers' state, and not their options. Further rows keep what they have."""
    with ranks_of(model).fail_together("loading the optimizers"), torch.no_grad():
        document, states = (
            checkpoint_folders.read_metadata(folder),
            OptimizerStates(model, optimizer),
        )
        targets = states.targets(folder, document, resized)
        for dry_run in True, False:
            checkpoint_folders.load(folder, document, targets, dry_run)
        states.restore({"optimizers": {name: {} for name in document["optimizers"]}})


def _key(name: str) -> str:
    return f"model/{plain_name(name)}"


def _prepare_id_maps(
    folder: Path, model: nn.Module, weights: dict[str, Any], document: Mapping[str, Any]
) -> None:
    """Check the maps' layouts before anything is loaded, and resize their entries in `weights`."""
    saved = document["tensors"]
    for path, id_map in model.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(id_map, IdMap) and (key := _key(f"{prefix}_layout")) in saved:
            layout = torch.zeros(saved[key]["shape"], dtype=torch.int64, device="cpu")
            checkpoint_folders.load(folder, document, {key: layout}, dry_run=True)
            checkpoint_folders.load(folder, document, {key: layout}, dry_run=False)
            id_map.check_layout(layout, prefix)
            start = key.removesuffix("_layout")
            shapes = {name.removeprefix(start): entry["shape"] for name, entry in saved.items()}
            weights |= {prefix + name: t for name, t in id_map.resized_entries(shapes).items()}


def _tables_to_resize(
    model: nn.Module, document: Mapping[str, Any]
) -> dict[str, Callable[[], None]]:
    """Return, by name, the growing tables that were saved with another number of rows."""
    names = {id(p): plain_name(name) for name, p in model.named_parameters()}
    found: dict[str, Callable[[], None]] = {}
    for collection, maps in maps_by_collection(model).items():
        for config, weight in zip(collection.configs, collection.table_weights(), strict=True):
            saved = document["tensors"].get(_key(name := names[id(weight)]), {}).get("shape", [0])
            grows = config.name in maps.by_table() and maps.by_table()[config.name].grows
            if grows and saved[1:] == [weight.size(1)] and saved[0] != len(weight):
                found[name] = functools.partial(maps.resize, collection, config.name, saved[0])
    return found


def _weight_targets(
    folder: Path, weights: Mapping[str, Any], document: Mapping[str, Any], resized: Container[str]
) -> dict[str, Tensor]:
    here = {_key(name): value for name, value in weights.items()}
    saved = {**document["values"], **document["tensors"]}
    for key in [*saved, *here]:
        if key.startswith("model/") and (key in here) != (key in saved):
            has, lacks = ("the model", "it") if key in here else ("it", "the model")
            raise InputError(
                f"{folder} is of another model: {has} has '{key.removeprefix('model/')}', and "
                f"{lacks} does not."
            )
    targets = {key: value for key, value in here.items() if isinstance(value, Tensor)}
    _refuse_meta(targets)
    for key, target in targets.items():
        if key.removeprefix("model/") not in resized:
            check_shape(folder, key, saved[key], target)
    return targets


def _refuse_meta(tensors: Mapping[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if tensor.is_meta:
            name = key.partition("/")[2]
            raise ValueError(
                f"'{name}' is on the meta device. Shard the model, or call to_empty()."
            )

"""Checkpoints of a model and its optimizers, which load under any plan and number of ranks."""

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jagrec.distributed import checkpoint_folders
from jagrec.distributed.model_parallel import ranks_of
from jagrec.errors import InputError
from jagrec.modules.fused import Fused
from jagrec.optim.fused import FusedOptimizer
from jagrec.optim.keyed import KeyedOptimizer
from jagrec.tables.optimizers import SWITCHES

Optimizer = torch.optim.Optimizer
_MEMBERS = ("params", "param_names")  # What in a param group is no option.
_TELLING = {"momentum", "betas", "lr_decay"}  # Options by which optimizers can be told apart.


class _Trained(NamedTuple):
    """A parameter's share of an optimizer."""

    parameter: Tensor
    states: dict[Tensor, Any]  # The optimizer's, in which this parameter may not be yet.
    group: dict[str, Any]
    is_fused: bool


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Write the folder `path`, or replace the checkpoint in it. Collective if `model` is sharded.

    It holds the weights, and the state and options of the fused optimizers and of `optimizer`.
    Each rank writes its own cells, so `path` has to be on a file system that all hosts share.
    """
    save(Path(path), model, optimizer, {})


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Collective if `model` is sharded. All is checked first, so if it raises nothing changed."""
    load(Path(path), model, optimizer)


def save(
    folder: Path, model: nn.Module, optimizer: Optimizer | None, facts: Mapping[str, Any]
) -> None:
    ranks = ranks_of(model)
    with ranks.together("save_checkpoint()"):
        entries = {f"model/{key}": value for key, value in model.state_dict().items()}
        trained = _trained(model, optimizer)
        for name, (parameter, states, _, _) in trained.items():
            entries |= {f"optimizer/{name}/{k}": v for k, v in states.get(parameter, {}).items()}
        tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
        if meta := [key for key, tensor in tensors.items() if tensor.is_meta]:
            raise ValueError(f"'{meta[0]}' is on the meta device, and has no values to save.")
        values = {key: _to_json(key, value) for key, value in entries.items() if key not in tensors}
        options = {
            name: {k: _to_json(f"{k} of {name}", v) for k, v in group.items() if k not in _MEMBERS}
            for name, (_, _, group, _) in trained.items()
        }
    frozen = [name for name, one in trained.items() if not one.parameter.requires_grad]
    contents = {"values": values, "options": options, "frozen": frozen}
    checkpoint_folders.save(folder, ranks, tensors, {**facts, **contents})


def load(
    folder: Path, model: nn.Module, optimizer: Optimizer | None, dry_run: bool = False
) -> dict[str, Any]:
    """Returns the checkpoint's document."""
    ranks = ranks_of(model)
    with ranks.together("load_checkpoint()"):
        document = checkpoint_folders.read_facts(folder)
        weights, trained = model.state_dict(), _trained(model, optimizer)
        saved = {**document["values"], **document["tensors"]}
        targets = _weight_targets(folder, weights, saved)
        by_parameter: dict[str, dict[str, Any]] = {name: {} for name in document["options"]}
        for key, entry in saved.items():
            if key.startswith("optimizer/"):
                name, _, slot = key.removeprefix("optimizer/").rpartition("/")
                by_parameter[name][slot] = entry
        states = {
            name: _state_targets(folder, name, one, by_parameter, document)
            for name, one in trained.items()
        }
        for name, state in states.items():
            targets |= {
                f"optimizer/{name}/{k}": v for k, v in state.items() if isinstance(v, Tensor)
            }
        _check_groups(folder, trained, document["options"])
        checkpoint_folders.load(folder, document, targets, dry_run=True)
    if dry_run:
        return document

    with ranks.together("load_checkpoint()"), torch.no_grad():
        checkpoint_folders.load(folder, document, targets, dry_run=False)
        for key in weights:
            weights[key] = targets.get(f"model/{key}", _from_json(saved[f"model/{key}"]))
        model.load_state_dict(weights)  # For modules whose state_dict is not their own tensors.
        _restore_optimizers(trained, states, document["options"])
        if isinstance(optimizer, KeyedOptimizer):
            optimizer.post_load_state_dict()
    return document


def _trained(model: nn.Module, optimizer: Optimizer | None) -> dict[str, _Trained]:
    """By the model's names, so that it does not matter how optimizers are wrapped or combined."""
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected one optimizer, and got a {type(optimizer).__name__}.")
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    fused = [module.fused_optimizer() for module in model.modules() if isinstance(module, Fused)]
    found: dict[str, _Trained] = {}
    for leaf in [*fused, *_leaves(optimizer)]:
        states, keys = leaf.state, {id(p): key for key, p in getattr(leaf, "params", {}).items()}
        members = {id(p): (p, group) for group in leaf.param_groups for p in group["params"]}
        for key, (parameter, group) in ({id(p): (p, {}) for p in states} | members).items():
            name = names.get(key, keys.get(key))
            if name is None:
                raise ValueError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that is not "
                    "the model's. Build it after sharding or fusing, from the model that you pass."
                )
            found.setdefault(
                name, _Trained(parameter, states, group, isinstance(leaf, FusedOptimizer))
            )
    return found


def _leaves(optimizer: Optimizer | None) -> Iterator[Optimizer]:
    if isinstance(optimizer, KeyedOptimizer):
        yield from (leaf for _, leaf in optimizer._leaves())
    elif optimizer is not None:
        yield optimizer


def _weight_targets(
    folder: Path, weights: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Tensor]:
    keys = [key.removeprefix("model/") for key in saved if key.startswith("model/")]
    for key in [*keys, *weights]:
        if key not in weights or f"model/{key}" not in saved:
            has, lacks = ("the model", "it") if key in weights else ("it", "the model")
            raise InputError(
                f"{folder} is of another model: {has} has '{key}', and {lacks} does not."
            )
    targets = {f"model/{k}": value for k, value in weights.items() if isinstance(value, Tensor)}
    for key, target in targets.items():
        if target.is_meta:
            raise ValueError(f"'{key}' is on the meta device. Shard the model, or call to_empty().")
        _check_shape(folder, key, saved[key], target)
    return targets


def _state_targets(
    folder: Path,
    name: str,
    trained: _Trained,
    by_parameter: Mapping[str, Mapping[str, Any]],
    document: Mapping[str, Any],
) -> dict[str, Any]:
    """The state that a parameter will have. Its tensors are the present ones, or new and empty."""
    current = trained.states.get(trained.parameter, {})
    if name not in by_parameter and not trained.is_fused:
        raise InputError(
            f"{folder} has no optimizer state for '{name}'. Load it with no optimizer."
        )
    saved, state = by_parameter.get(name, {}), {}
    # A table that has always been frozen has no state but its count of steps.
    may_differ = not trained.parameter.requires_grad or name in document["frozen"]
    if current and saved and set(current) - {"step"} != set(saved) - {"step"} and not may_differ:
        raise InputError(
            f"'{name}' has the optimizer state {sorted(current)}, and {folder} has "
            f"{sorted(saved)}. Give it the optimizer that it was saved with."
        )
    for slot, entry in saved.items():
        key = f"optimizer/{name}/{slot}"
        if key in document["values"]:
            state[slot] = _from_json(entry)
        elif isinstance(current.get(slot), Tensor):
            _check_shape(folder, key, entry, current[slot])
            state[slot] = current[slot]
        elif not trained.is_fused:
            state[slot] = _new_state(slot, entry, trained)
    return state


def _new_state(slot: str, entry: Mapping[str, Any], trained: _Trained) -> Tensor:
    dtype, device = getattr(torch, entry["dtype"]), trained.parameter.device
    if slot == "step" and not any(map(trained.group.get, ("fused", "capturable"))):
        device = torch.device("cpu")
    if slot == "step" and not dtype.is_floating_point:
        dtype = torch.float32  # A fused table counts in integers, and PyTorch does not.
    return torch.zeros(entry["shape"], dtype=dtype, device=device)


def _check_groups(
    folder: Path, trained: Mapping[str, _Trained], options: Mapping[str, Any]
) -> None:
    firsts: dict[int, str] = {}
    for name in (name for name in trained if name in options):
        group, first = trained[name].group, firsts.setdefault(id(trained[name].group), name)
        if options[first] != options[name]:
            raise InputError(
                f"'{first}' and '{name}' share their optimizer's options here, and have different "
                f"ones in {folder}. Give them the optimizers that they were saved with."
            )
        if odd := _TELLING & (set(group) ^ set(options[name])):
            raise InputError(
                f"'{name}' was saved in {folder} with another kind of optimizer: only one of the "
                f"two has the option '{min(odd)}'."
            )


def _restore_optimizers(
    trained: Mapping[str, _Trained], states: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    afresh = []
    for name, (parameter, all_states, group, is_fused) in trained.items():
        saved = {key: _from_json(value) for key, value in options.get(name, {}).items()}
        # A scheduler's initial_lr comes along, and how PyTorch implements a step stays.
        group.update({k: v for k, v in saved.items() if k not in SWITCHES and v is not None})
        if not is_fused:
            all_states.pop(parameter, None)
            all_states.update({parameter: states[name]} if states[name] else {})
            continue
        for slot in set(all_states[parameter]) - set(states[name]):
            initial = group.get("initial_accumulator_value", 0) if slot == "sum" else 0
            all_states[parameter][slot].fill_(initial)
            afresh += [name] * (slot != "step" and name not in options)
    if afresh:
        warnings.warn(
            f"the checkpoint has no optimizer state for '{afresh[0]}', so that starts afresh.",
            stacklevel=4,
        )


def _check_shape(folder: Path, key: str, entry: Any, target: Tensor) -> None:
    shape = entry.get("shape") if isinstance(entry, dict) else None
    if shape != list(target.shape):
        name = key.partition("/")[2]
        raise InputError(f"'{name}' has the shape {list(target.shape)}, and in {folder} {shape}.")


def _to_json(name: str, value: Any) -> Any:
    """What is no tensor goes into the document, since a checkpoint holds no pickle."""
    if isinstance(value, tuple):
        return {"__tuple__": [_to_json(name, item) for item in value]}
    if isinstance(value, list):
        return [_to_json(name, item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _to_json(name, item) for key, item in value.items()}
    if getattr(value, "shape", None) == ():
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"{name} cannot be saved: a {type(value).__name__} is neither a tensor nor JSON."
    )


def _from_json(value: Any) -> Any:
    if isinstance(value, dict) and "__tuple__" in value:
        return tuple(_from_json(value["__tuple__"]))
    if isinstance(value, dict):
        return {key: _from_json(item) for key, item in value.items()}
    return [_from_json(item) for item in value] if isinstance(value, list) else value

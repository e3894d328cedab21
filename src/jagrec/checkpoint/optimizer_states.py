"""Optimizer state and options in a checkpoint, under the names of the model's parameters.

So it does not matter how optimizers are wrapped or combined, or whether a table is fused.
"""

import warnings
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jagrec.checkpoint.entries import check_shape, from_json, plain_name, to_json
from jagrec.modules.fused import Fused
from jagrec.optim.fused import FusedOptimizer, state_for_training
from jagrec.optim.in_backward import optimizer_of
from jagrec.optim.keyed import KeyedOptimizer, KeyedOptimizerWrapper
from jagrec.support.errors import InputError
from jagrec.tables.optimizers import SWITCHES
from jagrec.tables.sharded import Sharded
from jagrec.tables.store import fused_tables

Optimizer = torch.optim.Optimizer
Optimizers = Optimizer | tuple[Optimizer, ...] | None
_MEMBERS = ("params", "param_names")  # The keys of a param group that are not options.


class _Trained(NamedTuple):
    """A parameter, with the optimizer and the param group that train it."""

    parameter: Tensor
    optimizer: Optimizer
    group: dict[str, Any]
    kind: str


class OptimizerStates:
    """The state of a model's fused and other in-backward optimizers, and of `optimizer`."""

    def __init__(self, model: nn.Module, optimizer: Optimizers) -> None:
        given = (
            optimizer if isinstance(optimizer, tuple) else () if optimizer is None else (optimizer,)
        )
        for one in given:
            if not isinstance(one, Optimizer):
                raise TypeError(f"expected one optimizer, and got a {type(one).__name__}.")
        names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
        fused = [Fused.fused_optimizer(m) for m in model.modules() if isinstance(m, Fused)]
        self._optimizers, self._trained = given, dict[str, _Trained]()
        self._loaded: dict[str, dict[str, Any]] = {}
        for parameter in model.parameters():
            if (own := optimizer_of(parameter)) is not None:
                (self._trained[names[id(parameter)]],) = _members(own)
        self._in_backward = set(self._trained)
        for leaf in [*fused, *(leaf for one in given for leaf in _leaves(one))]:
            keys = {id(parameter): key for key, parameter in getattr(leaf, "params", {}).items()}
            for trained in _members(leaf):
                name = names.get(id(trained.parameter), keys.get(id(trained.parameter)))
                if name is None:
                    raise ValueError(
                        f"the optimizer has a parameter of shape {list(trained.parameter.shape)} "
                        "that is not the model's. Build it after sharding or fusing, from the "
                        "model that you pass."
                    )
                self._trained.setdefault(name, trained)

    def entries(self) -> dict[str, Any]:
        states = self._states()
        return {_key(n, slot): value for n in states for slot, value in states[n].items()}

    def describe(self) -> dict[str, Any]:
        return {
            name: {
                "kind": kind,
                "options": {
                    k: to_json(f"{k} of {name}", v) for k, v in group.items() if k not in _MEMBERS
                },
            }
            for name, (_, _, group, kind) in self._trained.items()
        }

    def targets(
        self, folder: Path, document: Mapping[str, Any], resized: Container[str] = ()
    ) -> dict[str, Tensor]:
        """Check that the checkpoint fits. Returns the tensors to fill: present ones, or new.

        Args:
            resized: The parameters that may have another number of rows than they had.
        """
        self._check_optimizers(folder, document["optimizers"])
        saved: dict[str, dict[str, Any]] = {name: {} for name in document["optimizers"]}
        for key, entry in {**document["values"], **document["tensors"]}.items():
            if key.startswith("optimizer/"):
                name, _, slot = key.removeprefix("optimizer/").rpartition("/")
                saved[name][slot] = entry
        self._allocate_for_frozen_tables(saved)
        for name, current in self._states().items():
            slots, state = saved.get(name, {}), self._loaded.setdefault(name, {})
            # A table that has always been frozen has no state but its count of steps.
            if current and set(slots) - {"step"} not in (set(), set(current) - {"step"}):
                raise InputError(
                    f"'{name}' has the optimizer state {sorted(current)}, and {folder} has "
                    f"{sorted(slots)}. Give it the optimizer that it was saved with."
                )
            for slot, entry in slots.items():
                if name in resized and _key(name, slot) in document["tensors"] and entry["shape"]:
                    entry = entry | {"shape": [len(self._trained[name][0]), *entry["shape"][1:]]}
                if _key(name, slot) in document["values"]:
                    state[slot] = from_json(entry)
                elif isinstance(current.get(slot), Tensor):
                    check_shape(folder, _key(name, slot), entry, current[slot])
                    state[slot] = current[slot]
                else:
                    state[slot] = _new_state(slot, entry, self._trained[name])
        found = ((_key(n, k), v) for n, state in self._loaded.items() for k, v in state.items())
        return {key: value for key, value in found if isinstance(value, Tensor)}

    def restore(self, document: Mapping[str, Any]) -> None:
        """Give the optimizers their options and state, once the targets have been filled."""
        saved, current = document["optimizers"], self._states()
        for name, (parameter, optimizer, group, _) in self._trained.items():
            for option, value in from_json(saved.get(name, {}).get("options", {})).items():
                if isinstance(group.get(option), Tensor):
                    group[option].fill_(value)
                elif option not in SWITCHES:  # How PyTorch implements a step stays as it is.
                    group[option] = value
            if isinstance(optimizer, FusedOptimizer):
                for slot in set(current[name]) - set(self._loaded[name]):
                    initial = 0 if slot == "step" else group.get("initial_accumulator_value", 0)
                    current[name][slot].fill_(initial)
            elif self._loaded[name]:
                optimizer.state[parameter] = self._loaded[name]
            else:
                optimizer.state.pop(parameter, None)
        if afresh := [name for name in current if name not in saved and len(current[name]) > 1]:
            warnings.warn(
                f"the checkpoint has no optimizer state for '{afresh[0]}', so that starts afresh.",
                stacklevel=4,
            )
        for optimizer in self._optimizers:
            if isinstance(optimizer, KeyedOptimizer):
                optimizer.post_load_state_dict()

    def _states(self) -> dict[str, dict[str, Any]]:
        optimizers = {trained.optimizer for trained in self._trained.values()}
        states = {optimizer: optimizer.state for optimizer in optimizers}
        return {n: states[t.optimizer].get(t.parameter, {}) for n, t in self._trained.items()}

    def _check_optimizers(self, folder: Path, saved: Mapping[str, Any]) -> None:
        firsts: dict[int, str] = {}
        for name, (_, optimizer, group, kind) in self._trained.items():
            if name not in saved:
                if isinstance(optimizer, FusedOptimizer) or name in self._in_backward:
                    continue
                raise InputError(
                    f"{folder} has no optimizer state for '{name}'. Load it with no optimizer."
                )
            if saved[name]["kind"] != kind:
                raise InputError(
                    f"'{name}' is trained by {kind}, and in {folder} by {saved[name]['kind']}. "
                    "Give it the optimizer that it was saved with."
                )
            if saved[first := firsts.setdefault(id(group), name)] != saved[name]:
                raise InputError(
                    f"'{first}' and '{name}' share their optimizer's options here, and have "
                    f"different ones in {folder}. Give them the optimizers they were saved with."
                )

    def _allocate_for_frozen_tables(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Allocate state for frozen tables that were saved with some: they may be unfrozen."""
        for name, (parameter, optimizer, _, _) in self._trained.items():
            is_frozen = not parameter.requires_grad
            if is_frozen and isinstance(optimizer, FusedOptimizer) and len(saved.get(name, ())) > 1:
                state_for_training(*fused_tables()[id(parameter)])


def _key(name: str, slot: str) -> str:
    return f"optimizer/{name}/{slot}"


def _leaves(optimizer: Optimizer) -> list[Optimizer]:
    if isinstance(optimizer, KeyedOptimizer):
        return [leaf for _, leaf in optimizer.leaves()]
    return [optimizer]


def _members(leaf: Optimizer) -> Iterator[_Trained]:
    inner = leaf.optimizer if isinstance(leaf, KeyedOptimizerWrapper) else leaf
    kinds = [type(inner).__name__] * len(leaf.param_groups)
    if isinstance(leaf, FusedOptimizer):
        kinds = [choice.family for choice in leaf.store.optimizers if choice.options["params"]]
    for group, kind in zip(leaf.param_groups, kinds, strict=True):
        yield from (_Trained(parameter, leaf, group, kind) for parameter in group["params"])
    if not leaf.param_groups:  # A warm-up's count of steps.
        yield from (_Trained(counter, leaf, {}, "counter") for counter in leaf.state)


def _new_state(slot: str, entry: Mapping[str, Any], trained: _Trained) -> Tensor:
    dtype, device = getattr(torch, entry["dtype"]), trained.parameter.device
    if isinstance(trained.parameter, Sharded) and entry["shape"] == list(trained.parameter.shape):
        return torch.zeros_like(trained.parameter, dtype=dtype)
    if slot == "step" and not any(map(trained.group.get, ("fused", "capturable"))):
        device = torch.device("cpu")
    if slot == "step" and not dtype.is_floating_point:
        dtype = torch.float32  # A fused table counts in integers, and PyTorch does not.
    return torch.zeros(entry["shape"], dtype=dtype, device=device)

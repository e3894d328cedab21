"""Keyed optimizers under torch.distributed.checkpoint's get_state_dict and set_state_dict.

Those need an optimizer's state by position, where a keyed optimizer has it by name, and they gather
only DTensors. Neither has a hook for that, so the callee has to see who calls.
"""

import copy
import inspect
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jagrec.optim.keyed import KeyedOptimizer

_MODULE = "torch.distributed.checkpoint.state_dict"
_UNGROUPED = "ungrouped_state"


def dcp_options() -> Any:
    """The StateDictOptions of such a call, or None if there is none on the stack."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == _MODULE:
            for value in frame.f_locals.values():
                if isinstance(value, frame.f_globals["StateDictOptions"]):
                    return value
    return None


def state_by_position(optimizer: "KeyedOptimizer", is_whole: bool) -> dict[str, Any]:
    """The state_dict in torch.optim's form. With `is_whole`, sharded state is gathered."""
    found, names = {}, _names(optimizer)
    for _, leaf in optimizer._leaves():
        # PyTorch loads only into state that exists, and makes that only if there is none at all.
        if not leaf.state and all(parameter.grad is None for parameter in leaf.params.values()):
            leaf._create_state(())
        state = leaf.state
        for parameter in leaf.params.values():
            own = dict(state.get(parameter, {}))
            found[names[id(parameter)]] = leaf._whole(own) if is_whole else own
    states: dict[int, Any] = {}
    groups = []
    for group in optimizer.param_groups:
        first = len(states)
        for parameter in group["params"]:
            states[len(states)] = found.pop(names[id(parameter)])
        groups.append(copy.deepcopy({**group, "params": list(range(first, len(states)))}))
    if found:  # Such as a warm-up's count of steps. PyTorch keeps only parameters and groups.
        groups[0][_UNGROUPED] = found
    return {"state": states, "param_groups": groups}


def renamed_by_position(optimizer: "KeyedOptimizer", saved: Mapping[str, Any]) -> dict[str, Any]:
    """The state_dict in the keyed form. PyTorch omits frozen parameters, so they keep theirs."""
    names, current, groups = _names(optimizer), optimizer.state, []
    states: dict[str, Any] = {}
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        groups.append({**theirs, "params": [names[id(parameter)] for parameter in ours["params"]]})
        states |= groups[-1].pop(_UNGROUPED, {})
        for key, parameter in zip(theirs["params"], ours["params"], strict=True):
            kept = {} if parameter.requires_grad else current.get(parameter, {})
            states[names[id(parameter)]] = saved["state"].get(key, kept)
    if missing := sorted(set(names.values()) - set(states)):
        raise ValueError(
            f"the saved state has nothing for '{missing[0]}'. Save and load it without "
            "flatten_optimizer_state_dict."
        )
    return {"state": states, "param_groups": groups}


def _names(optimizer: "KeyedOptimizer") -> dict[int, str]:
    return {id(parameter): name for name, parameter in optimizer.params.items()}

"""Keyed optimizers under torch.distributed.checkpoint's get_state_dict and set_state_dict.

Those need an optimizer's state by position, where a keyed optimizer has it by name, and they gather
only DTensors. Neither has a hook for that, so the optimizer inspects the call stack.
"""

import copy
import inspect
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

_MODULE = "torch.distributed.checkpoint.state_dict"
_UNGROUPED = "ungrouped_state"


def dcp_options() -> Any:
    """Return the StateDictOptions of such a call, or None if there is none on the stack."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == _MODULE:
            for value in frame.f_locals.values():
                if isinstance(value, frame.f_globals["StateDictOptions"]):
                    return value
    return None


def state_by_position(
    states: dict[str, Any], params: Mapping[str, Tensor], param_groups: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Return a state_dict in torch.optim's form, from the `states` of parameters by name."""
    names = {id(parameter): name for name, parameter in params.items()}
    by_position: dict[int, Any] = {}
    groups = []
    for group in param_groups:
        first = len(by_position)
        for parameter in group["params"]:
            by_position[len(by_position)] = states.pop(names[id(parameter)])
        groups.append(copy.deepcopy({**group, "params": list(range(first, len(by_position)))}))
    if states:  # Such as a warm-up's count of steps. PyTorch keeps only parameters and groups.
        groups[0][_UNGROUPED] = states
    return {"state": by_position, "param_groups": groups}


def state_by_name(
    saved: Mapping[str, Any],
    params: Mapping[str, Tensor],
    current: Mapping[Tensor, Any],
    param_groups: Sequence[Mapping[str, Any]],
) -> dict[str, Any]:
    """Return `saved` in the keyed form. PyTorch omits frozen parameters, so they keep theirs."""
    names, groups = {id(parameter): name for name, parameter in params.items()}, []
    states: dict[str, Any] = {}
    for theirs, ours in zip(saved["param_groups"], param_groups, strict=True):
        groups.append({**theirs, "params": [names[id(parameter)] for parameter in ours["params"]]})
        states |= groups[-1].pop(_UNGROUPED, {})
        for key, parameter in zip(theirs["params"], ours["params"], strict=True):
            kept = {} if parameter.requires_grad else current.get(parameter, {})
            states[names[id(parameter)]] = saved["state"].get(key, kept)
    if missing := sorted(set(params) - set(states)):
        raise ValueError(
            f"the saved state has nothing for '{missing[0]}'. Save and load it without "
            "flatten_optimizer_state_dict."
        )
    return {"state": states, "param_groups": groups}

"""Tell whether torch.distributed.checkpoint's get_state_dict or set_state_dict is the caller.

They need an optimizer's state by position, where a keyed optimizer has it by name, and they gather
only DTensors. Neither has a hook for that, so the callee has to look.
"""

import inspect
import traceback
from typing import Any

_MODULE = "torch.distributed.checkpoint.state_dict"


def dcp_options() -> Any:
    """The StateDictOptions of such a call, or None if there is none on the stack."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == _MODULE:
            for value in frame.f_locals.values():
                if isinstance(value, frame.f_globals["StateDictOptions"]):
                    return value
    return None

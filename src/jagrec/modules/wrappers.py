"""What DistributedDataParallel and AveragedModel need in order to be right around a collection.

Neither tells a module that it has been wrapped, so PyTorch's hook for new submodules does.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from jagrec.idmaps.base import IdMap
from jagrec.optim.in_backward import any_optimizer_is_applied, optimizer_of
from jagrec.support import torch_compat
from jagrec.tables.offload.tensor import Offloaded
from jagrec.tables.sharded import Sharded
from jagrec.tables.store import fused_tables


@functools.cache
def watch_wrappers() -> None:
    register_module_module_registration_hook(_when_wrapped)


def check_running_wrapper() -> None:
    """Check a model that was fused, thawed or given an optimizer after it was wrapped."""
    wrapper = torch_compat.running_data_parallel()
    if wrapper is not None:
        _check_data_parallel(wrapper, wrapper.module)


def _when_wrapped(wrapper: nn.Module, name: str, model: Any) -> None:
    if isinstance(wrapper, DistributedDataParallel) and name == "module":
        _check_data_parallel(wrapper, model)
    elif isinstance(wrapper, AveragedModel) and name == "module" and _id_maps(model):
        wrapper.update_parameters = functools.partial(_update_average, wrapper)  # type: ignore[method-assign]


def _check_data_parallel(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    fused = fused_tables()
    if wrapper.process_group.size() == 1 or not (fused or any_optimizer_is_applied()):
        return
    for name, parameter in model.named_parameters():
        steps_itself = id(parameter) in fused or optimizer_of(parameter) is not None
        if isinstance(parameter, Sharded | Offloaded):
            cause = f"is {type(parameter).__name__.lower()}, and cannot be sent to other ranks"
        elif steps_itself and parameter.requires_grad:
            cause = "has an optimizer of its own, which would get only this rank's gradient"
        else:
            continue
        if name not in wrapper.parameters_to_ignore:
            raise ValueError(
                f"DistributedDataParallel cannot take '{name}': it {cause}. Use "
                "jagrec.DistributedModelParallel alone. It also averages the dense gradients, and "
                "its plan can keep tables data_parallel."
            )


def _update_average(average: AveragedModel, model: nn.Module) -> None:
    """Average the weights, and copy the id maps: a mean of ids is no id."""
    type(average).update_parameters(average, model)
    with torch.no_grad():
        for ours, theirs in zip(_id_maps(average.module), _id_maps(model), strict=True):
            ours.load_state_dict(theirs.state_dict())


def _id_maps(model: nn.Module) -> list[IdMap]:
    return [module for module in model.modules() if isinstance(module, IdMap)]

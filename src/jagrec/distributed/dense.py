"""The dense part of a sharded model, of which every rank has a copy."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.engine.ranks import Ranks
from jagrec.optim.in_backward import renew_hook, step_postponed


def dense_modules(model: nn.Module, tables: Collection[int]) -> Iterator[tuple[str, nn.Module]]:
    """Those with parameters or buffers of their own, other than the weights with these ids."""
    for path, module in model.named_modules():
        if any(id(tensor) not in tables for tensor in own_tensors(module).values()):
            yield path, module


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def check_dense(path: str, module: nn.Module, may_initialise: bool) -> None:
    name = f"'{path}'" if path else "the model"
    if getattr(module, "sparse", False) is True:
        raise ValueError(
            f"{name} has sparse gradients, which cannot be averaged as dense ones. Declare it in "
            "an embedding collection, or pass sparse=False."
        )
    for key, tensor in own_tensors(module).items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"'{key}' of {name} has no shape yet. Run the model once first.")
        if tensor.is_meta and not (may_initialise and _resetter(module)):
            cause = "it has no reset_parameters()" if may_initialise else "init_parameters is False"
            raise ValueError(
                f"'{key}' of {name} is on the meta device, and {cause}. Build that module on a "
                "real device."
            )


def materialise(modules: list[nn.Module], device: torch.device) -> None:
    """Bring the modules to `device`, and give what was on the meta device its initial values.

    A parameter stays the object that it was, so ties and optimizers hold.
    """
    everything = {id(t): t for module in modules for t in own_tensors(module).values()}
    fresh = {key for key, tensor in everything.items() if tensor.is_meta}
    for key in fresh:
        _give_memory(everything[key], device)
    for module in modules:
        tensors = own_tensors(module).values()
        if any(id(tensor) in fresh for tensor in tensors):
            kept = [(t, t.detach().clone()) for t in tensors if id(t) not in fresh]
            _resetter(module)()
            for tensor, values in kept:
                tensor.detach().copy_(values)
        module._apply(lambda tensor: tensor.to(device), recurse=False)


def copy_from_first_rank(ranks: Ranks, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        values = tensor.data.contiguous()  # Through .data, so that saved graphs stay valid.
        ranks.broadcast(values, 0)
        tensor.data.copy_(values)


class AfterAveraging:
    """Steps dense in-backward optimizers, and keeps buffers such as running means equal."""

    def __init__(self, ranks: Ranks, modules: list[nn.Module]) -> None:
        self._ranks = ranks
        self._modules = [module for module in modules if list(module.buffers(recurse=False))]

    def __call__(self, reached: list[Tensor]) -> None:
        for parameter in reached:
            step_postponed(parameter)
        buffers = [buffer for m in self._modules for buffer in m.buffers(recurse=False)]
        copy_from_first_rank(self._ranks, buffers)


def _resetter(module: nn.Module) -> Any:
    # Attention and transformer layers keep theirs private.
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _give_memory(tensor: Tensor, device: torch.device) -> None:
    real = torch.zeros_like(tensor, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    # swap_tensors, without its refusal of a tensor that an optimizer's registry refers to.
    torch._C._swap_tensor_impl(tensor, real)
    renew_hook(tensor)

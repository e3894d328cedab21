"""When a module may hand its tensors to kernels that PyTorch cannot see into."""

from typing import Any

import torch
from torch import Tensor, nn

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.graphs import is_exporting
from jagrec.support import torch_compat


def kernels_can_take(*tensors: Tensor | None) -> bool:
    """Whether these are plain float32 on a CPU, with no tracer, autocast or transform at work."""
    if is_exporting() or torch.is_autocast_enabled("cpu"):
        return False
    if torch_compat.is_transformed():
        return False
    is_compiling = torch.compiler.is_dynamo_compiling()
    if not is_compiling and (torch.jit.is_tracing() or torch_compat.has_dispatch_mode()):
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype is not torch.float32:
            return False
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
            return False
        if not is_compiling and not torch_compat.memory_is_its_values(tensor):
            return False
    return True


def check_real_batch(features: KeyedJaggedTensor) -> None:
    """Refuse fake tensors, which have no memory, and make_fx, which cannot record kernels."""
    tensors = list(features.raw_tensors())
    is_recorded = False
    if torch_compat.has_dispatch_mode():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        is_recorded = get_proxy_mode() is not None
        tensors.append(torch.empty(0))  # Fake, in a fake mode.
    for tensor in tensors:
        if tensor is not None and type(tensor) is not Tensor:
            is_recorded |= type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_recorded:
        raise TypeError(
            "fused collections and id maps need ordinary tensors, and cannot run on fake or "
            "wrapped ones or under make_fx. Use a plain collection without id maps for that."
        )


def is_bare(layer: Any, kind: type[nn.Module]) -> bool:
    """Whether calling it would run the forward method of `kind`, and nothing else."""
    return type(layer) is kind and not (
        "forward" in layer.__dict__ or torch_compat.runs_hooks(layer)
    )

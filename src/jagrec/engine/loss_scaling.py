"""Detect a scaled loss, which must not reach an optimizer that steps within backward().

There are two signs of one: a GradScaler has scaled the loss, or tables were looked up under float16
autocast, which also gives away a scaler of the user's own.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jagrec.engine.backward_pass import current_pass
from jagrec.support import torch_compat
from jagrec.support.devices import GPU_TYPES


def is_float16_autocast() -> bool:
    if not torch_compat.is_any_autocast_enabled():
        return False
    enabled = filter(torch.is_autocast_enabled, ("cpu", *GPU_TYPES))
    return torch.float16 in map(torch.get_autocast_dtype, enabled)


def mark_as_scaled(tensors: Iterable[Any]) -> None:
    """Count any backward pass through one of these tensors as that of a scaled loss."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(_mark_pass)


@functools.cache
def watch_loss_scalers() -> None:
    """Wrap GradScaler.scale, which has no hook, so that it marks what it returns."""
    scale: Any = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def scale_and_mark(self: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if self.is_enabled():
            is_compiling = torch.compiler.is_compiling()
            mark = torch.compiler.disable(mark_as_scaled) if is_compiling else mark_as_scaled
            mark(scaled if isinstance(scaled, list | tuple) else [scaled])
        return scaled

    torch.amp.GradScaler.scale = scale_and_mark  # type: ignore[method-assign]


def _mark_pass(_: Any) -> None:
    current_pass().is_scaled = True

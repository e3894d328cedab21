"""The precision of the MLPs' and cross layers' matrix products in training.

Weights, the interaction, the last layer and the loss stay in float32. Without the units for a
precision, PyTorch's own products are up to 30 times slower than float32's. So the operands are
then rounded in the same way, and multiplied as float32.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.machine.system import cpu_features
from jagrec.modules.linear import Layer, through_layers
from jagrec.support import torch_compat
from jagrec.support.errors import InputError, PerformanceWarning

_UNITS = {"bf32": "AMX", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Precision:
    """One of "fp32", "bf32", "bf16" and "fp16", and whether the hardware has units for it."""

    name: str = "fp32"
    is_native: bool = True

    def _cast(self, tensor: Tensor) -> Tensor:
        """An operand of a 16-bit product, or its result. The gradient is rounded too."""
        if self.name not in ("bf16", "fp16"):
            return tensor
        narrow = tensor.to(torch.bfloat16 if self.name == "bf16" else torch.float16)
        return narrow if self.is_native else narrow.float()

    def apply(self, input: Tensor, layers: Sequence[Layer]) -> Tensor:
        """Apply the layers in this precision. The result may have 16 bits."""
        if self.name == "fp32" or (self.name == "bf32" and self.is_native):
            return through_layers(input, layers)
        input = self._cast(input)
        for weight, bias, relu in layers:
            if self.name == "bf32":
                layer = Layer(_Rounded.apply(weight), bias, relu)
                input = _RoundedGradient.apply(through_layers(_Rounded.apply(input), [layer]))
            else:
                layer = Layer(self._cast(weight), None if bias is None else self._cast(bias), relu)
                input = self._cast(through_layers(input, [layer]))
        return input

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Wrap a forward and backward pass, since oneDNN takes bf32 from a global switch."""
        if self != Precision("bf32"):
            yield
            return
        switch = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        before, switch.fp32_precision = switch.fp32_precision, "bf16"
        try:
            yield
        finally:
            switch.fp32_precision = before


class HasProducts(nn.Module):
    """A module whose matrix products follow `set_precision`."""

    _precision = Precision()

    def is_in_float32(self) -> bool:
        return self._precision.name == "fp32"

    def _through(self, input: Tensor, layers: Sequence[Layer]) -> Tensor:
        output = self._precision.apply(input, layers)
        return output if self.is_in_float32() else output.float()


def set_precision(model: nn.Module, name: str, device: torch.device) -> Precision:
    """Set the precision of a model's products. It is no part of the model's state."""
    if name == "bf32" and device.type != "cpu":
        raise InputError(f"--precision bf32 is oneDNN's, for CPUs. On {device.type}, use bf16.")
    precision = Precision(name, has_units(name, device))
    if not precision.is_native:
        warnings.warn(
            f"this {device.type.upper()} has no {_UNITS[name]} units, so {name} is emulated: the "
            "operands are rounded as they would be, and it is slower than fp32.",
            PerformanceWarning,
            stacklevel=1,
        )
    for module in model.modules():
        if isinstance(module, HasProducts):
            module._precision = precision
    return precision


def has_units(name: str, device: torch.device) -> bool:
    if name == "fp32":
        return True
    if device.type == "cuda":
        return name == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # This says only that oneDNN may be called. It has slow paths for processors with no units.
    is_allowed = torch_compat.onednn_takes(torch.float16 if name == "fp16" else torch.bfloat16)
    return is_allowed and _UNITS[name] in cpu_features()


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return tensor.bfloat16().float()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


class _RoundedGradient(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient.bfloat16().float()

"""What jagged tensors need within the graphs of torch.fx, torch.compile and torch.export."""

from typing import Any

import torch
from torch import Tensor, fx


class Traceable(fx.ProxyableClassMeta):
    """torch.fx records the making of an instance as one call.

    The base class does so too, but logs a warning whenever anything is made.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is tuple and value:  # Inverse indices are a pair of keys and a tensor.
                value = value[-1]
            if isinstance(value, fx.Proxy):
                return value.tracer.create_proxy("call_function", cls, args, kwargs)
        return type.__call__(cls, *args, **kwargs)


def is_fx_tracing() -> bool:
    """Whether torch.fx.symbolic_trace is running. PyTorch has no public name for this."""
    return fx._symbolic_trace.is_fx_symbolic_tracing()


def is_in_a_graph() -> bool:
    if torch.jit.is_scripting():
        return False
    else:  # TorchScript skips only this form.
        return torch.compiler.is_compiling()


def require(conditions: Tensor, message: str) -> None:
    """A graph cannot read a tensor. This makes it raise a RuntimeError unless all are true."""
    torch._assert_async(conditions.all(), message)

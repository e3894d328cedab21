"""What jagged tensors need within the graphs of torch.fx, torch.compile and torch.export."""

from typing import Any

import torch
from torch import Tensor, fx


class Traceable(fx.ProxyableClassMeta):
    """torch.fx records the making of an instance as one call.

    The base class does so too, but logs a warning whenever anything is made.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if is_fx_tracing():
            found: list[Any] = []
            fx.node.map_aggregate((args, kwargs), found.append)
            if proxy := [value for value in found if isinstance(value, fx.Proxy)][:1]:
                return proxy[0].tracer.create_proxy("call_function", cls, args, kwargs)
        return type.__call__(cls, *args, **kwargs)


def is_fx_tracing() -> bool:
    return fx._symbolic_trace._is_fx_tracing_flag


def is_in_a_graph() -> bool:
    if torch.jit.is_scripting():
        return False
    else:  # TorchScript skips only this form.
        return torch.compiler.is_compiling()


def require(conditions: Tensor, message: str) -> None:
    """A graph cannot read a tensor. This makes it raise a RuntimeError unless all are true."""
    torch._assert_async(conditions.all(), message)

"""What jagged tensors need within the graphs that PyTorch traces, compiles and exports."""

import abc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from jagrec.support import torch_compat


class Traceable(fx.ProxyableClassMeta):
    """A metaclass with which torch.fx records the making of an instance as one call.

    The base class does so too, but logs a warning whenever anything is made.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is tuple and value:  # Inverse indices are a pair of keys and a tensor.
                value = value[-1]
            if isinstance(value, fx.Proxy):
                return value.tracer.create_proxy("call_function", cls, args, kwargs)
        return type.__call__(cls, *args, **kwargs)


class AbstractTraceable(abc.ABCMeta, Traceable):
    """The same for a class with an abstract base."""


@torch.jit.unused
def is_symbolic(value: Any) -> bool:
    """Whether torch.fx is tracing it, or an item of it."""
    return _proxy_in(value) is not None


def recorded(function: Callable[..., Any], *args: Any) -> Any:
    """Have torch.fx record one call of a function, whose checks it could not follow."""
    tracer = next(proxy.tracer for proxy in map(_proxy_in, args) if proxy is not None)
    return tracer.create_proxy("call_function", function, args, {})


def expose_static_methods(kind: type) -> None:
    """Make them names of their module too, or a graph that calls one could not be pickled."""
    for name, member in vars(kind).items():
        if isinstance(member, staticmethod):
            member.__func__.__qualname__ = name
            setattr(sys.modules[kind.__module__], name, member.__func__)


def _proxy_in(value: Any) -> fx.Proxy | None:
    items = list(value.values()) if isinstance(value, dict) else value
    for item in items if isinstance(items, (list, tuple)) else [items]:
        if isinstance(item, fx.Proxy):
            return item
    return None


@torch_compat.run_when_traced
def is_exporting() -> bool:
    """Whether torch.export is tracing. In torch 2.11, PyTorch's own test holds in compile too."""
    return torch.compiler.is_exporting()


def is_in_a_graph() -> bool:
    """Whether torch.compile, torch.export or torch.jit.trace is tracing this call."""
    if torch.jit.is_scripting():
        return False
    else:  # TorchScript skips only this form.
        return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_recorded() -> bool:
    """Whether the graph will run by itself: from torch.export, torch.jit.trace or ONNX."""
    if torch.jit.is_scripting():
        return False
    else:
        return is_exporting() or torch.jit.is_tracing()


def guarded(integers: Tensor, conditions: Tensor, message: str) -> Tensor:
    """Return `integers`, in a form that makes the graph fail unless all conditions are true.

    ONNX and torch.jit.trace drop assertions. So a zero is added, read at the number of failures
    from a tensor of one element, and any runtime refuses to read past the end of that.
    """
    if not torch.jit.is_tracing():
        torch_compat.require(conditions, message)
    if not is_recorded():
        return integers
    failures = conditions.logical_not().long().sum().unsqueeze(0)
    return integers + integers.new_zeros([1]).index_select(0, failures)


def of_any_size(batch_size: int) -> int:
    """The same number, in a form that torch.export does not tie to an example of one sample."""
    if torch.jit.is_scripting():
        return batch_size
    else:
        return _untied(batch_size) if is_exporting() else batch_size


def _untied(size: Any) -> int:
    """Hide a size of 1 behind item(). Other sizes stay, since code cannot branch on the result."""
    if torch.compiler.is_dynamo_compiling():
        shapes = torch.fx.experimental.symbolic_shapes
        if not shapes.has_static_value(size) and shapes.guard_or_false(size == 1):
            raise ValueError("export with strict=False, or from an example of at least 2 samples.")
        return size
    if not isinstance(size, torch.SymInt) or torch_compat.example_value(size) != 1:
        return size
    zero: Any = torch.zeros((), dtype=torch.int64, device="cpu")
    unknown = (zero + size).item()
    torch_compat.assume(unknown >= 0)
    return unknown


def run_of_each(lengths: Tensor, total: int) -> Tensor:
    """For runs of these lengths end to end, return the run that each position is in."""
    ends = lengths.cumsum(0)
    marks = lengths.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
    return marks.cumsum(0)[:total]

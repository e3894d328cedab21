"""What CPU kernels are written with. The modules of lowering/ define and describe each name."""

from typing import Any, TypeAlias

from jagrec.kernels.packed import packed_width
from jagrec.support.jit import Deferred

# What kernels annotate with. Numba, not the type checker, knows these types.
Span: TypeAlias = Any  # A pointer and a length, indexed like an array.
Vector: TypeAlias = Any  # A whole row as one float32 value.
Record: TypeAlias = Any  # One of records.py's.

TILE = 16  # The rows and columns that `transpose_tile` takes.
LANES = 16  # The words that `compare` takes.


def bits_of(element: str) -> int:
    """4 for "packed4", and 0 for whatever is no packed row."""
    return int(element.removeprefix("packed")) if element.startswith("packed") else 0


def width_of(element: str, dim: int) -> int:
    """The items that a row takes."""
    return packed_width(dim, bits) if (bits := bits_of(element)) else dim


def _intrinsic(module: str, name: str) -> Any:
    return Deferred(f"jagrec.kernels.cpu.lowering.{module}", name)


span_at = _intrinsic("spans", "span_at")
floats_on_stack = _intrinsic("spans", "floats_on_stack")
part = _intrinsic("spans", "part")
piece = _intrinsic("spans", "piece")
copy_span = _intrinsic("spans", "copy_span")
fetch_and_add = _intrinsic("spans", "fetch_and_add")
raise_to = _intrinsic("spans", "raise_to")

load = _intrinsic("vectors", "load")
store = _intrinsic("vectors", "store")
prefetch = _intrinsic("vectors", "prefetch")
prefetch_to_write = _intrinsic("vectors", "prefetch_to_write")
zeros = _intrinsic("vectors", "zeros")
sqrt = _intrinsic("vectors", "sqrt")
maximum = _intrinsic("vectors", "maximum")
total = _intrinsic("vectors", "total")
multiply_add = _intrinsic("vectors", "multiply_add")
relu_gradient = _intrinsic("vectors", "relu_gradient")
transpose_tile = _intrinsic("vectors", "transpose_tile")

compare = _intrinsic("masks", "compare")

call = _intrinsic("calls", "call")
call_with_words = _intrinsic("calls", "call_with_words")

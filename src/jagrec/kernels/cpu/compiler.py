"""Compile kernels to C functions, cache them on disk, and call them by address.

A kernel returns True when it has done its work. False means bad input or, since Numba's C wrapper
returns zero for an exception, a failed bounds check.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jagrec.kernels.cpu.spans import type_named
from jagrec.support.jit import compile_cached, target

_loaded: list[Any] = []  # Their machine code is freed with them.


def compile_kernel(function: Callable[..., bool], parameters: str) -> int:
    """The address of `function`, compiled for `parameters`, such as "Table float32[] int64"."""
    signature = types.boolean(*[type_named(name) for name in parameters.split()])
    compiler = functools.partial(numba.cfunc, signature)
    # Indexing a span or a record names no function, so their code is given as a dependency.
    compiled = compile_cached(compiler, function, [parameters, type_named])
    _loaded.append(compiled)
    return compiled.address


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the kernel at `address` with a tuple of exactly the types that it was compiled for."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return call_address(builder, args[0], cgutils.unpack_tuple(builder, args[1]))

    return types.boolean(types.int64, arguments), generate


def call_address(builder: Any, address: Any, values: list[Any]) -> Any:
    kind = ir.FunctionType(cgutils.bool_t, [value.type for value in values])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), values)


def converts_float16() -> bool:
    """Whether float16 conversions compile to instructions, and not to calls that nothing serves."""
    triple, _, features = target()
    return not triple.startswith("x86") or "+f16c" in features

"""Compile kernels to C functions, cache them on disk, and call them by address.

A kernel returns True when it has done its work. False means bad input or, since Numba's C wrapper
returns zero for an exception, a failed bounds check.
"""

import functools
import hashlib
import platform
import types as python_types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from jagrec.errors import PerformanceWarning
from jagrec.kernels.cpu.spans import type_named

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_loaded: list[Any] = []  # Their machine code is freed with them.

# For the small functions that kernels share. They are compiled as part of each caller.
inlined = numba.njit(inline="always", **_OPTIONS)


def compile_kernel(function: Callable[..., bool], parameters: str) -> int:
    """The address of `function`, compiled for `parameters`, such as "Table float32[] int64"."""
    signature = types.boolean(*[type_named(name) for name in parameters.split()])
    function = _with_unique_name(function, parameters)
    try:
        compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except Exception as error:
        # No folder is writable, the disk is full, or the cache is damaged. If the kernel itself
        # is at fault, it raises again here.
        compiled = numba.cfunc(signature, **_OPTIONS)(function)
        _warn_once(type(error).__name__)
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
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return not is_x86 or "+f16c" in _target()[2]


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"the compile cache cannot be used ({cause}), so kernels are compiled at every start. "
        "Set NUMBA_CACHE_DIR to an empty, writable folder.",
        PerformanceWarning,
        stacklevel=1,
    )


def _with_unique_name(function: Callable[..., bool], parameters: str) -> Callable[..., bool]:
    """A copy of `function` that has cache files of its own.

    Numba names them after the function, and numbers its variants in order of arrival. Processes
    that compile different variants at once could then load each other's code. It also notices
    neither bounds checking nor changes to the other files that a kernel is built from.
    """
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    variant = (constants, parameters, _target(), numba.config.BOUNDSCHECK, _source_digest())
    copy = python_types.FunctionType(
        function.__code__, function.__globals__, closure=function.__closure__
    )
    digest = hashlib.blake2b(repr(variant).encode(), digest_size=8).hexdigest()
    copy.__qualname__ = f"{function.__name__}_{digest}"
    return copy


@functools.cache
def _target() -> tuple[str, str, str]:
    """The triple, CPU name and CPU features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


@functools.cache
def _source_digest() -> str:
    folder = Path(__file__).parent
    sources = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return hashlib.blake2b(b"".join(path.read_bytes() for path in sources)).hexdigest()

"""Compile with Numba through a cache that many processes can share. It does not import torch."""

import contextlib
import dis
import functools
import hashlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from jagrec.support.errors import PerformanceWarning
from jagrec.support.files import lock_at

OPTIONS = {"error_model": "numpy", "_nrt": False}  # Kernels allocate nothing.
_LONGEST_WAIT_SECONDS = 30

# For the small functions that kernels share. They are compiled as part of each caller.
inlined = numba.njit(inline="always", **OPTIONS)


def compile_cached(compiler: Callable[..., Any], function: Callable[..., Any], variant: Any) -> Any:
    """Apply a Numba decorator to `function`, through the cache.

    `variant` has whatever else decides the result, such as the signature.
    """
    function = _with_unique_name(function, variant)
    try:
        with _compile_lock(function):
            return compiler(cache=True, **OPTIONS)(function)
    except Exception as error:
        # No folder is writable, the disk is full, or the cache is damaged. If the kernel itself
        # is at fault, it raises again here.
        compiled = compiler(**OPTIONS)(function)
        _warn_once(type(error).__name__)
        return compiled


def array_kernel(parameters: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function of NumPy arrays, to compile at its first call and release the GIL.

    In "uint8[] int32[,]! int64", arrays are contiguous, and only those with a ! are written.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compiled() -> Any:
            signature = tuple(map(_type_named, parameters.split()))
            compiler = functools.partial(numba.njit, [signature], nogil=True)
            return compile_cached(compiler, function, parameters)

        return functools.wraps(function)(lambda *arguments: compiled()(*arguments))

    return decorate


@functools.cache
def target() -> tuple[str, str, str]:
    """The triple, CPU name and CPU features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


@contextlib.contextmanager
def _compile_lock(function: Callable[..., Any]) -> Iterator[None]:
    """Lock a kernel that is not cached yet, so that one rank compiles and the others load it."""
    folder, name = Path(FunctionCache(function).cache_path), function.__qualname__
    with contextlib.ExitStack() as stack:
        if not any(folder.glob(f"*.{name}-*.nbc")):
            with contextlib.suppress(OSError):  # A timeout is one too.
                stack.enter_context(lock_at(folder / f"{name}.lock").acquire(_LONGEST_WAIT_SECONDS))
        yield


def _type_named(name: str) -> Any:
    item, bracket, rest = name.partition("[")
    kind = getattr(numba.types, item)
    if not bracket:
        return kind
    return numba.types.Array(kind, rest.count(",") + 1, "C", readonly=not rest.endswith("!"))


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"the compile cache cannot be used ({cause}), so kernels are compiled at every start. "
        "Set NUMBA_CACHE_DIR to an empty, writable folder.",
        PerformanceWarning,
        stacklevel=1,
    )


def _with_unique_name(function: Callable[..., Any], variant: Any) -> Callable[..., Any]:
    """A copy of `function` that has cache files of its own.

    Numba names them after the function, and numbers its variants in order of arrival. Processes
    that compile different variants at once could then load each other's code. It also notices
    neither bounds checking nor changes to the other files that a kernel is built from.
    """
    packages = {"jagrec", function.__module__.partition(".")[0]}
    key = _describe(
        [function, variant, OPTIONS, target(), numba.config.BOUNDSCHECK], packages, set()
    )
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__qualname__ = f"{function.__name__}_{_digest(key.encode())}"
    return copy


def _describe(value: Any, packages: set[str], seen: set[Any]) -> str:
    """A text that changes with a constant, or with any source that a function of ours reaches."""
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else value
        return f"[{', '.join(_describe(item, packages, seen) for item in items)}]"
    if isinstance(value, np.ndarray):  # Its repr would leave values out.
        return f"{value.dtype}{value.shape}{_digest(value.tobytes())}"
    if isinstance(value, ModuleType):
        return value.__name__
    value = inspect.unwrap(value)  # From what Numba or functools made of a function.
    if not isinstance(value, FunctionType | type):
        return repr(value)
    name = f"{value.__module__}.{value.__qualname__}"
    if name.partition(".")[0] not in packages or value in seen:
        return name
    seen.add(value)
    return (
        name
        + _file_digest(inspect.getfile(value))
        + _describe(_used_by(value, packages), packages, seen)
    )


def _used_by(definition: FunctionType | type, packages: set[str]) -> list[Any]:
    """A class's methods; or a function's globals, attributes of our modules, and closure."""
    if isinstance(definition, type):
        return [member for member in vars(definition).values() if isinstance(member, FunctionType)]
    code, namespace = definition.__code__, definition.__globals__
    used = [namespace[name] for name in _names_in(code, "LOAD_GLOBAL") if name in namespace]
    for module in [value for value in used if isinstance(value, ModuleType)]:
        if module.__name__.partition(".")[0] in packages:
            attributes = _names_in(code, "LOAD_ATTR", "LOAD_METHOD")
            used += [vars(module)[name] for name in attributes if name in vars(module)]
    closure = [cell.cell_contents for cell in definition.__closure__ or ()]
    return [*used, *closure, definition.__defaults__]


@functools.cache
def _names_in(code: CodeType, *operations: str) -> list[str]:
    """The names that these bytecode operations take, in nested functions too."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_names_in(constant, *operations))
    return sorted(names)


@functools.cache
def _file_digest(path: str) -> str:
    return _digest(Path(path).read_bytes())


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()

"""Compile with Numba through a cache that many processes can share. It does not import torch."""

import contextlib
import functools
import hashlib
import types as python_types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from jagrec.support.errors import PerformanceWarning

OPTIONS = {"error_model": "numpy", "_nrt": False}  # Kernels allocate nothing.
_LONGEST_WAIT_SECONDS = 30

# For the small functions that kernels share. They are compiled as part of each caller.
inlined = numba.njit(inline="always", **OPTIONS)


def compile_cached(
    compiler: Callable[..., Any], function: Callable[..., Any], parameters: str, sources: Path
) -> Any:
    """`compiler(cache=...)` on `function`, which may call helpers from the folder `sources`."""
    function = _with_unique_name(function, parameters, sources)
    try:
        with _turn_to_compile(function):
            return compiler(cache=True, **OPTIONS)(function)
    except Exception as error:
        # No folder is writable, the disk is full, or the cache is damaged. If the kernel itself
        # is at fault, it raises again here.
        compiled = compiler(**OPTIONS)(function)
        _warn_once(type(error).__name__)
        return compiled


def array_kernel(parameters: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a function of NumPy arrays, which compiles at its first call and releases the GIL.

    In "uint8[] int32[,]! int64", arrays are contiguous, and only those with a ! are written.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compiled() -> Any:
            signature = tuple(map(_type_named, parameters.split()))
            compiler = functools.partial(numba.njit, [signature], nogil=True)
            sources = Path(__file__).parents[1] / function.__module__.split(".")[1]
            return compile_cached(compiler, function, parameters, sources)

        return functools.wraps(function)(lambda *arguments: compiled()(*arguments))

    return decorate


@functools.cache
def target() -> tuple[str, str, str]:
    """The triple, CPU name and CPU features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


@contextlib.contextmanager
def _turn_to_compile(function: Callable[..., Any]) -> Iterator[None]:
    """Of ranks that start together, one compiles a kernel, and the others then load it."""
    folder, name = Path(FunctionCache(function).cache_path), function.__qualname__
    with contextlib.ExitStack() as turn:
        if not any(folder.glob(f"*.{name}-*.nbc")):
            with contextlib.suppress(OSError, NotImplementedError):  # A timeout is one too.
                turn.enter_context(FileLock(folder / f"{name}.lock", _LONGEST_WAIT_SECONDS))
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


def _with_unique_name(
    function: Callable[..., Any], parameters: str, sources: Path
) -> Callable[..., Any]:
    """A copy of `function` that has cache files of its own.

    Numba names them after the function, and numbers its variants in order of arrival. Processes
    that compile different variants at once could then load each other's code. It also notices
    neither bounds checking nor changes to the other files that a kernel is built from.
    """
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    variant = (constants, parameters, target(), numba.config.BOUNDSCHECK, _digest(sources))
    copy = python_types.FunctionType(
        function.__code__, function.__globals__, closure=function.__closure__
    )
    digest = hashlib.blake2b(repr(variant).encode(), digest_size=8).hexdigest()
    copy.__qualname__ = f"{function.__name__}_{digest}"
    return copy


@functools.cache
def _digest(folder: Path) -> str:
    sources = sorted(folder.rglob("*.py"))
    return hashlib.blake2b(b"".join(path.read_bytes() for path in sources)).hexdigest()

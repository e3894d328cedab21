"""The compile cache: a file of object code for each kernel, which many processes can share."""

import contextlib
import functools
import logging
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from jagrec.support import files
from jagrec.support.errors import PerformanceWarning
from jagrec.support.jit.keys import digest, name_of
from jagrec.support.jit.marks import Deferred
from jagrec.support.jit.target import target

_LONGEST_WAIT_SECONDS = 30
_compile = Deferred("jagrec.support.jit.compiler", "compile_object")
_start_numba = Deferred("jagrec.support.jit.compiler", "start_numba")
_loading = threading.Lock()
_addresses: dict[str, int] = {}


def machine_code(
    function: Callable[..., bool], parameters: str, type_named: Deferred, variant: Any = None
) -> int:
    """Return the address of `function` as a C function, which gives False if it raises.

    Args:
        parameters: The names of its arguments' types, which `type_named` knows.
        variant: Whatever else decides the code, and is not reached from the function.
    """
    name = name_of(function, [parameters, type_named, variant])
    if name not in _addresses:
        compile = functools.partial(_compile, function, parameters, type_named, name)
        entry = _read(name) or _compile_and_keep(name, compile)
        with _loading:
            _addresses[name] = _addresses.get(name) or _load(name, entry)
    return _addresses[name]


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "jagrec")]
    return [Path(__file__).parent / "__pycache__" / "kernels", files.user_cache() / "kernels"]


def _read(name: str) -> bytes | None:
    """An entry has a line of the symbols that it needs, and then the code. Its checksum leads."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            checksum, _, entry = (folder / f"{name}.o").read_bytes().partition(b"\n")
            if checksum == digest(entry).encode():
                return entry
    return None


def _compile_and_keep(name: str, compile: Callable[[], tuple[list[str], bytes]]) -> bytes:
    _announce()
    with contextlib.ExitStack() as stack:
        folder = next(filter(_can_write, _folders()), None)
        if folder:  # One rank compiles, and the others load its result.
            with contextlib.suppress(OSError):  # A timeout is one too.
                lock = files.lock_at(folder / f"{name}.lock")
                stack.enter_context(lock.acquire(_LONGEST_WAIT_SECONDS))
        if entry := _read(name):
            return entry
        symbols, code = compile()
        entry = " ".join(symbols).encode() + b"\n" + code
        if not (folder and _write(folder / f"{name}.o", entry)):
            _warn_once()
        return entry


def _can_write(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def _write(path: Path, entry: bytes) -> bool:
    try:
        path.write_bytes(digest(entry).encode() + b"\n" + entry)  # A part fails the checksum.
    except OSError:
        return False
    return True


def _load(name: str, entry: bytes) -> int:
    symbols, _, code = entry.partition(b"\n")
    engine = _engine()
    # Code that can raise calls Numba's helpers. On Windows, Numba also links the C library.
    if "windows" in target().triple or not all(
        map(llvm.address_of_symbol, symbols.decode().split())
    ):
        _start_numba()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target().machine())


@functools.cache
def _announce() -> None:
    logging.getLogger("jagrec").info("Compiling kernels for this machine. Later runs reuse them.")


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "the compile cache cannot be used, so kernels are compiled at every start. Set "
        "NUMBA_CACHE_DIR to a folder that can be written.",
        PerformanceWarning,
        stacklevel=1,
    )

"""Name a kernel by everything that its machine code depends on."""

import functools
import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import llvmlite
import numpy as np

from jagrec.support.jit.marks import Deferred, is_inlined, names_in
from jagrec.support.jit.target import target


def name_of(function: Callable[..., Any], variant: Any) -> str:
    """Return a name that changes with `variant`, the compiler, and the code that it reaches."""
    packages = {"jagrec", function.__module__.partition(".")[0]}
    key = _describe([function, variant], packages, set()) + _compiler()
    return f"{function.__name__.strip('_')}_{digest(key.encode())}"


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


@functools.cache
def _compiler() -> str:
    numba = file_digest(_file_of("numba").with_name("_version.py"))
    settings = {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")}
    settings.pop("NUMBA_CACHE_DIR", None)
    versions = sys.version_info[:2], numba, llvmlite.__version__, _folder_digest(__name__)
    return repr([versions, target(), sorted(settings.items())])


def _describe(value: Any, packages: set[str], seen: set[Any]) -> str:
    """A text that changes with a constant, or with any source that a function of ours reaches."""
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else value
        return f"[{', '.join(_describe(item, packages, seen) for item in items)}]"
    if isinstance(value, np.ndarray):  # Its repr would leave values out.
        return f"{value.dtype}{value.shape}{digest(value.tobytes())}"
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, Deferred):
        return value.name + _folder_digest(value.module)
    value = inspect.unwrap(value)  # From what functools made of a function.
    if not isinstance(value, FunctionType | type):
        return repr(value)
    name = f"{value.__module__}.{value.__qualname__}"
    if is_inlined(value):
        packages.add(name.partition(".")[0])
    if name.partition(".")[0] not in packages or value in seen:
        return name
    seen.add(value)
    source = file_digest(inspect.getfile(value))
    return name + source + _describe(_used_by(value, packages), packages, seen)


def _used_by(definition: FunctionType | type, packages: set[str]) -> list[Any]:
    """A class's methods; or a function's globals, attributes of our modules, and closure."""
    if isinstance(definition, type):
        return [member for member in vars(definition).values() if isinstance(member, FunctionType)]
    (own, names), namespace = names_in(definition.__code__), definition.__globals__
    used = [namespace[name] for name in own if name in namespace]
    for module in [value for value in used if isinstance(value, ModuleType)]:
        if module.__name__.partition(".")[0] in packages:
            used += [vars(module)[name] for name in names if name in vars(module)]
    closure = [cell.cell_contents for cell in definition.__closure__ or ()]
    return [*used, *closure, definition.__defaults__]


def _file_of(module: str) -> Path:
    found = importlib.util.find_spec(module)
    if found is None or found.origin is None:
        raise ModuleNotFoundError(f"No module named '{module}'", name=module)
    return Path(found.origin)


@functools.cache
def _folder_digest(module: str) -> str:
    """Of a module that is not imported, and those beside it, which it may use."""
    return digest("".join(map(file_digest, sorted(_file_of(module).parent.glob("*.py")))).encode())


@functools.cache
def file_digest(path: str | Path) -> str:
    return digest(Path(path).read_bytes())

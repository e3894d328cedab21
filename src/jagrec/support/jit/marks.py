"""How a kernel's source names what only Numba can give it."""

import importlib
import opcode
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

_LOAD_GLOBAL = opcode.opmap["LOAD_GLOBAL"]


@dataclass(frozen=True)
class Deferred:
    """Stands for a name, such as an intrinsic, in a module that imports Numba."""

    module: str
    name: str

    def resolve(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)

    def __call__(self, *arguments: Any) -> Any:
        return self.resolve()(*arguments)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a small function that kernels share. It is compiled as part of each caller."""
    vars(function)["is_inlined"] = True
    return function


def is_inlined(value: Any) -> bool:
    return getattr(value, "is_inlined", False) is True


def names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the globals that it uses, and all its names, with those of nested functions."""
    found, names, argument = set(), set(code.co_names), 0
    # With dis.get_instructions, naming a command's kernels would take longer than loading them.
    for operation, byte in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation == _LOAD_GLOBAL:
            found.add(code.co_names[(argument | byte) >> 1])
        argument = (argument | byte) << 8 if operation == opcode.EXTENDED_ARG else 0
    for nested in (names_in(c) for c in code.co_consts if isinstance(c, CodeType)):
        found.update(nested[0])
        names.update(nested[1])
    return sorted(found), sorted(names)

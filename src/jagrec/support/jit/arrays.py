"""Kernels that take NumPy arrays, and run on the calling thread without the GIL."""

import ctypes
import functools
import operator
import typing
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from jagrec.support.jit.cache import machine_code
from jagrec.support.jit.marks import Deferred, inlined

_LOWERING = "jagrec.support.jit.array_lowering"
_arguments_at, _store_results, _type_named = (
    Deferred(_LOWERING, name) for name in ("arguments_at", "store_results", "type_named")
)
_Entry = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64)
_CONTIGUOUS, _WRITEABLE = 0x1, 0x400  # Of NumPy's flags.
_MOST_RESULTS = 3


def array_kernel(parameters: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function of arrays, integers and booleans, to compile at its first call.

    In "uint8[] int32[,]! int64", arrays are contiguous, and only those with a ! are written.
    The function's annotation says what it returns: None, bool, int, or a tuple of a few ints.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        to_words, returned = (
            list(map(_to_word, parameters.split())),
            function.__annotations__["return"],
        )
        count, room = len(typing.get_args(returned)), bytes(8 * _MOST_RESULTS)
        entry = functools.cache(lambda: _Entry(_compile_entry(function, parameters)))

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            assert len(arguments) == len(to_words)
            words = array("q", map(operator.call, to_words, arguments))
            words.frombytes(room)
            if not entry()(words.buffer_info()[0]):
                raise RuntimeError(f"the kernel {function.__name__} failed. This is a bug.")
            return tuple(words[:count]) if count else returned and returned(words[0])

        return call

    return decorate


def _to_word(parameter: str) -> Callable[[Any], int]:
    """Return the function that checks an argument, and gives its value or its object's address."""
    item, bracket, rest = parameter.partition("[")
    if not bracket:
        return int
    dtype, dims = np.dtype(item.replace("boolean", "bool")), rest.count(",") + 1
    flags = _CONTIGUOUS | _WRITEABLE * rest.endswith("!")

    def address(given: Any) -> int:
        is_array = isinstance(given, np.ndarray) and given.ndim == dims
        if not (is_array and given.dtype == dtype and given.flags.num & flags == flags):
            raise TypeError(f"a kernel needs a contiguous {parameter}, and got {given!r}.")
        return id(given)

    return address


def _compile_entry(function: Callable[..., Any], parameters: str) -> int:
    vars(inlined(function))["is_entered"] = True

    def enter(words: int) -> bool:
        _store_results(words, function(*_arguments_at(words, parameters)))
        return True

    enter.__name__ = function.__name__
    return machine_code(enter, "int64", _type_named)

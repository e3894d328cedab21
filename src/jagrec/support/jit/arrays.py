"""Kernels that take NumPy arrays, and run on the calling thread without the GIL."""

import ctypes
import functools
import itertools
import operator
import typing
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from jagrec.support.jit.cache import machine_code
from jagrec.support.jit.marks import Deferred, inlined

_arguments_at, _store_results, _word, _type_named = (
    Deferred("jagrec.support.jit.array_lowering", name)
    for name in ("arguments_at", "store_results", "word", "type_named")
)
_Entry = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64)
# The words of an ndarray that NumPy's C macros read. They follow the header of every object.
_TYPE, _DIMS, _DTYPE, _FLAGS = (object.__basicsize__ // 8 + word for word in (-1, 1, 5, 6))
_CONTIGUOUS, _WRITEABLE = 0x1, 0x400


def array_kernel(parameters: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function of arrays, integers and booleans, to compile at its first call.

    In "uint8[] int32[,]! int64", arrays are contiguous, and only those with a ! are written.
    The function's annotation says what it returns: None, bool, int, or a tuple of a few ints.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        kinds, returned = list(map(_kind, parameters.split())), function.__annotations__["return"]
        to_words = [int if kind is None else id for kind in kinds]
        # After the arguments, what each has to be. The results replace the first words.
        wanted = [(id(np.ndarray), id(k[0]), *k[1:]) if k else (0, 0, 0, 0) for k in kinds]
        tail, count = array("q", itertools.chain(*wanted)), len(typing.get_args(returned))
        entry = functools.cache(lambda: _Entry(_compile_entry(function, parameters)))

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            assert len(arguments) == len(kinds)
            words = array("q", map(operator.call, to_words, arguments)) + tail
            if not entry()(words.buffer_info()[0]):
                plain = list(map(_plain, arguments, kinds))
                if all(map(operator.is_, plain, arguments)):
                    raise RuntimeError(f"the kernel {function.__name__} failed. This is a bug.")
                return call(*plain)
            return tuple(words[:count]) if count else returned and returned(words[0])

        return call

    return decorate


def _kind(parameter: str) -> tuple[np.dtype, int, int] | None:
    """Return an array's dtype, dimensions and flags."""
    item, bracket, rest = parameter.partition("[")
    dtype, flags = np.dtype(item.replace("boolean", "bool")), _WRITEABLE * rest.endswith("!")
    return (dtype, rest.count(",") + 1, flags | _CONTIGUOUS) if bracket else None


def _plain(given: Any, kind: tuple[np.dtype, int, int] | None) -> Any:
    """Return an argument without a subclass, and with the very dtype object that is wanted."""
    if kind is None:
        return given
    dtype, dims, flags = kind
    is_array = isinstance(given, np.ndarray) and given.ndim == dims
    if not (is_array and given.dtype == dtype and given.flags.num & flags == flags):
        raise TypeError(f"a kernel needs a contiguous array of {dtype}, and got {given!r}.")
    is_plain = type(given) is np.ndarray and given.dtype is dtype
    return given if is_plain else given.view(dtype, np.ndarray)


def _compile_entry(function: Callable[..., Any], parameters: str) -> int:
    vars(inlined(function))["is_entered"], count = True, len(parameters.split())

    def enter(words: int) -> bool:
        for i in range(count):  # In Python, these checks would take longer than a small kernel.
            given, wanted = _word(words, i), words + 8 * (count + 4 * i)
            if _word(wanted, 0) and (
                _word(given, _TYPE) != _word(wanted, 0)
                or _word(given, _DTYPE) != _word(wanted, 1)
                or _word(given, _DIMS) & 0xFFFFFFFF != _word(wanted, 2)
                or ~_word(given, _FLAGS) & _word(wanted, 3)
            ):
                return False
        _store_results(words, function(*_arguments_at(words, parameters)))
        return True

    enter.__name__ = function.__name__
    return machine_code(enter, "int64", _type_named)

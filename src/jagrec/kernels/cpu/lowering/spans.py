"""Span: a pointer and a length, indexed like an array.

Numba's arrays would do, but they count references, wrap negative indices, and take several times
as long to compile. Under NUMBA_BOUNDSCHECK=1 every access to a span is checked.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from jagrec.kernels.cpu.language import bits_of
from jagrec.kernels.cpu.records import RECORDS

I32, I64 = ir.IntType(32), ir.IntType(64)


class SpanType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        # Half floats and packed rows are held as their bits; only vectors.py converts them.
        self.bits = bits_of(element)
        name = "uint8" if self.bits else "uint16" if element.endswith("float16") else element
        self.item = type_named(name)
        super().__init__(f"{element}[]")


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: SpanType) -> None:
        super().__init__(manager, span, [("data", types.voidptr), ("length", types.int64)])


def type_named(name: str) -> Any:
    """A scalar ("int64"), a record ("Table"), or a span of either ("Table[]")."""
    if name.endswith("[]"):
        return SpanType(name[:-2])
    return numba.from_dtype(RECORDS[name]) if name in RECORDS else getattr(types, name)


def make_span(context: Any, builder: Any, span: SpanType, address: Any, length: Any) -> Any:
    value = cgutils.create_struct_proxy(span)(context, builder)
    value.data = builder.inttoptr(address, cgutils.voidptr_t)
    value.length = length
    return value._getvalue()


def pointer_into(
    context: Any, builder: Any, kind: SpanType, span: Any, index: Any, count: int
) -> Any:
    """The address of span[index], from which `count` items are about to be accessed."""
    if context.enable_boundscheck and count:
        length = builder.extract_value(span, 1)
        cgutils.do_boundscheck(context, builder, index, length)
        cgutils.do_boundscheck(context, builder, builder.add(index, I64(count - 1)), length)
    item = context.get_data_type(kind.item)
    return builder.gep(builder.bitcast(builder.extract_value(span, 0), item.as_pointer()), [index])


def overload_operator(function: Callable[..., Any], typer: Callable[..., Any]) -> None:
    """Give `function` the signature that `typer` returns for the types of a call, if any.

    Unlike numba.extending.overload, this compiles no function of its own for each use.
    """

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, arguments: tuple[Any, ...], keywords: Any) -> Any:
            return typer(*arguments)


def _is_indexing(span: Any, index: Any) -> bool:
    return isinstance(span, SpanType) and isinstance(index, types.Integer)


overload_operator(len, lambda s: signature(types.int64, s) if isinstance(s, SpanType) else None)
overload_operator(
    operator.getitem, lambda s, i: signature(s.item, s, types.int64) if _is_indexing(s, i) else None
)
overload_operator(
    operator.setitem,
    lambda s, i, _: signature(types.none, s, types.int64, s.item) if _is_indexing(s, i) else None,
)


@lower_builtin(len, SpanType)
def _length(context: Any, builder: Any, sig: Any, args: Any) -> Any:
    return builder.extract_value(args[0], 1)


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _get(context: Any, builder: Any, sig: Any, args: Any) -> Any:
    pointer = pointer_into(context, builder, sig.args[0], args[0], args[1], 1)
    return context.unpack_value(builder, sig.return_type, pointer)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _set(context: Any, builder: Any, sig: Any, args: Any) -> Any:
    pointer = pointer_into(context, builder, sig.args[0], args[0], args[1], 1)
    context.pack_value(builder, sig.args[2], args[2], pointer)
    return context.get_dummy_value()


@intrinsic(prefer_literal=True)
def span_at(_: Any, address: Any, length: Any, element: Any) -> Any:
    """The span of `length` items at `address`. `element` is a constant such as "float32"."""
    span = SpanType(element.literal_value)

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return make_span(context, builder, span, args[0], args[1])

    return span(types.int64, types.int64, element), generate


@intrinsic(prefer_literal=True)
def floats_on_stack(_: Any, length: Any) -> Any:
    """A span of a constant number of float32, which lasts until the kernel returns."""
    span = SpanType("float32")

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.FloatType(), length.literal_value)
        memory.align = 64
        return make_span(context, builder, span, builder.ptrtoint(memory, I64), args[0])

    return span(length), generate


@intrinsic
def part(_: Any, span: Any, start: Any, stop: Any) -> Any:
    """span[start:stop]."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return _slice(context, builder, span, *args)

    return span(span, types.int64, types.int64), generate


@intrinsic
def piece(_: Any, span: Any, index: Any, count: Any) -> Any:
    """One of `count` equal parts of a span."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        size = builder.udiv(builder.extract_value(args[0], 1), args[2])
        start = builder.mul(args[1], size)
        return _slice(context, builder, span, args[0], start, builder.add(start, size))

    return span(span, types.int64, types.int64), generate


def _slice(context: Any, builder: Any, kind: SpanType, span: Any, start: Any, stop: Any) -> Any:
    if context.enable_boundscheck:
        limit = builder.add(builder.extract_value(span, 1), I64(1))
        cgutils.do_boundscheck(context, builder, stop, limit)
        cgutils.do_boundscheck(context, builder, start, builder.add(stop, I64(1)))
    address = builder.ptrtoint(pointer_into(context, builder, kind, span, start, 0), I64)
    return make_span(context, builder, kind, address, builder.sub(stop, start))


@intrinsic
def copy_span(_: Any, target: Any, source: Any) -> Any:
    """They are equally long, and may overlap."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        into, out_of = (builder.extract_value(span, 0) for span in args)
        size = context.get_abi_sizeof(context.get_data_type(target.item))
        cgutils.raw_memmove(builder, into, out_of, builder.extract_value(args[0], 1), size)
        return context.get_dummy_value()

    return types.none(target, source), generate


@intrinsic
def fetch_and_add(_: Any, span: Any, index: Any) -> Any:
    """Atomically add 1 to span[index], and return what it was."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pointer = pointer_into(context, builder, span, args[0], args[1], 1)
        return builder.atomic_rmw("add", pointer, I64(1), "monotonic")

    return types.int64(span, types.int64), generate


@intrinsic
def raise_to(_: Any, span: Any, index: Any, value: Any) -> Any:
    """Atomically make span[index] at least `value`."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pointer = pointer_into(context, builder, span, args[0], args[1], 1)
        return builder.atomic_rmw("max", pointer, args[2], "monotonic")

    return types.int64(span, types.int64, types.int64), generate

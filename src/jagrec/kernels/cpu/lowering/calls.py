"""Call a kernel by its address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jagrec.kernels.cpu.lowering.spans import I64, SpanType, make_span, pointer_into, type_named


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the kernel at `address` with a tuple of exactly the types that it was compiled for."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return _call_address(builder, args[0], cgutils.unpack_tuple(builder, args[1]))

    return types.boolean(types.int64, arguments), generate


def _call_address(builder: Any, address: Any, values: list[Any]) -> Any:
    kind = ir.FunctionType(cgutils.bool_t, [value.type for value in values])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), values)


@intrinsic(prefer_literal=True)
def call_with_words(_: Any, address: Any, numbers: Any, words: Any, parameters: Any) -> Any:
    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        positions = iter(range(2 * len(parameters.literal_value)))

        def next_word() -> Any:
            position = I64(next(positions))
            return builder.load(pointer_into(context, builder, words, args[2], position, 1))

        values = [builder.extract_value(args[1], i) for i in range(len(numbers))]
        for kind in map(type_named, parameters.literal_value.split()):
            value = next_word()
            if isinstance(kind, SpanType):
                item_size = context.get_abi_sizeof(context.get_data_type(kind.item))
                length = builder.udiv(next_word(), I64(item_size))
                value = make_span(context, builder, kind, value, length)
            values.append(value)
        return _call_address(builder, args[0], values)

    return types.boolean(types.int64, numbers, words, parameters), generate

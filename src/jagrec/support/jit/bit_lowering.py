"""Intrinsics that read several bytes of an array at once. All of those have to be within it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I8, _I64 = ir.IntType(8), ir.IntType(64)


@intrinsic
def word_at(_: Any, data: Any, at: Any) -> Any:
    """data[at:at + 8] as a uint64, with the first byte lowest."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return _load(context, builder, data, args, _I64, 8)

    return types.uint64(data, types.int64), generate


@intrinsic
def bytes_within(_: Any, data: Any, at: Any, low: Any, high: Any) -> Any:
    """Bit k says whether low <= data[at + k] <= high, for k below 16."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        kind = ir.VectorType(_I8, 16)

        def repeated(value: Any) -> Any:
            one = builder.insert_element(kind(None), builder.trunc(value, _I8), _I64(0))
            return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), 16)(None))

        above = builder.sub(_load(context, builder, data, args, kind, 16), repeated(args[2]))
        holds = builder.icmp_unsigned("<=", above, repeated(builder.sub(args[3], args[2])))
        return builder.zext(builder.bitcast(holds, ir.IntType(16)), _I64)

    return types.int64(data, types.int64, types.int64, types.int64), generate


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


def _load(context: Any, builder: Any, data: Any, args: Any, kind: Any, size: int) -> Any:
    array = context.make_array(data)(context, builder, args[0])
    for index in (
        (args[1], builder.add(args[1], _I64(size - 1))) if context.enable_boundscheck else ()
    ):
        cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.load(
        builder.bitcast(builder.gep(array.data, [args[1]]), kind.as_pointer()), align=1
    )

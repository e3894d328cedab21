"""How an array kernel gets its arguments from a list of int64 words, and returns its results."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

_I64 = ir.IntType(64)
# The words of an ndarray that NumPy's C macros read, after the header that every object has.
_DATA, _SHAPE = (object.__basicsize__ // 8 + at for at in (0, 2))


def type_named(name: str) -> Any:
    item, bracket, rest = name.partition("[")
    kind = getattr(types, item)
    if not bracket:
        return kind
    return types.Array(kind, rest.count(",") + 1, "C", readonly=not rest.endswith("!"))


@intrinsic(prefer_literal=True)
def arguments_at(_: Any, words: Any, parameters: Any) -> Any:
    kinds = types.Tuple(list(map(type_named, parameters.literal_value.split())))

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        values = []
        for i, kind in enumerate(kinds):
            given = builder.load(_word(builder, args[0], i))
            if isinstance(kind, types.Array):
                values.append(_array(context, builder, kind, given))
            else:
                values.append(context.cast(builder, given, types.int64, kind))
        return context.make_tuple(builder, kinds, values)

    return kinds(types.int64, parameters), generate


@intrinsic
def store_results(_: Any, words: Any, results: Any) -> Any:
    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pairs: Any = [] if results == types.none else [(args[1], results)]
        if isinstance(results, types.BaseTuple):
            pairs = zip(cgutils.unpack_tuple(builder, args[1]), results, strict=True)
        for i, (value, kind) in enumerate(pairs):
            builder.store(
                context.cast(builder, value, kind, types.int64), _word(builder, args[0], i)
            )
        return context.get_dummy_value()

    return types.none(types.int64, results), generate


@intrinsic
def word(_: Any, address: Any, index: Any) -> Any:
    """One of the int64 that start at an address."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.load(builder.gep(_word(builder, args[0], 0), [args[1]]))

    return types.int64(types.int64, types.int64), generate


def _word(builder: Any, address: Any, index: int) -> Any:
    return builder.gep(builder.inttoptr(address, _I64.as_pointer()), [_I64(index)])


def _array(context: Any, builder: Any, kind: Any, address: Any) -> Any:
    data, sizes = (builder.load(_word(builder, address, at)) for at in (_DATA, _SHAPE))
    shape = [builder.load(_word(builder, sizes, axis)) for axis in range(kind.ndim)]
    item = context.get_data_type(kind.dtype)
    strides = [_I64(context.get_abi_sizeof(item))]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    made = context.make_array(kind)(context, builder)
    populate_array(
        made, builder.inttoptr(data, item.as_pointer()), shape, strides, strides[-1], None
    )
    return made._getvalue()

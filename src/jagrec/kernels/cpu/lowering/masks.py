"""Compare many words at once."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jagrec.kernels.cpu.language import LANES
from jagrec.kernels.cpu.lowering.spans import I64, pointer_into
from jagrec.kernels.cpu.lowering.vectors import repeat


@intrinsic(prefer_literal=True)
def compare(_: Any, span: Any, start: Any, relation: Any, value: Any) -> Any:
    """Bit k says whether span[start + k] is "==" or "<" to `value`, for k below LANES."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        first = pointer_into(context, builder, span, args[0], args[1], LANES)
        kind = ir.VectorType(I64, LANES)
        words = builder.load(builder.bitcast(first, kind.as_pointer()), align=8)
        holds = builder.icmp_signed(relation.literal_value, words, repeat(builder, args[3], LANES))
        return builder.zext(builder.bitcast(holds, ir.IntType(LANES)), I64)

    return types.int64(span, types.int64, relation, types.int64), generate

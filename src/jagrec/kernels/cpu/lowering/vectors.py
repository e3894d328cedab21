"""Vector: a whole row as one float32 value, with the arithmetic operators.

A row is a fixed list of LLVM vectors, so it lives in registers as far as they reach, and LLVM
picks the host's instructions. Nothing is reordered or contracted, so results do not depend on
which loop computed them. Scalars, and vectors of one column, broadcast.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from jagrec.kernels.cpu.language import TILE, width_of
from jagrec.kernels.cpu.lowering.spans import I32, I64, overload_operator, pointer_into
from jagrec.kernels.rng import GOLDEN_32, MULTIPLIERS_32

_F32, _I16 = ir.FloatType(), ir.IntType(16)
_WIDEST = TILE
_CACHE_LINE = 64
_MOST_PREFETCHED_LINES = 16  # The hardware follows a longer row by itself.


class VectorType(types.Type):
    def __init__(self, dim: int) -> None:
        self.dim = dim
        # 27 columns are chunks of 16, 8, 2 and 1: no access is masked or passes the row's end.
        self.widths = [_WIDEST] * (dim // _WIDEST) + [w for w in (8, 4, 2, 1) if dim & w]
        self.llvm = ir.LiteralStructType([ir.VectorType(_F32, width) for width in self.widths])
        super().__init__(f"Vector({dim})")

    def chunks(self) -> Iterator[tuple[int, int]]:
        """The first column and the width of each chunk."""
        column = 0
        for width in self.widths:
            yield column, width
            column += width

    def pack(self, builder: Any, chunks: list[Any]) -> Any:
        value = ir.Constant(self.llvm, ir.Undefined)
        for i, chunk in enumerate(chunks):
            value = builder.insert_value(value, chunk, i)
        return value

    def unpack(self, builder: Any, value: Any) -> list[Any]:
        """A vector's chunks, or a scalar repeated to match them."""
        if value.type == self.llvm:
            return [builder.extract_value(value, i) for i in range(len(self.widths))]
        if isinstance(value.type, ir.LiteralStructType):  # A vector of one column.
            value = builder.extract_element(builder.extract_value(value, 0), I32(0))
        repeated = {width: repeat(builder, value, width) for width in set(self.widths)}
        return [repeated[width] for width in self.widths]


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def repeat(builder: Any, scalar: Any, width: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    one = builder.insert_element(blank, scalar, I32(0))
    return builder.shuffle_vector(one, blank, ir.Constant(ir.VectorType(I32, width), None))


def _call(builder: Any, name: str, *chunks: Any) -> Any:
    kind = ir.FunctionType(chunks[0].type, [chunk.type for chunk in chunks])
    full_name = f"llvm.{name}.v{chunks[0].type.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), chunks)


def _define_operator(functions: list[Callable[..., Any]], instruction: str) -> None:
    def typer(*operands: Any) -> Any:
        vectors = {operand for operand in operands if isinstance(operand, VectorType)}
        if not vectors or len({vector.dim for vector in vectors} - {1}) > 1:
            return None
        widest = max(vectors, key=lambda vector: vector.dim)
        return signature(widest, *[x if x in vectors else types.float32 for x in operands])

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        vector = sig.return_type
        pairs = zip(*[vector.unpack(builder, value) for value in args], strict=True)
        return vector.pack(builder, [getattr(builder, instruction)(a, b) for a, b in pairs])

    for function in functions:
        overload_operator(function, typer)
        for pair in (VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType):
            lower_builtin(function, *pair)(generate)


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub, operator.isub], "fsub")
_define_operator([operator.mul, operator.imul], "fmul")
_define_operator([operator.truediv, operator.itruediv], "fdiv")


@intrinsic(prefer_literal=True)
def zeros(_: Any, dim: Any) -> Any:
    vector = VectorType(dim.literal_value)
    return vector(dim), lambda *_: ir.Constant(vector.llvm, None)


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        chunks = vector.unpack(builder, args[0])
        return vector.pack(builder, [_call(builder, "sqrt", chunk) for chunk in chunks])

    return vector(vector), generate


@intrinsic
def maximum(_: Any, vector: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pairs = zip(*[vector.unpack(builder, value) for value in args], strict=True)
        larger = [builder.select(builder.fcmp_ordered(">", a, b), a, b) for a, b in pairs]
        return vector.pack(builder, larger)

    return vector(vector, vector), generate


@intrinsic
def multiply_add(_: Any, factor: Any, vector: Any, addend: Any) -> Any:
    """factor * vector + addend, with one rounding where the CPU has an instruction for that."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        triples = zip(*[vector.unpack(builder, value) for value in args], strict=True)
        return vector.pack(builder, [_call(builder, "fmuladd", *chunks) for chunks in triples])

    return vector(types.float32, vector, vector), generate


@intrinsic
def relu_gradient(_: Any, gradient: Any, output: Any) -> Any:
    """The gradient, with 0 where a ReLU's output is not above 0."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pairs = zip(*[gradient.unpack(builder, value) for value in args], strict=True)
        kept = [
            builder.select(builder.fcmp_ordered("<=", y, y.type(None)), y.type(None), g)
            for g, y in pairs
        ]
        return gradient.pack(builder, kept)

    return gradient(gradient, gradient), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of a vector's columns, by halving."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        def halve(chunk: Any) -> Any:
            half = chunk.type.count // 2
            lanes = [ir.VectorType(I32, half)(list(range(k, k + half))) for k in (0, half)]
            return builder.fadd(*[builder.shuffle_vector(chunk, chunk, mask) for mask in lanes])

        result, *rest = vector.unpack(builder, args[0])
        for chunk in rest:
            while result.type.count > chunk.type.count:
                result = halve(result)
            result = builder.fadd(result, chunk)
        while result.type.count > 1:
            result = halve(result)
        return builder.extract_element(result, I32(0))

    return types.float32(vector), generate


def _chunk_pointers(context: Any, builder: Any, span: Any, args: Any, vector: Any) -> list[Any]:
    first = pointer_into(context, builder, span, args[0], args[1], vector.dim)
    item = context.get_data_type(span.item)
    return [
        builder.bitcast(builder.gep(first, [I64(column)]), ir.VectorType(item, width).as_pointer())
        for column, width in vector.chunks()
    ]


@intrinsic(prefer_literal=True)
def load(_: Any, span: Any, position: Any, dim: Any) -> Any:
    """span[position:position + dim], widened to float32; or the packed row that starts there."""
    vector = VectorType(dim.literal_value)

    def widen(builder: Any, chunk: Any) -> Any:
        width = chunk.type.count
        floats, words = ir.VectorType(_F32, width), ir.VectorType(I32, width)
        if span.element == "float16":
            return builder.fpext(
                builder.bitcast(chunk, ir.VectorType(ir.HalfType(), width)), floats
            )
        if span.element == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(chunk, words), words(16)), floats)
        return chunk

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        if span.bits:
            width = width_of(span.element, vector.dim)
            first = pointer_into(context, builder, span, args[0], args[1], width)
            return vector.pack(builder, _decode(builder, first, span.bits, vector))
        pointers = _chunk_pointers(context, builder, span, args, vector)
        return vector.pack(builder, [widen(builder, builder.load(p, align=1)) for p in pointers])

    return vector(span, types.int64, dim), generate


def _decode(builder: Any, first: Any, bits: int, vector: VectorType) -> list[Any]:
    """kernels/packed.py's unpack. A lane takes the word that has its code, and shifts that down."""

    def read(byte: int, kind: Any) -> Any:
        pointer = builder.bitcast(builder.gep(first, [I64(byte)]), kind.as_pointer())
        return builder.load(pointer, align=1)

    tail, chunks = -(-vector.dim * bits // 8), []
    scale, bias = (builder.fpext(read(tail + at, ir.HalfType()), _F32) for at in (0, 2))
    for column, width in vector.chunks():
        words, (byte, skipped) = ir.VectorType(I32, width), divmod(column * bits, 8)
        if bits == 8:
            codes = builder.zext(read(byte, ir.VectorType(ir.IntType(8), width)), words)
        else:
            # A word may reach past the codes, but never past the scale and the bias.
            places = [skipped + lane * bits for lane in range(width)]
            held = read(byte, ir.VectorType(I32, places[-1] // 32 + 1))
            lanes = builder.shuffle_vector(held, held, words([place // 32 for place in places]))
            shifted = builder.lshr(lanes, words([place % 32 for place in places]))
            codes = builder.and_(shifted, words(2**bits - 1))
        values = builder.sitofp(codes, ir.VectorType(_F32, width))
        scaled = builder.fmul(values, repeat(builder, scale, width))
        chunks.append(builder.fadd(scaled, repeat(builder, bias, width)))
    return chunks


@intrinsic
def store(_: Any, span: Any, position: Any, vector: Any, key: Any = None) -> Any:
    """span[position:position + dim] = vector. Half floats are rounded by noise from `key`."""

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pointers = _chunk_pointers(context, builder, span, args, vector)
        chunks = vector.unpack(builder, args[2])
        for pointer, chunk, (column, width) in zip(pointers, chunks, vector.chunks(), strict=True):
            if span.element != "float32":
                noise = _noise(builder, builder.trunc(args[3], I32), column, width)
                narrow = _to_float16 if span.element == "float16" else _to_bfloat16
                chunk = narrow(builder, chunk, noise)
            builder.store(chunk, pointer, align=1)
        return context.get_dummy_value()

    return types.none(span, types.int64, vector, key or types.none), generate


@intrinsic
def transpose_tile(
    _: Any, source: Any, start: Any, pitch: Any, target: Any, target_start: Any, target_pitch: Any
) -> Any:
    """A square of TILE float32 rows, each `pitch` after the last, transposed in registers."""
    half = TILE // 2
    masks = [
        ir.VectorType(I32, TILE)([k + side for k in range(low, low + half) for side in (0, TILE)])
        for low in (0, half)
    ]

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        def rows_of(kind: Any, span: Any, first: Any, step: Any) -> Iterator[Any]:
            for row in range(TILE):
                place = span, builder.add(first, builder.mul(step, I64(row)))
                yield from _chunk_pointers(context, builder, kind, place, VectorType(TILE))

        rows = [builder.load(pointer, align=1) for pointer in rows_of(source, *args[:3])]
        for _ in range(TILE.bit_length() - 1):  # Each round interleaves the two halves.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
        for row, pointer in zip(rows, rows_of(target, *args[3:]), strict=True):
            builder.store(row, pointer, align=1)
        return context.get_dummy_value()

    places = types.int64, types.int64
    return types.none(source, *places, target, *places), generate


@intrinsic(prefer_literal=True)
def prefetch(_: Any, span: Any, position: Any, dim: Any) -> Any:
    """Start fetching span[position:position + dim]. A prefetch never faults."""
    return _prefetch(span, dim, to_write=False)


@intrinsic(prefer_literal=True)
def prefetch_to_write(_: Any, span: Any, position: Any, dim: Any) -> Any:
    """`prefetch`, which also takes the lines from other cores' caches."""
    return _prefetch(span, dim, to_write=True)


def _prefetch(span: Any, dim: Any, to_write: bool) -> Any:
    size = dim.literal_value * span.item.bitwidth // 8
    offsets = list(range(0, size, _CACHE_LINE))
    if size % _CACHE_LINE and _CACHE_LINE % size:  # Such rows straddle cache lines.
        offsets.append(size - 1)

    def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        first = pointer_into(context, builder, span, args[0], args[1], 0)
        first = builder.bitcast(first, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in offsets[:_MOST_PREFETCHED_LINES]:
            builder.call(
                function, [builder.gep(first, [I64(offset)]), I32(int(to_write)), I32(3), I32(1)]
            )
        return context.get_dummy_value()

    return types.none(span, types.int64, dim), generate


# The rest is kernels/rng.py's round_stochastically, bit for bit.


def _noise(builder: Any, key: Any, column: int, width: int) -> Any:
    """16 random bits for each column."""
    words = ir.VectorType(I32, width)
    columns = words([c * GOLDEN_32 % 2**32 for c in range(column, column + width)])
    x = builder.add(repeat(builder, key, width), columns)
    for shift, multiplier in zip((16, 13), MULTIPLIERS_32, strict=True):
        x = builder.mul(builder.xor(x, builder.lshr(x, words(shift))), words(multiplier))
    return builder.lshr(x, words(16))


def _to_bfloat16(builder: Any, chunk: Any, noise: Any) -> Any:
    words = noise.type
    bits = builder.add(builder.bitcast(chunk, words), noise)
    bits = builder.select(builder.fcmp_unordered("uno", chunk, chunk), words(0x7FC00000), bits)
    return builder.trunc(builder.lshr(bits, words(16)), ir.VectorType(_I16, words.count))


def _to_float16(builder: Any, chunk: Any, noise: Any) -> Any:
    words, floats = noise.type, chunk.type
    exponent = builder.and_(builder.bitcast(chunk, words), words(0xFF << 23))
    least = words(113 << 23)
    exponent = builder.select(builder.icmp_signed("<", exponent, least), least, exponent)
    spacing = builder.sub(exponent, words(10 << 23))
    per_spacing = builder.sub(words(254 << 23), spacing)
    multiples = builder.fmul(chunk, builder.bitcast(per_spacing, floats))
    below = _call(builder, "floor", multiples)
    chance = builder.fmul(builder.fsub(multiples, below), floats(2.0**16))
    up = builder.fcmp_ordered("<", builder.sitofp(noise, floats), chance)
    chosen = builder.fadd(below, builder.select(up, floats(1.0), floats(0.0)))
    rounded = builder.fmul(chosen, builder.bitcast(spacing, floats))
    halves = builder.fptrunc(rounded, ir.VectorType(ir.HalfType(), words.count))
    return builder.bitcast(halves, ir.VectorType(_I16, words.count))

"""Read and write a tile of rows, as float32. Addresses are int64, so tables may have any size.

ALIGNED says that dimensions are multiples of 4, and rows start at such, so that a thread can take
four values at once.
"""

import triton
import triton.language as tl

from jagrec.kernels import rng
from jagrec.kernels.gpu.launching import Value

_GOLDEN_64, _GOLDEN_32 = tl.constexpr(rng.GOLDEN_64), tl.constexpr(rng.GOLDEN_32)
_FIRST_64, _SECOND_64 = map(tl.constexpr, rng.MULTIPLIERS_64)
_FIRST_32, _SECOND_32 = map(tl.constexpr, rng.MULTIPLIERS_32)


@triton.jit
def tile_mask(is_row: Value, dims: Value, WIDTH: tl.constexpr, ALIGNED: tl.constexpr) -> Value:
    if ALIGNED:
        dims = dims // 4 * 4
    return is_row[:, None] & (tl.arange(0, WIDTH)[None, :] < dims[:, None])


@triton.jit
def _items(
    addresses: Value, ITEM: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr
) -> Value:
    first = addresses.to(tl.pointer_type(ITEM))
    if ALIGNED:
        first = tl.multiple_of(first, ITEM.primitive_bitwidth // 2)
    return first[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def load_tile(addresses: Value, mask: Value, ELEMENT: tl.constexpr, ALIGNED: tl.constexpr) -> Value:
    WIDTH: tl.constexpr = mask.shape[1]
    if ELEMENT == "bfloat16":  # As bits, since the interpreter has no such type.
        bits = tl.load(_items(addresses, tl.int16, WIDTH, ALIGNED), mask, 0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif ELEMENT == "float16":
        values = tl.load(_items(addresses, tl.float16, WIDTH, ALIGNED), mask, 0).to(tl.float32)
    else:
        values = tl.load(_items(addresses, tl.float32, WIDTH, ALIGNED), mask, 0)
    return values


@triton.jit
def load_packed_tile(
    addresses: Value,
    is_row: Value,
    dims: Value,
    mask: Value,
    BITS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Value:
    """kernels/packed.py's unpack."""
    first = addresses.to(tl.pointer_type(tl.uint8))
    if BITS == 8:
        codes = tl.load(_items(addresses, tl.uint8, mask.shape[1], ALIGNED), mask, 0).to(tl.int32)
    else:
        places = tl.arange(0, mask.shape[1])[None, :] * BITS
        codes = tl.load(first[:, None] + places // 8, mask, 0).to(tl.int32) >> places % 8
    tail = first + (dims * BITS + 7) // 8
    scales, biases = _half_at(tail, is_row), _half_at(tail + 2, is_row)
    values = (codes & (2**BITS - 1)).to(tl.float32) * scales[:, None] + biases[:, None]
    return tl.where(mask, values, 0.0)


@triton.jit
def _half_at(bytes: Value, mask: Value) -> Value:
    bits = tl.load(bytes, mask, 0).to(tl.int32) | tl.load(bytes + 1, mask, 0).to(tl.int32) << 8
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def store_tile(addresses: Value, values: Value, mask: Value, ALIGNED: tl.constexpr) -> None:
    tl.store(_items(addresses, tl.float32, mask.shape[1], ALIGNED), values, mask)


@triton.jit
def store_rounded_tile(
    addresses: Value,
    values: Value,
    mask: Value,
    row_keys: Value,
    first_columns: Value,
    ELEMENT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """kernels/rng.py's round_stochastically, bit for bit."""
    WIDTH: tl.constexpr = mask.shape[1]
    columns = first_columns[:, None] + tl.arange(0, WIDTH)[None, :]
    x = (row_keys[:, None] + columns * _GOLDEN_32) & 0xFFFFFFFF
    x = (x ^ x >> 16) * _FIRST_32 & 0xFFFFFFFF
    noise = (((x ^ x >> 13) * _SECOND_32 & 0xFFFFFFFF) >> 16).to(tl.int32)
    bits = values.to(tl.int32, bitcast=True)
    if ELEMENT == "bfloat16":
        upper = tl.where(values != values, 0x7FC0, (bits + noise) >> 16)
        tl.store(_items(addresses, tl.int16, WIDTH, ALIGNED), upper.to(tl.int16), mask)
    else:
        exponent = tl.maximum(bits >> 23 & 0xFF, 113) - 10
        multiples = values * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        below = tl.floor(multiples)
        chosen = below + (noise.to(tl.float32) < (multiples - below) * 65536.0).to(tl.float32)
        rounded = chosen * (exponent << 23).to(tl.float32, bitcast=True)
        tl.store(_items(addresses, tl.float16, WIDTH, ALIGNED), rounded.to(tl.float16), mask)


@triton.jit
def shift_right(x: Value, BITS: tl.constexpr) -> Value:
    return x >> BITS & (2 ** (64 - BITS) - 1)


@triton.jit
def next_key(key: Value, counter: Value) -> Value:
    x = key + counter * _GOLDEN_64
    x = (x ^ shift_right(x, 30)) * _FIRST_64
    x = (x ^ shift_right(x, 27)) * _SECOND_64
    return x ^ shift_right(x, 31)

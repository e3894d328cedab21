"""Counter-based random numbers: functions of (key, row, column), the same in every back end.

They do not depend on the order of the work, so neither threads nor a sharding plan change them.
The 64-bit mixer is SplitMix64's, and the 32-bit one is MurmurHash3's.
"""

import hashlib

import torch
from torch import Tensor

GOLDEN_64 = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS_64 = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
GOLDEN_32 = 0x9E3779B9
MULTIPLIERS_32 = (0x85EBCA6B, 0xC2B2AE35)
_LOW_32 = 2**32 - 1


def make_key(*parts: int | str) -> int:
    """An int64 that stands for these values, in any process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def fill_uniform(
    block: Tensor, key: int, rows: Tensor, first_column: int, low: float, high: float
) -> None:
    """Fill the float32 `block`, which has these rows of its table, from this column on."""
    columns = first_column + torch.arange(block.size(1), device=block.device)
    bits = next_key(next_key(key, rows)[:, None], columns)
    block.copy_(shift_right(bits, 40)).mul_((high - low) / 2**24).add_(low)


def round_stochastically(
    values: Tensor, dtype: torch.dtype, key: int, step: int, rows: Tensor, first_column: int = 0
) -> Tensor:
    """Round float32 `values` [n, dim] up or down to `dtype`, so that on average they are kept."""
    if dtype == values.dtype:
        return values
    row_keys = next_key(next_key(key, rows.new_tensor(step)), rows)
    columns = first_column + torch.arange(values.size(1), device=values.device)
    noise = _mix_32((row_keys[:, None] + columns * GOLDEN_32) & _LOW_32) >> 16
    bits = values.view(torch.int32)
    if dtype == torch.bfloat16:
        rounded = ((bits + noise.int()) & -(2**16)).view(torch.float32)
        return torch.where(values.isnan(), values, rounded).to(dtype)
    # The distance between neighbouring float16 values, which stops shrinking below 2^-14.
    spacing = (((bits >> 23 & 0xFF).clamp(min=113) - 10) << 23).view(torch.float32)
    multiples = values / spacing
    below = multiples.floor()
    return ((below + (noise < (multiples - below) * 2**16)) * spacing).to(dtype)


def next_key(key: Tensor | int, counter: Tensor) -> Tensor:
    """64 random bits for each counter, which can serve as a key in turn."""
    x = key + counter * GOLDEN_64
    x = (x ^ shift_right(x, 30)) * MULTIPLIERS_64[0]
    x = (x ^ shift_right(x, 27)) * MULTIPLIERS_64[1]
    return x ^ shift_right(x, 31)


def _mix_32(x: Tensor) -> Tensor:
    """Only the upper 16 bits are used, so the mixer's last shift is left out."""
    x = (x ^ x >> 16) * MULTIPLIERS_32[0] & _LOW_32
    return (x ^ x >> 13) * MULTIPLIERS_32[1] & _LOW_32


def shift_right(x: Tensor, bits: int) -> Tensor:
    """The unsigned shift, which int64 tensors lack."""
    return x >> bits & 2 ** (64 - bits) - 1

"""Random numbers as functions of (key, row, column), the same in every back end.

They do not depend on the order of the work, so neither threads nor a sharding plan change them.
The 64-bit mixer is SplitMix64's, and the 32-bit one is MurmurHash3's.
"""

import hashlib

GOLDEN_64 = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS_64 = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
GOLDEN_32 = 0x9E3779B9
MULTIPLIERS_32 = (0x85EBCA6B, 0xC2B2AE35)


def make_key(*parts: int | str) -> int:
    """An int64 that stands for these values, in any process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)

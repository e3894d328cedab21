"""Kernels that Numba compiles once, and that later processes load without importing it.

Importing and starting Numba takes longer than a small command's work. So kernels are plain
functions until one is missing from the cache. Nothing here imports torch.
"""

from jagrec.support.jit.arrays import array_kernel
from jagrec.support.jit.cache import machine_code
from jagrec.support.jit.marks import Deferred, inlined
from jagrec.support.jit.target import target

bytes_within, lowest_bit, word_at = (
    Deferred("jagrec.support.jit.bit_lowering", name)
    for name in ("bytes_within", "lowest_bit", "word_at")
)

__all__ = [
    "Deferred",
    "array_kernel",
    "bytes_within",
    "inlined",
    "lowest_bit",
    "machine_code",
    "target",
    "word_at",
]

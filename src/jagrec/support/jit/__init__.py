"""Kernels that Numba compiles once, and that later processes load without importing it.

Importing and starting Numba takes longer than a small command's work. So kernels are plain
functions until one is missing from the cache. Nothing here imports torch.
"""

from jagrec.support.jit.arrays import array_kernel
from jagrec.support.jit.cache import machine_code
from jagrec.support.jit.marks import Deferred, inlined
from jagrec.support.jit.target import target

__all__ = ["Deferred", "array_kernel", "inlined", "machine_code", "target"]

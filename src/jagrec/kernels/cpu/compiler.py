"""Compile kernels to C functions, cache them on disk, and call them by address.

A kernel returns True when it has done its work. False means bad input or, since Numba's C wrapper
returns zero for an exception, a failed bounds check.
"""

from collections.abc import Callable

from jagrec.kernels.cpu.language import LANES, TILE, bits_of, width_of
from jagrec.kernels.cpu.records import RECORDS
from jagrec.kernels.rng import GOLDEN_32, MULTIPLIERS_32
from jagrec.support.jit import Deferred, machine_code, target

# What lowering/ takes from other files. The cache sees only its own.
LOWERED_WITH = LANES, TILE, bits_of, width_of, repr(RECORDS), GOLDEN_32, MULTIPLIERS_32
_type_named = Deferred("jagrec.kernels.cpu.lowering.spans", "type_named")


def compile_kernel(function: Callable[..., bool], parameters: str) -> int:
    """The address of `function`, compiled for `parameters`, such as "Table float32[] int64"."""
    return machine_code(function, parameters, _type_named, LOWERED_WITH)


def converts_float16() -> bool:
    """Whether float16 conversions compile to instructions, and not to calls that nothing serves."""
    triple, _, features = target()
    return not triple.startswith("x86") or "+f16c" in features

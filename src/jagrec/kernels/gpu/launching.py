"""Launch a kernel."""

import subprocess
from collections.abc import Sequence
from typing import Any, SupportsInt, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl

# For annotations: a scalar, a pointer or a block of either. Triton takes only its own types.
Value: TypeAlias = tl.tensor
_THREADS, _WARP = 128, 64 if torch.version.hip else 32

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
# The values that one program holds: four for each thread. The interpreter pays for each program.
TILE = 1 << 14 if IS_INTERPRETED else 4 * _THREADS


def options_for(warp: int) -> dict[str, Any]:
    # With fused multiply-adds, results would depend on which variant was compiled.
    return {"enable_fp_fusion": False, "num_warps": _THREADS // warp}


def launch(kernel: Any, programs: Any, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of a kernel, on the device of its first argument."""
    if programs:
        run(kernel, programs, arguments, constants)


def run(kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> None:
    # The interpreter computes masked lanes too, and NumPy would warn of what it finds there.
    with np.errstate(all="ignore") if IS_INTERPRETED else torch.cuda.device(arguments[0].device):
        kernel[(programs,)](*arguments, **constants, **options_for(_WARP))


def obstacle(device: torch.device) -> str | None:
    """Return why the kernels cannot run on this device, if they cannot."""
    if IS_INTERPRETED:
        return "TRITON_INTERPRET is set" if device.type == "cuda" else None
    if device.type != "cuda":
        return f"Triton needs a GPU, and not {device}"
    try:
        triton.runtime.driver.active.get_current_device()  # It compiles Triton's launcher.
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        return (
            "Triton could not start. At run time it needs a C compiler (gcc, clang, or $CC), "
            f"Python's headers and the GPU's driver library: {str(error).splitlines()[0]}"
        )
    return None


def blocks_of(count: SupportsInt, size: int) -> int:
    return -(-int(count) // size)

"""Launch a kernel, and get small arrays to its device."""

import contextlib
from typing import Any, SupportsInt, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

# For annotations: a scalar, a pointer or a block of either. Triton takes only its own types.
Value: TypeAlias = tl.tensor
# With fused multiply-adds, results would depend on which variant was compiled.
OPTIONS = {"enable_fp_fusion": False}

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
# The values that one program holds: four for each thread. The interpreter pays for each program.
TILE = 1 << 14 if IS_INTERPRETED else 512


def launch(kernel: Any, programs: Any, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of a kernel, on the device of its first argument."""
    first = arguments[0]
    on_device = torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext()
    if programs:
        with on_device, np.errstate(all="ignore"):  # The interpreter computes masked lanes too.
            kernel[(programs,)](*arguments, **constants, **OPTIONS)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the device."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def blocks_of(count: SupportsInt, size: int) -> int:
    return -(-int(count) // size)

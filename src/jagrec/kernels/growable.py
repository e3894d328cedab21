"""Tensors that gain rows in place: they are the start of a far larger range of addresses."""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

from jagrec.machine.pages import HUGE_PAGE, reserve_addresses

_ADDRESSES = 1 << 38  # For each tensor: a process has room for 500 such ranges.
_MOST_FACTOR = 1 << 12  # So that small tensors, which may be many, take fewer.
_blocks: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """Return a contiguous tensor with this many rows. Further ones are zeros.

    The result of an earlier call grows over its own memory. Any other tensor is copied.
    """
    shape = rows, *tensor.shape[1:]
    size, kept = math.prod(shape) * tensor.element_size(), min(rows, len(tensor))
    block = _blocks.get(tensor.data_ptr()) if tensor.is_cpu and rows >= len(tensor) else None
    if block is not None and size <= len(block):
        return _view(block, shape, tensor.dtype)
    with torch.inference_mode(False):
        if tensor.is_cpu and size:
            grown = _view(_new_block(size), shape, tensor.dtype)
        else:
            grown = tensor.new_zeros(shape)
        grown[:kept] = tensor.detach()[:kept]
    return grown


def _new_block(size: int) -> np.ndarray:
    wanted = max(min(size * _MOST_FACTOR, _ADDRESSES), 2 * size)
    try:
        mapping = reserve_addresses(size + HUGE_PAGE, wanted + HUGE_PAGE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB: {error}") from None
    whole = np.frombuffer(mapping, np.uint8)
    block = whole[-whole.ctypes.data % HUGE_PAGE :]
    _blocks[block.ctypes.data] = block
    return block


def _view(block: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(block, dtype=dtype, count=math.prod(shape)).view(shape).detach()

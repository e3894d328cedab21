"""Host memory for tables and outputs: aligned, on huge pages, and reused."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.machine.pages import HUGE_PAGE, map_memory

Shape = tuple[tuple[int, ...], torch.dtype]

_CACHE_LINE = 64
# Below this, malloc serves a request from memory that it already has.
_WORTH_RECYCLING = 128 << 10
_MOST_SPARE_BLOCKS = 16  # A sharded step has about a dozen in use at once.
_KINDS: dict[type, tuple[int, Tensor]] = {
    np.float32: (4, torch.empty(0, dtype=torch.float32, device="cpu")),
    np.int64: (8, torch.empty(0, dtype=torch.int64, device="cpu")),
}


def allocate(shapes: Sequence[Shape], device: torch.device | None = None) -> list[Tensor]:
    """Zeroed tensors. On the CPU they are in one mapping, so that small tables share huge pages.

    Each has a storage of its own, and so can be saved or moved without the others.
    """
    if device is not None and device.type != "cpu":
        return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in shapes]
    sizes = [round_up(math.prod(shape) * dtype.itemsize, _CACHE_LINE) for shape, dtype in shapes]
    block = _map_block(sum(sizes))
    tensors, start = [], 0
    for (shape, dtype), size in zip(shapes, sizes, strict=True):
        flat = torch.frombuffer(block[start:].data, dtype=dtype, count=math.prod(shape))
        tensors.append(flat.view(shape).detach())
        start += size
    return tensors


class Recycler:
    """Hands out uninitialised tensors, and takes their memory back when nothing refers to it.

    Large fresh tensors come from the operating system, and faulting their pages in can take as
    long as a lookup that fills them.
    """

    def __init__(self, most_spare: int = _MOST_SPARE_BLOCKS) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=most_spare)
        self._lent: dict[int, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}
        spare, lent = self._spare, self._lent

        def take_back(reference: weakref.ref[np.ndarray]) -> None:
            spare.append(lent.pop(id(reference))[1])

        self._take_back = take_back

    def __del__(self) -> None:
        self._lent.clear()

    def empty(self, shape: tuple[int, ...], dtype: type[np.number]) -> Tensor:
        item_size, like = _KINDS[dtype]
        size = math.prod(shape) * item_size
        if size < _WORTH_RECYCLING:
            return like.new_empty(shape)
        block = self._take(size)
        # The tensor's storage holds `lease`, so it dies with the last view of the tensor.
        lease = np.ndarray(shape, dtype, block)
        reference = weakref.ref(lease, self._take_back)
        self._lent[id(reference)] = (reference, block)
        return torch.from_numpy(lease)

    def _take(self, size: int) -> np.ndarray:
        # Each deque operation is atomic, so threads need no lock.
        try:
            for _ in range(len(self._spare)):
                block = self._spare.pop()
                if size <= len(block) <= 2 * size:
                    return block
                self._spare.appendleft(block)
        except IndexError:
            pass
        return _map_block(size + size // 8)


def _map_block(size: int) -> np.ndarray:
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 2 else _CACHE_LINE
    length = round_up(size, alignment) + alignment
    try:
        mapping = map_memory(length, alignment == HUGE_PAGE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB: {error}") from None
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % alignment
    return whole[start : start + size]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

"""Sparse scratch files, mapped into memory. They have no name, so they go with their process."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from jagrec.kernels.memory import Shape, round_up
from jagrec.machine import pages, system
from jagrec.support.errors import InputError

FOLDER_VARIABLE = "JAGREC_OFFLOAD_DIR"
_ALIGNMENT = pages.HUGE_PAGE  # The largest page that a write can dirty, and so need blocks for.
_MAPPED_SHARE = 1 / 8  # Of the machine's memory.


def default_folder() -> str:
    """The folder for offloaded tables."""
    return os.environ.get(FOLDER_VARIABLE) or pages.folder_on_disk()


def free_bytes(folder: str | None) -> int:
    path = Path(folder or default_folder()).absolute()
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


class Region:
    """A tensor in a scratch file. Only its reserved rows may be touched.

    Writing to a hole of a mapped file on a full disk would kill the process by SIGBUS.
    """

    def __init__(self, file: "ScratchFile", start: int, tensor: Tensor) -> None:
        self.tensor, self._file, self._start = tensor, file, start
        self._row_bytes, self._reserved = tensor.nbytes // len(tensor), 0

    def reserve(self, rows: int) -> None:
        if (size := rows * self._row_bytes) > self._reserved:
            end = round_up(size, _ALIGNMENT)
            self._file.reserve(self._start + self._reserved, end - self._reserved)
            self._reserved = end

    def with_rows(self, rows: int) -> "Region":
        """Return it with further rows. One that shares its file is copied to a file of its own."""
        shape, dtype = (rows, *self.tensor.shape[1:]), self.tensor.dtype
        if self._file.size > round_up(self.tensor.nbytes, _ALIGNMENT):
            (grown,) = allocate_regions([(shape, dtype)], self._file.folder)
            grown.reserve(used := min(self._reserved // self._row_bytes, len(self.tensor)))
            grown.tensor[:used] = self.tensor[:used]
            return grown
        self._file.extend(round_up(rows * self._row_bytes, _ALIGNMENT))
        grown = self._file.region(0, shape, dtype)
        grown._reserved = self._reserved
        return grown


class ScratchFile:
    _open: ClassVar["weakref.WeakSet[ScratchFile]"] = weakref.WeakSet()
    _mapped_by_others = 0.0

    def __init__(self, folder: str | None, size: int) -> None:
        self.folder = folder or default_folder()
        try:
            os.makedirs(self.folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="jagrec-", dir=self.folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(f"a file of {size / 1e9:,.1f} GB", error) from None
        weakref.finalize(self, self._file.close)
        self.extend(size)
        self._open.add(self)

    def extend(self, size: int) -> None:
        """Map it anew at this size. Earlier regions stay valid, and share their rows with it."""
        try:
            self.mapping, self.size = pages.map_sparse_file(self._file, size), size
        except OSError as error:
            raise self._failure(f"a file of {size / 1e9:,.1f} GB", error) from None

    def region(self, start: int, shape: Sequence[int], dtype: torch.dtype) -> Region:
        flat = torch.frombuffer(self.mapping, dtype=dtype, count=math.prod(shape), offset=start)
        return Region(self, start, flat.view(shape).detach())

    def reserve(self, start: int, size: int) -> None:
        try:
            pages.reserve(self._file, start, size)
        except OSError as error:
            raise self._failure(f"{size / 1e6:,.0f} MB more", error) from None

    @classmethod
    def limit_mapped_memory(cls) -> None:
        """Unmap pages if there are many. They stay in the page cache, but leave our RSS."""
        if system.mapped_share() - cls._mapped_by_others > _MAPPED_SHARE:
            for file in list(cls._open):
                pages.unmap_pages(file.mapping)
            cls._mapped_by_others = system.mapped_share()

    def _failure(self, wanted: str, error: OSError) -> InputError:
        return InputError(
            f"offloaded tables need {wanted} in {self.folder}: {error.strerror}. Make room there, "
            f"or choose another folder with offload_dir or {FOLDER_VARIABLE}."
        )


def allocate_regions(shapes: Sequence[Shape], folder: str | None) -> list[Region]:
    """Tensors in one scratch file, since a process can open only so many."""
    sizes = [round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT) for shape, dtype in shapes]
    file, regions, start = ScratchFile(folder, sum(sizes)), [], 0
    for (shape, dtype), size in zip(shapes, sizes, strict=True):
        regions.append(file.region(start, shape, dtype))
        start += size
    return regions

"""A folder of arrays that grow at their ends. Each is a raw file, which can be mapped."""

import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.support.errors import InputError
from jagrec.support.files import file_checksum


class ArrayFiles:
    """The arrays in `folder`. `index` is JSON: the dtype, shape and CRC-32 of each."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder, self.index = folder, index

    def append(self, name: str, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values)
        mode = "ab" if name in self.index else "wb"
        empty = {"dtype": values.dtype.str, "shape": [0, *values.shape[1:]], "crc32": 0}
        entry = self.index.setdefault(name, empty)
        assert (entry["dtype"], entry["shape"][1:]) == (empty["dtype"], list(values.shape[1:]))
        data = values.reshape(-1).view(np.uint8).data
        with self.path(name).open(mode) as file:
            file.write(data)
        entry["shape"][0] += len(values)
        entry["crc32"] = zlib.crc32(data, entry["crc32"])

    def append_rows(self, arrays: Arrays, prefix: str = "") -> None:
        """Append encoded rows, whose bounds count from their own first item."""
        for name, values in sorted(arrays.items()):  # Bounds come before the items that they count.
            if name.startswith("bounds") and prefix + name in self.index:
                values = values[1:] + self.rows(prefix + name.replace("bounds", "items"))
            self.append(prefix + name, values)

    def rows(self, name: str) -> int:
        return self.index[name]["shape"][0]

    def read(self, name: str, first: int = 0, end: int | None = None) -> np.ndarray:
        """Return a copy of some rows. Unlike mapped pages, it does not stay resident."""
        dtype, (rows, *shape) = np.dtype(self.index[name]["dtype"]), self.index[name]["shape"]
        count, width = min(rows, rows if end is None else end) - first, math.prod(shape)
        offset = first * width * dtype.itemsize
        return np.fromfile(self.path(name), dtype, count * width, "", offset).reshape(count, *shape)

    def mapped(self, name: str) -> np.ndarray:
        dtype, shape = self.index[name]["dtype"], tuple(self.index[name]["shape"])
        if not math.prod(shape):
            return np.empty(shape, dtype)
        return np.asarray(np.memmap(self.path(name), dtype, "r", shape=shape))

    def cut_back(self) -> None:
        """Drop what was appended after `index` was stored."""
        for name in self.index:
            if self.path(name).exists() and self.path(name).stat().st_size > self._size(name):
                os.truncate(self.path(name), self._size(name))

    def verify(self) -> None:
        for name, entry in self.index.items():
            path = self.path(name)
            if not path.is_file():
                raise InputError(f"{self.folder} is incomplete: {path.name} is missing.")
            if path.stat().st_size != self._size(name) or file_checksum(path) != entry["crc32"]:
                raise InputError(f"{path} is damaged or cut short: its checksum is wrong.")

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.bin"

    def _size(self, name: str) -> int:
        return math.prod(self.index[name]["shape"]) * np.dtype(self.index[name]["dtype"]).itemsize


def sampled_runs(rows: int, runs: int, length: int) -> np.ndarray:
    """Return row numbers, [runs, length] or fewer, of runs that are spread evenly over `rows`."""
    firsts = np.unique(np.linspace(0, max(rows - length, 0), runs, dtype=int))
    return firsts[:, None] + np.arange(min(length, rows))

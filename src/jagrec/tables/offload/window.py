"""A rectangle of an offloaded table, whose rows can be read and written."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from jagrec.machine import system
from jagrec.support import torch_compat
from jagrec.tables.offload.copies import LOCK
from jagrec.tables.offload.store import RowArray
from jagrec.tables.sharded import row_blocks, runs_of

_aten = torch.ops.aten
_ALIASES = {_aten.alias, _aten.detach}
_RESHAPES = {_aten.expand, _aten.view}


class RowWindow(Tensor):
    """A window onto a RowArray: `spans` has its rows and columns, and `dims` those not selected.

    Its subclass Offloaded adds PyTorch's operators. Rows count from the window's first.
    """

    array: RowArray
    spans: tuple[range, ...]
    dims: tuple[int, ...]
    is_alias: bool

    def __new__(
        cls, array: RowArray, dims: tuple[int, ...], spans: tuple[range, ...] | None = None
    ) -> Self:
        window = spans or tuple(map(range, array.home.shape))
        shape, kind = [len(window[dim]) for dim in dims], array.home.dtype
        tensor = torch_compat.wrapper_tensor(cls, shape, kind, array.store.device)
        tensor.array, tensor.spans, tensor.dims, tensor.is_alias = array, window, dims, bool(spans)
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def values_copy(self) -> Tensor:
        """All its values, as an ordinary tensor."""
        if len(blocks := row_blocks(self)) == 1:
            return self._read(_listed(self.spans[0])).reshape(self.shape)
        if self.is_cpu and self.nbytes > system.available_bytes():
            raise MemoryError(
                f"this needs all {self.nbytes / 1e9:,.1f} GB of an offloaded table in memory. Take "
                "some rows at a time, or use save_checkpoint."
            )
        whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for (first, *_), (count, *_) in blocks:
            rows = _listed(self.spans[0][first : first + count])
            whole[first : first + count] = self._read(rows).reshape(count, *self.shape[1:])
        return whole

    def touched_rows(self) -> np.ndarray:
        """The rows that may differ from their initial values. The window has no step."""
        rows, span = self.array.touched(), self.spans[0]
        return rows[slice(*rows.searchsorted([span.start, span.stop]))] - span.start

    def blocks_of(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """These rows with their values, a few megabytes at a time."""
        return ((run, self.read_rows(run)) for run in runs_of(rows, self))

    def view_by(self, packet: Any, *args: Any) -> Self:
        """The result of a view operator of PyTorch."""
        spans, dims = list(self.spans), list(self.dims)
        if packet is _aten.slice:
            dim, start, end, step = args + (0, None, None, 1)[len(args) :]
            spans[dims[dim]] = spans[dims[dim]][start:end:step]
        elif packet is _aten.select:
            index = spans[dims[args[0]]][args[1]]
            spans[dims.pop(args[0])] = range(index, index + 1)
        elif packet not in _ALIASES and not (packet in _RESHAPES and args[0] == list(self.shape)):
            raise unsupported(packet.__name__)
        return type(self)(self.array, tuple(dims), tuple(spans))

    def read_rows(self, rows: np.ndarray) -> Tensor:
        span = self.spans[0]
        return self._read(span.start + span.step * rows).reshape(len(rows), *self.shape[1:])

    def write_rows(self, rows: np.ndarray, values: Tensor) -> None:
        span = self.spans[0]
        self._write(span.start + span.step * rows, values.expand(len(rows), *self.shape[1:]))

    def _read(self, rows: np.ndarray) -> Tensor:
        return self.array.read(rows)[:, self._columns()].contiguous().to(self.device)

    def _write(self, rows: np.ndarray, values: Tensor) -> None:
        values = values.reshape(len(rows), len(self.spans[1]))
        with LOCK:
            if len(self.spans[1]) < self.array.home.size(1):
                whole = self.array.read(rows)
                whole[:, self._columns()] = values
                values = whole
            self.array.write(rows, values)

    def write_all(self, values: Tensor) -> None:
        """Give the whole window these values, of its own shape."""
        self._write(_listed(self.spans[0]), values)

    def _columns(self) -> slice:
        return slice(self.spans[1].start, self.spans[1].stop, self.spans[1].step)

    def is_whole(self) -> bool:
        return self.dims[:1] == (0,) and tuple(map(len, self.spans)) == self.array.home.shape

    def place_in_table(self) -> list[tuple[int, ...]]:
        """Equal for two windows onto the same part of tables, however those are cut."""
        pairs = zip(self.array.store.origin, self.spans, strict=True)
        return [self.dims, *((at + span.start, len(span), span.step) for at, span in pairs)]


def plain(tensor: Any) -> Any:
    """An ordinary tensor with its values."""
    return tensor.values_copy() if isinstance(tensor, RowWindow) else tensor


def _listed(span: range) -> np.ndarray:
    return np.arange(span.start, span.stop, span.step)


def unsupported(operation: str) -> TypeError:
    return TypeError(
        f"{operation} needs a tensor in memory, and this one is offloaded. Slice or index "
        "its rows, and clone() those; copy_() puts them back. For several ranks use "
        "DistributedModelParallel; fully_shard takes tables as ignored_params."
    )

"""The tensor that stands for an offloaded table or its state, so that ordinary code can use it."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.machine import system
from jagrec.support import torch_compat
from jagrec.tables.offload.store import Initial, RowArray, RowStore, new_arrays
from jagrec.tables.offload.work import LOCK
from jagrec.tables.sharded import Sharded, row_blocks, runs_of

_aten = torch.ops.aten
_ALIASES = {_aten.alias, _aten.detach}
_RESHAPES = {_aten.expand, _aten.view}


class Offloaded(Tensor):
    """A window onto a RowArray: `spans` has its rows and columns, and `dims` those not selected.

    Slices are such windows too. Indexing by rows reads or writes just those, element-wise changes
    go block by block, and any other operation gets a copy of the whole window. If it writes to
    that, the copy is written back.
    """

    array: RowArray
    spans: tuple[range, ...]
    dims: tuple[int, ...]
    is_alias: bool

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    def __new__(
        cls, array: RowArray, dims: tuple[int, ...], spans: tuple[range, ...] | None = None
    ) -> "Offloaded":
        window = spans or tuple(map(range, array.home.shape))
        shape, kind = [len(window[dim]) for dim in dims], array.home.dtype
        tensor = torch_compat.wrapper_tensor(cls, shape, kind, array.store.device)
        tensor.array, tensor.spans, tensor.dims, tensor.is_alias = array, window, dims, bool(spans)
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(
                f"an offloaded tensor of shape {list(self.shape)} cannot take data of shape "
                f"{list(value.shape)}. Build a table of that size, and copy_() the rows into it."
            )
        self.detach().copy_(value.detach())

    def __repr__(self) -> str:  # type: ignore[override]
        location = self.array.store.storage.location.upper()
        return f"Offloaded({list(self.shape)}, {self.dtype}, {location})"

    def tolist(self) -> Any:
        return self.values_copy().tolist()

    # These would hand out its memory, or a copy whose edits go nowhere.

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise unsupported("numpy")
        array = self.values_copy().cpu().numpy()
        array.flags.writeable = False
        return array

    def __dlpack__(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported("DLPack")

    def share_memory_(self) -> NoReturn:
        raise unsupported("share_memory_")

    def values_copy(self) -> Tensor:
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
        """Those of a window of consecutive rows, counted from its first."""
        rows, span = self.array.touched(), self.spans[0]
        return rows[slice(*rows.searchsorted([span.start, span.stop]))] - span.start

    def blocks_of(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        return ((run, self._take(run)) for run in runs_of(rows, self))

    def __copy__(self) -> Tensor:
        return _dressed(self._view(_aten.alias), *self._role())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self._is_whole():
            return self.values_copy()
        twin = _blank(copy.deepcopy(self.array.store, memo), self.shape, self.dtype)
        twin.copy_(self.detach())
        return memo.setdefault(id(self), _dressed(twin, *self._role()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A state_dict's is saved as plain values, which open anywhere."""
        if self.is_alias and not isinstance(self, nn.Parameter):
            return self.values_copy().__reduce_ex__(protocol)
        blocks = [(torch.tensor(r), v.cpu()) for r, v in self.blocks_of(self.touched_rows())]
        form = self.array.store, tuple(self.shape), self.dtype
        return _rebuild, (*form, tuple(self.array.initial), blocks, *self._role())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if Sharded in types:  # It takes its pieces' share of this tensor.
            return NotImplemented
        from jagrec.tables.offload.operators import dispatch  # It imports this module.

        return dispatch(func, args, kwargs or {})

    def _view(self, packet: Any, *args: Any) -> "Offloaded":
        spans, dims = list(self.spans), list(self.dims)
        if packet is _aten.slice:
            dim, start, end, step = args + (0, None, None, 1)[len(args) :]
            spans[dims[dim]] = spans[dims[dim]][start:end:step]
        elif packet is _aten.select:
            index = spans[dims[args[0]]][args[1]]
            spans[dims.pop(args[0])] = range(index, index + 1)
        elif packet not in _ALIASES and not (packet in _RESHAPES and args[0] == list(self.shape)):
            raise unsupported(packet.__name__)
        return Offloaded(self.array, tuple(dims), tuple(spans))

    def _take(self, rows: np.ndarray) -> Tensor:
        span = self.spans[0]
        return self._read(span.start + span.step * rows).reshape(len(rows), *self.shape[1:])

    def _put(self, rows: np.ndarray, values: Tensor) -> None:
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

    def _assign(self, values: Tensor) -> None:
        """Give the whole window these values, of its own shape."""
        self._write(_listed(self.spans[0]), values)

    def _columns(self) -> slice:
        return slice(self.spans[1].start, self.spans[1].stop, self.spans[1].step)

    def _is_whole(self) -> bool:
        return self.dims[:1] == (0,) and tuple(map(len, self.spans)) == self.array.home.shape

    def _in_table(self) -> list[tuple[int, ...]]:
        pairs = zip(self.array.store.origin, self.spans, strict=True)
        return [self.dims, *((at + span.start, len(span), span.step) for at, span in pairs)]

    def _role(self) -> tuple[bool, bool]:
        return isinstance(self, nn.Parameter), self.requires_grad


def plain(tensor: Any) -> Any:
    """An ordinary tensor with its values."""
    return tensor.values_copy() if isinstance(tensor, Offloaded) else tensor


def store_of(tensor: Tensor) -> RowStore | None:
    return tensor.array.store if isinstance(tensor, Offloaded) else None


def _listed(span: range) -> np.ndarray:
    return np.arange(span.start, span.stop, span.step)


def unsupported(operation: str) -> TypeError:
    return TypeError(
        f"{operation} needs a tensor in memory, and this one is offloaded. Slice or index "
        "its rows, and clone() those; copy_() puts them back. For several ranks use "
        "DistributedModelParallel; fully_shard takes tables as ignored_params."
    )


def _blank(store: RowStore, shape: Sequence[int], dtype: torch.dtype) -> Offloaded:
    (array,) = new_arrays([(store, [*shape, 1][1], dtype)])
    return Offloaded(array, tuple(range(len(shape))))


def _dressed(tensor: Offloaded, is_parameter: bool, requires_grad: bool) -> Tensor:
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _rebuild(
    store: RowStore,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    initial: tuple[Any, ...],
    blocks: list[tuple[Tensor, Tensor]],
    *role: bool,
) -> Tensor:
    tensor = _blank(store, shape, dtype)
    tensor.array.restart(Initial(*initial))
    for rows, values in blocks:
        tensor[rows] = values
    return _dressed(tensor, *role)


torch.serialization.add_safe_globals([_rebuild])

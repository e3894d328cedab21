"""The tensor that stands for an offloaded table or its state, so that ordinary code can use it."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from jagrec.support import torch_compat
from jagrec.tables.offload.operators import dispatch
from jagrec.tables.offload.store import Initial, RowStore, new_arrays
from jagrec.tables.offload.window import RowWindow, unsupported
from jagrec.tables.sharded import Sharded


class Offloaded(RowWindow):
    """An offloaded table or its state, as a tensor. Its slices are such tensors too.

    Indexing by rows reads or writes just those, element-wise changes go block by block, and any
    other operation gets a copy of the whole. If it writes to that, the copy is written back.
    """

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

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

    def __copy__(self) -> Tensor:
        return _in_role(self.view_by(torch.ops.aten.alias), *self._role())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_whole():
            return self.values_copy()
        twin = _blank(copy.deepcopy(self.array.store, memo), self.shape, self.dtype)
        twin.copy_(self.detach())
        return memo.setdefault(id(self), _in_role(twin, *self._role()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the touched rows. A tensor of a state_dict becomes plain, to open anywhere."""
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
        return dispatch(func, args, kwargs or {})

    def _role(self) -> tuple[bool, bool]:
        return isinstance(self, nn.Parameter), self.requires_grad


def store_of(tensor: Tensor) -> RowStore | None:
    return tensor.array.store if isinstance(tensor, Offloaded) else None


def _blank(store: RowStore, shape: Sequence[int], dtype: torch.dtype) -> Offloaded:
    (array,) = new_arrays([(store, [*shape, 1][1], dtype)])
    return Offloaded(array, tuple(range(len(shape))))


def _in_role(tensor: Offloaded, is_parameter: bool, requires_grad: bool) -> Tensor:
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
    return _in_role(tensor, *role)


torch.serialization.add_safe_globals([_rebuild])

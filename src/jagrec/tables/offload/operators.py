"""PyTorch's operators on offloaded tensors. Whatever one of them writes reaches the table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.support import torch_compat
from jagrec.support.torch_compat import pytree
from jagrec.tables.offload.copies import LOCK
from jagrec.tables.offload.store import Initial
from jagrec.tables.offload.window import RowWindow, plain, unsupported
from jagrec.tables.sharded import row_blocks

_aten = torch.ops.aten
_OVERWRITING = {_aten.copy_, _aten.fill_, _aten.zero_, _aten.uniform_, _aten.normal_}
_SINGLE = {"copy_": _aten.copy_.default, "zero_": _aten.zero_.default}
_BY_ROW_LIST = {_aten.index_select, _aten.index_copy_, _aten.index_fill_, _aten.index_add_}
# They share their input's memory, and their schemas do not say so.
_UNDECLARED_VIEWS = {
    *(_aten.unsafe_split, _aten.unsafe_split_with_sizes),
    *(_aten.unsafe_chunk, torch_compat.UNSAFE_VIEW),
}


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator that has an offloaded tensor among its arguments."""
    first, packet = args[0] if args else None, func.overloadpacket
    if func.is_view and isinstance(first, RowWindow):
        with torch.inference_mode(first.is_inference()):  # A view has its base's kind.
            return first.view_by(packet, *args[1:])
    if packet in _UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags:
        raise unsupported(packet.__name__)
    if not (schema := torch_compat.schema_of(func)).is_mutable:
        return _compute(func, args, kwargs)
    if any(argument.is_out for argument in schema.arguments):
        return _edit_copies(func, args, kwargs)
    if torch_compat.foreach_name(func):
        return _edit_each(func, args, kwargs)
    if (rows := _listed_rows(packet, args)) is not None:
        return _edit_rows(func, rows, args, kwargs)
    if packet in _OVERWRITING or torch.Tag.pointwise in func.tags:
        return _edit_elements(func, packet, args[0], args[1:], kwargs)
    return _edit_copies(func, args, kwargs)


def _compute(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    packet = func.overloadpacket
    if packet is _aten.is_pinned:
        return False
    if packet in (_aten.new_empty, _aten.new_zeros):
        like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
        return func(like, *args[1:], **kwargs)
    if (rows := _listed_rows(packet, args)) is not None:
        return args[0].read_rows(rows)
    args, kwargs = pytree.tree_map_only(RowWindow, plain, (args, kwargs))
    return func(*args, **kwargs)


def _listed_rows(packet: Any, args: Sequence[Any]) -> np.ndarray | None:
    """The rows of the first argument, if the operator picks whole ones by a list of numbers."""
    if packet in _BY_ROW_LIST and args[1] == 0:
        index = args[2]
    elif packet in (_aten.index, _aten.index_put_) and len(args[1]) == 1:
        index = args[1][0]
    else:
        return None
    table, is_list = args[0], index.dim() == 1 and index.dtype in (torch.int32, torch.int64)
    if not is_list or not isinstance(table, RowWindow) or table.dims[:1] != (0,):
        return None
    rows = plain(index).cpu().long().numpy()
    if len(outside := rows[(rows >= len(table)) | (rows < -len(table))]):
        raise IndexError(f"row {outside[0]} is outside of an offloaded tensor of {len(table)}.")
    return rows % max(len(table), 1)


def _edit_rows(func: Any, rows: np.ndarray, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Run an indexed write on a copy of just its rows."""
    target, is_put = args[0], func.overloadpacket is _aten.index_put_
    rest = pytree.tree_map_only(RowWindow, plain, args[2 if is_put else 3 :])
    if func.overloadpacket is not _aten.index_add_ and not (is_put and any(rest[1:])):
        target.write_rows(rows, torch.as_tensor(rest[0]))  # Nothing of the old values remains.
        return target
    distinct, places = np.unique(rows, return_inverse=True)
    index = torch.from_numpy(places).to(target.device)
    with LOCK:
        block = target.read_rows(distinct)
        func(block, *([[index]] if is_put else [0, index]), *rest, **kwargs)
        target.write_rows(distinct, block)
    return target


def _edit_each(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A foreach operator, on one tensor of its lists after another."""
    is_list = [isinstance(argument, list) for argument in args]
    if len({len(argument) for argument in args if isinstance(argument, list)}) > 1:
        raise ValueError(f"the lists given to {func.overloadpacket.__name__} differ in length.")

    def on_one(*single: Any, **keywords: Any) -> None:
        pairs = zip(single, is_list, strict=True)
        func(*([value] if was_list else value for value, was_list in pairs), **keywords)

    one = _SINGLE.get(torch_compat.foreach_name(func) or "")
    has_scalars = [p.name == "scalars" for p in torch_compat.schema_of(func).arguments]
    for i, target in enumerate(args[0]):
        rest = [
            argument[i] if was_list else argument[i : i + 1] if is_scalars else argument
            for argument, was_list, is_scalars in zip(args, is_list, has_scalars, strict=False)
        ]
        _edit_elements(one or on_one, one and one.overloadpacket, target, rest[1:], kwargs)


def _edit_elements(
    edit: Callable[..., Any], packet: Any, target: Tensor, args: Sequence[Any], kwargs: Any
) -> Tensor:
    """An element-wise edit, block by block. Filling and copying whole tables touch no new row."""
    if isinstance(target, RowWindow) and _replaced_sparsely(packet, target, args[0] if args else 0):
        return target

    def has_rows(tensor: Tensor) -> bool:
        return tensor.dim() == target.dim() > 0 and len(tensor) == len(target)

    def as_operand(tensor: RowWindow) -> Tensor:
        """A copy, if it is other rows of the target, which would change while being read."""
        overlaps = isinstance(target, RowWindow) and tensor.array is target.array
        is_moved = overlaps and tensor.spans[0] != target.spans[0]  # type: ignore[attr-defined]
        return tensor if has_rows(tensor) and not is_moved else plain(tensor)

    operands = pytree.tree_map_only(RowWindow, as_operand, (args, kwargs))
    for origin, shape in row_blocks(target):
        run = slice(origin[0], origin[0] + shape[0]) if origin else ...

        def cut(tensor: Tensor, run: Any = run) -> Tensor:
            return plain(tensor[run]) if has_rows(tensor) else tensor

        with LOCK:  # Or another thread's update of these rows would be overwritten.
            part = target[run]
            is_overwritten = isinstance(part, RowWindow) and packet in _OVERWRITING
            block = part.new_empty(part.shape) if is_overwritten else plain(part)
            positional, keywords = pytree.tree_map_only(Tensor, cut, operands)
            edit(block, *positional, **keywords)
            if isinstance(part, RowWindow):
                part.write_all(block)
    return target


def _replaced_sparsely(packet: Any, target: RowWindow, source: Any) -> bool:
    """Fill or copy a whole table through its initial values. Returns False for other edits."""
    if packet in (_aten.fill_, _aten.zero_) and target.is_whole():
        target.array.restart(Initial(0, float(source), float(source)))
        return True
    is_copy = packet is _aten.copy_ and isinstance(source, RowWindow)
    if not is_copy or source.place_in_table() != target.place_in_table():
        return False
    if source.array is target.array:
        return True
    if not target.is_whole() or source.dtype != target.dtype:
        return False
    with LOCK:
        target.array.restart(source.array.initial)
        for rows, values in source.blocks_of(source.touched_rows()):
            target.write_rows(rows, values)
    return True


def _edit_copies(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run any operator on whole copies, and write back those that it may have changed."""
    parameters = torch_compat.schema_of(func).arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    with LOCK:
        copies = {id(t): t.values_copy() for t in _offloaded_in((args, kwargs))}
        args, kwargs = pytree.tree_map_only(RowWindow, lambda t: copies[id(t)], (args, kwargs))
        result, targets = func(*args, **kwargs), _offloaded_in(written)
        if any(copies[id(target)].shape != target.shape for target in targets):
            raise unsupported(f"{func.overloadpacket.__name__} with a result of another shape")
        for target in targets:
            target.copy_(copies[id(target)])
    originals = {id(copies[id(target)]): target for target in targets}
    return pytree.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _offloaded_in(tree: Any) -> list[RowWindow]:
    return list({id(t): t for t in pytree.tree_leaves(tree) if isinstance(t, RowWindow)}.values())

"""A table as its initial values and the rows that differ, however it is held and cut."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels.initial import fill_uniform
from jagrec.tables.offload.store import Initial
from jagrec.tables.offload.tensor import Offloaded
from jagrec.tables.sharded import Origin, pieces_of


def restart(tensor: Tensor, initial: Initial) -> None:
    """Give all that this rank holds of a tensor these initial values."""
    for piece, origin in pieces_of(tensor):
        if isinstance(piece, Offloaded):
            piece.array.restart(initial)
        elif initial.low == initial.high:
            piece.fill_(initial.low)
        else:
            fill_uniform(piece, initial.key, origin, initial.low, initial.high)


def put_rows(target: Tensor, origin: Origin, rows: np.ndarray, values: Tensor, column: int) -> None:
    """Copy what `target` holds of `values`, which has these rows of a table from `column` on."""
    is_inside = (rows >= origin[0]) & (rows < origin[0] + len(target))
    if target.dim() > 1:
        low, high = max(column, origin[1]), min(column + values.size(1), origin[1] + target.size(1))
        if low >= high:
            return
        target = target[:, low - origin[1] : high - origin[1]]
        values = values[:, low - column : high - column]
    chosen = values if is_inside.all() else values[torch.from_numpy(is_inside)]
    index = torch.from_numpy(rows[is_inside] - origin[0]).to(target.device)
    target.index_copy_(0, index, chosen.to(target.device, target.dtype))


def held_values(tensor: Tensor) -> Iterator[Tensor]:
    """The values that this rank holds of a tensor, without untouched offloaded rows."""
    for piece, _ in pieces_of(tensor):
        if isinstance(piece, Offloaded):
            yield from (values for _, values in piece.blocks_of(piece.touched_rows()))
        else:
            yield piece

"""Tensors of which every rank has a copy: dense parameters, and replicated tables."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.tables.offload.tensor import plain
from jagrec.tables.sharded import row_blocks, window


@torch.no_grad()
def unequal_copies(ranks: Communicator, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Collective. Those whose first block of rows differs between ranks by more than rounding."""
    tensors = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]
    blocks = (plain(t.detach()[window(*row_blocks(t)[0])]).double() for t in tensors)
    mine = [float(total) for block in blocks for total in (block.sum(), block.abs().sum())]
    found = ranks.floats("comparing the ranks' copies", mine)
    sums, sizes = found[:, ::2], found[0, 1::2]
    with np.errstate(invalid="ignore"):  # Infinite weights, as in a mask.
        differs = (np.abs(sums - sums[0]) > 1e-6 * sizes).any(0)
    return [tensor for tensor, is_unequal in zip(tensors, differs, strict=True) if is_unequal]


@torch.no_grad()
def copy_from_first_rank(ranks: Communicator, table: Tensor) -> None:
    """Collective. It goes by blocks, since the table may be offloaded."""
    for origin, shape in row_blocks(table):
        rows = table.detach()[window(origin, shape)]
        block = plain(rows).clone()
        ranks.broadcast(block, 0)
        rows.copy_(block)

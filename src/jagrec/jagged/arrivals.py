"""Reorder what an all-to-all delivers, rank after rank, into a batch's order, key after key."""

import torch
from torch import Tensor

from jagrec.jagged import ops
from jagrec.jagged.jagged_tensor import JaggedTensor


def strides_by_key(strides: Tensor, ranks: int, stagger: int) -> list[list[int]]:
    """[ranks * keys] -> [keys][ranks], with the ranks taken `stagger` at a time."""
    keys = strides.numel() // ranks
    by_key = strides.view(stagger, ranks // stagger, keys).permute(2, 1, 0).reshape(keys, ranks)
    return torch.jit.annotate(list[list[int]], by_key.long().tolist())


def sort_by_key(
    bags: JaggedTensor, order: Tensor | None, runs: Tensor | None, stride_per_rank: list[int] | None
) -> JaggedTensor:
    """Put runs of bags in `order`. Unless `runs` has their sizes, the ranks' strides give them."""
    if order is None or order.numel() == 0:
        return bags
    if runs is None:
        if stride_per_rank is None:
            raise ValueError("stride_per_rank is needed unless each key has its own stride.")
        runs = torch.full_like(order, 1 if ops.differ(stride_per_rank) else stride_per_rank[0])
    return bags._take_rows(ops.run_positions(runs, order))

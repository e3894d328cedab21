"""Reorder what arrives rank after rank, or batch after batch, to be key after key."""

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
    sent: list[Tensor], order: Tensor | None, runs: Tensor | None, stride_per_rank: list[int] | None
) -> JaggedTensor:
    """Put runs of bags in `order`. Unless `runs` has their sizes, the ranks' strides give them.

    `sent` has the lengths, the values, any `runs` and any weights.
    """
    is_weighted = len(sent) == (3 if runs is None else 4)
    bags = JaggedTensor(sent[1], sent[-1] if is_weighted else None, sent[0])
    if order is None or order.numel() == 0:
        return bags
    if runs is None:
        if stride_per_rank is None:
            raise ValueError("stride_per_rank is needed unless each key has its own stride.")
        runs = torch.full_like(order, 1 if ops.differ(stride_per_rank) else stride_per_rank[0])
    return bags._take_rows(ops.run_positions(runs, order))


def samples_by_key(keys: list[str], batches: list[dict[str, JaggedTensor]]) -> JaggedTensor:
    for number, batch in enumerate(batches):
        if sorted(batch.keys()) != sorted(keys):
            raise ValueError(
                f"batch {number} has the features {ops.list_keys(list(batch.keys()))}, and batch 0 "
                f"{ops.list_keys(keys)}. Give each all of them, with empty bags if need be."
            )
    parts: list[JaggedTensor] = []
    for key in keys:
        parts.extend([batch[key] for batch in batches])
    weights = ops.present([part.weights_or_none() for part in parts])
    if len(weights) > 0 and len(weights) < len(parts):
        raise ValueError("some of the batches have weights, and some have none.")
    # An empty list makes a float tensor, to which cat would round the others' ids.
    values: list[Tensor] = []
    for part in parts:
        if part.values().numel() > 0:
            values.append(part.values())
    return JaggedTensor(
        torch.cat(values) if len(values) > 0 else parts[0].values(),
        torch.cat(weights) if len(weights) > 0 else None,
        torch.cat([part.lengths().long() for part in parts]),
    )

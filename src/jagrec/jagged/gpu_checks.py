"""Check a batch on a GPU in one wait. Only a bad one takes the slow checks, which say why."""

import numpy as np
import torch

from jagrec.jagged import faults, ops
from jagrec.jagged.jagged_tensor import JaggedTensor
from jagrec.support.devices import constant, fetch


def bounds_if_sound(
    keys: list[str], bags: JaggedTensor, strides: list[int], limits: list[int] | None
) -> list[int] | None:
    """Return where each key's values start, and the last end; or None if the batch is bad."""
    ids, lengths, given = bags.values(), bags.lengths(), bags.offsets_or_none()
    total, device = len(ids), ids.device
    if (
        faults.strides_fault(keys, strides, len(lengths))
        or faults.weights_fault(keys, bags.weights_or_none(), total)
        or not all(
            faults.is_integer(t) and t.device == device for t in ops.present([lengths, given])
        )
        or (given is not None and len(given) != len(lengths) + 1)
    ):
        return None
    lengths = lengths.long()
    offsets = ops.offsets_from_lengths(lengths)
    bounds = offsets[constant(np.array(ops.running_totals(strides)), device)]
    wrong = [((lengths < 0) | (lengths > total)).any()]
    if given is not None:
        wrong.append((given != offsets).any())
    if limits and any(limits):
        key_of = torch.searchsorted(bounds[1:-1], torch.arange(total, device=device), right=True)
        limit = constant(np.array(limits), device)[key_of]
        wrong.append(((limit > 0) & ((ids < 0) | (ids >= limit))).any())
    bounds, is_wrong = fetch(bounds, torch.stack(wrong))
    return None if is_wrong.any() or bounds[-1] != total else bounds.tolist()

"""The parts of a KeyedJaggedTensor's methods that need only its tensors and lists.

TorchScript lets no function name a class whose methods call it, so these take plain values.
"""

import torch
from torch import Tensor

from jagrec.jagged import ops
from jagrec.jagged.jagged_tensor import JaggedTensor


def value_bounds(lengths: Tensor, strides: list[int]) -> list[int]:
    """Where each key's values start, and where the last ends."""
    offsets = ops.offsets_from_lengths(lengths.long())
    return ops.numbers_in(offsets[ops.tensor_of(ops.running_totals(strides), offsets.device)])


def check_positions(count: int, indices: list[int], indices_tensor: Tensor | None) -> None:
    """`indices` are positions among `count` keys, and `indices_tensor` repeats them."""
    for k in indices:
        if k < 0 or k >= count:
            raise IndexError(f"there is no key {k} among {count} keys.")
    if indices_tensor is not None and not torch.jit.is_tracing():
        repeated: list[int] = indices_tensor.long().tolist()
        if repeated != list(indices):
            raise ValueError(f"indices_tensor holds {repeated}, but indices is {indices}.")


def take_keys(
    content: JaggedTensor, bags: list[int], bounds: list[int], indices: list[int]
) -> JaggedTensor:
    """`bags` and `bounds` say where each key's lengths and values start."""
    weights = content.weights_or_none()
    return JaggedTensor(
        ops.take_runs(content.values(), bounds, indices),
        None if weights is None else ops.take_runs(weights, bounds, indices),
        ops.take_runs(content.lengths(), bags, indices),
    )


def form_of(content: JaggedTensor, stride: int, has_own_strides: bool, has_inverse: bool) -> str:
    """What batches must have in common for their features to be joined."""
    weights = "unweighted" if content.weights_or_none() is None else "weighted"
    ids = "float" if content.values().is_floating_point() else "integer"
    size = f"batch size {stride}"
    if has_own_strides:
        size = "a batch size for each key" + (f", inverse indices to {size}" if has_inverse else "")
    return f"{weights}, {ids} values, {size}"


def join_inverse_indices(
    keys: list[list[str]], inverses: list[tuple[list[str], Tensor] | None]
) -> tuple[list[str], Tensor] | None:
    """Of each part, the rows for the keys that it has."""
    names: list[str] = []
    rows: list[Tensor] = []
    for i, inverse in enumerate(inverses):
        if inverse is not None:
            for row, name in enumerate(inverse[0]):
                if name in keys[i]:
                    names.append(name)
                    rows.append(inverse[1][row])
    if len(rows) == 0:
        return None
    return names, torch.stack(rows)

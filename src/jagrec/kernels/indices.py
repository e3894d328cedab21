"""A batch's ids, lengths and offsets, as the Numba and Triton route kernels take them."""

import torch
from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.faults import is_integer

# Ids, lengths and any offsets, contiguous and in the dtypes that route kernels are compiled for.
Indices = tuple[Tensor, Tensor, Tensor | None]


def indices_of(features: KeyedJaggedTensor) -> Indices | None:
    """Return None if a dtype or a shape already shows that the batch is malformed."""
    lengths, offsets = features.lengths(), features.offsets_or_none()
    if not is_integer(lengths):
        return None
    ids, lengths = _as_index(features.values()), _as_index(lengths)
    if offsets is None:
        return ids, lengths, None
    if not is_integer(offsets) or offsets.shape[0] != lengths.shape[0] + 1:
        return None
    offsets = _as_index(offsets)
    if offsets.dtype != lengths.dtype:
        lengths, offsets = lengths.long(), offsets.long()
    return ids, lengths, offsets


def usual_indices_on_cpu(features: KeyedJaggedTensor) -> Indices | None:
    """A short way for a batch of only ids and lengths, which `check_tensors` would pass."""
    ids, weights, lengths, offsets = features.raw_tensors()
    if lengths is None or weights is not None or offsets is not None:
        return None
    for tensor in ids, lengths:
        is_index = tensor.dtype is torch.int64 or tensor.dtype is torch.int32
        if not (is_index and tensor.is_cpu and tensor.stride() == (1,)):
            return None
    features.check_redundant_arguments()
    return ids, lengths, None


def _as_index(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype in (torch.int32, torch.int64) else tensor.long()).contiguous()

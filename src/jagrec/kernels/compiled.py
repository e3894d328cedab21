"""What the Numba and Triton back ends have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.faults import is_integer
from jagrec.jagged.validation import check_tensors
from jagrec.kernels.interface import Layout, Route
from jagrec.kernels.reference.backend import ReferenceBackend

# Ids, lengths and any offsets, contiguous and in the dtypes that route kernels are compiled for.
Indices = tuple[Tensor, Tensor, Tensor | None]


class CompiledBackend(ReferenceBackend):
    """Routes a valid batch with a kernel, and leaves any other to the reference."""

    def route(
        self, features: KeyedJaggedTensor, layout: Layout, weighted: bool, skip: bool
    ) -> tuple[Route, Sequence[int]]:
        check_tensors(features, weighted, self._device)
        indices, weights = _indices_of(features), features.weights() if weighted else None
        if indices and (route := self._route_valid(indices, weights, layout)):
            return route, ()
        # The reference words the error, or skips the ids that are out of range.
        return super().route(features, layout, weighted, skip)

    def _route_valid(self, batch: Indices, weights: Tensor | None, layout: Layout) -> Route | None:
        """Return the route, or None if a length, an offset or an id is wrong."""
        raise NotImplementedError


def _indices_of(features: KeyedJaggedTensor) -> Indices | None:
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


def _as_index(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype in (torch.int32, torch.int64) else tensor.long()).contiguous()

"""What a model takes for one step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from jagrec.jagged import KeyedJaggedTensor


@dataclass
class Batch:
    dense_features: Tensor
    """[batch, dense features], float."""
    sparse_features: KeyedJaggedTensor
    labels: Tensor
    """[batch]."""
    weights: Tensor | None = None
    """[batch]: how much each sample counts, if not all count the same."""

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(*self._each(lambda part: part.to(device, non_blocking=non_blocking)))

    def pin_memory(self) -> "Batch":
        return Batch(*self._each(lambda part: part.pin_memory()))

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        self._each(lambda part: part.record_stream(stream))

    def _each(self, action: Callable[[Any], Any]) -> list[Any]:
        parts = self.dense_features, self.sparse_features, self.labels, self.weights
        return [action(part) for part in parts if part is not None]


pytree.register_dataclass(Batch, serialized_type_name="jagrec.Batch")
torch.serialization.add_safe_globals([Batch])

"""What a model takes for one step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor


@dataclass
class Batch:
    dense_features: Tensor
    """[batch, dense features], float."""
    sparse_features: KeyedJaggedTensor
    labels: Tensor
    """[batch]."""

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(
            self.dense_features.to(device, non_blocking=non_blocking),
            self.sparse_features.to(device, non_blocking=non_blocking),
            self.labels.to(device, non_blocking=non_blocking),
        )

    def pin_memory(self) -> "Batch":
        return Batch(
            self.dense_features.pin_memory(),
            self.sparse_features.pin_memory(),
            self.labels.pin_memory(),
        )

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        self.dense_features.record_stream(stream)
        self.sparse_features.record_stream(stream)
        self.labels.record_stream(stream)

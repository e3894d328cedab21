"""Send vectors and their gradients in fewer bits."""

import enum
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator

_INT8_RUN = 32  # This many values share a float32 scale.


class CommType(enum.Enum):
    """How vectors travel between ranks."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"


@dataclass(frozen=True)
class QCommsConfig:
    """The precision in which looked-up vectors travel between ranks, and their gradients back.

    A loss scale multiplies values before they are rounded and divides them after, which keeps
    small ones within float16's range.
    """

    forward_precision: CommType = CommType.FP32
    backward_precision: CommType = CommType.FP32
    forward_loss_scale: float | None = None
    backward_loss_scale: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("precision") and not isinstance(value, CommType):
                raise TypeError(f"{name} is {value!r}. Use a CommType from jagrec.")
            if name.endswith("scale") and value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} is {value!r}. Use a number above 0.")


@dataclass(frozen=True)
class Codec:
    """Rounds the values of one direction for the wire."""

    precision: CommType = CommType.FP32
    loss_scale: float | None = None

    @property
    def granule(self) -> int:
        """Chunks are padded to a multiple of this, so that no two tables share a scale."""
        return _INT8_RUN if self.precision is CommType.INT8 else 1

    def exchange(
        self,
        comm: Communicator,
        stage: str,
        outgoing: Tensor,
        sent: np.ndarray,
        incoming: Tensor,
        received: np.ndarray,
    ) -> None:
        if self.precision is CommType.FP32:
            comm.all_to_all(stage, outgoing, sent, incoming, received)
            return
        packed = self._encode(outgoing)
        arrived = packed.new_empty(len(incoming) // self.granule, *packed.shape[1:])
        comm.all_to_all(stage, packed, sent // self.granule, arrived, received // self.granule)
        self._decode(arrived, incoming)

    def round(self, values: Tensor) -> None:
        """Change values in place as an exchange would."""
        if self.precision is not CommType.FP32:
            self._decode(self._encode(values), values)

    def _encode(self, values: Tensor) -> Tensor:
        if self.precision is CommType.INT8:
            runs = values.view(-1, _INT8_RUN).float()
            scales = runs.abs().amax(1, keepdim=True).div_(127)
            codes = (runs / scales.clamp(min=torch.finfo().tiny)).round_().to(torch.int8)
            return torch.cat([codes, scales.view(torch.int8)], dim=1)
        # Too large a value becomes infinite and is not clamped, so that a loss scaler sees it.
        values = values if self.loss_scale is None else values * self.loss_scale
        return values.to(torch.float16 if self.precision is CommType.FP16 else torch.bfloat16)

    def _decode(self, packed: Tensor, values: Tensor) -> None:
        if self.precision is CommType.INT8:
            scales = packed.view(torch.float32)[:, -1:]
            values.view(-1, _INT8_RUN).copy_(packed[:, :_INT8_RUN]).mul_(scales)
            return
        values.copy_(packed)
        if self.loss_scale is not None:
            values.div_(self.loss_scale)

"""The low-rank cross network of DCN-v2 (Wang et al., 2021)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jagrec.modules.linear import Layer
from jagrec.modules.precision import HasProducts


class LowRankCrossNet(HasProducts):
    """[batch, in_features] to the same. Each layer takes x to input * (W V x + bias) + x."""

    def __init__(self, in_features: int, num_layers: int, low_rank: int = 1) -> None:
        super().__init__()
        if min(in_features, low_rank) < 1 or num_layers < 0:
            raise ValueError(f"{num_layers} cross layers of {in_features} by {low_rank} cannot be.")

        def layers(*shape: int) -> nn.ParameterList:
            return nn.ParameterList(torch.empty(shape) for _ in range(num_layers))

        self.W_kernels = layers(in_features, low_rank)
        self.V_kernels = layers(low_rank, in_features)
        self.bias = layers(in_features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for kernel in (*self.W_kernels, *self.V_kernels):
            nn.init.xavier_normal_(kernel)
        for bias in self.bias:
            nn.init.zeros_(bias)

    def forward(self, input: Tensor) -> Tensor:
        crossed = input
        for w, v, bias in zip(self.W_kernels, self.V_kernels, self.bias):  # noqa: B905
            if torch.jit.is_scripting():
                mixed = functional.linear(functional.linear(crossed, v), w, bias)
            else:
                mixed = self._precision.apply(crossed, [Layer(v), Layer(w, bias)])
            crossed = torch.addcmul(crossed, input, mixed)
        return crossed

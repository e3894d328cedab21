"""The two halves of DeepFM (Guo et al., 2017). Each takes a list of [batch, ...] tensors."""

import torch
from torch import Tensor, nn


class DeepFM(nn.Module):
    """`dense_module` on all of a sample's values, end to end."""

    def __init__(self, dense_module: nn.Module) -> None:
        super().__init__()
        self.dense_module = dense_module

    def forward(self, embeddings: list[Tensor]) -> Tensor:
        return self.dense_module(_end_to_end(embeddings))


class FactorizationMachine(nn.Module):
    """[batch, 1]: the sum of the products of all pairs among a sample's values.

    That is TorchRec's form. Rendle's pairs only the values in the same place of their vectors.
    """

    def forward(self, embeddings: list[Tensor]) -> Tensor:
        values = _end_to_end(embeddings)
        return (values.sum(1, keepdim=True).square() - values.square().sum(1, keepdim=True)) / 2


@torch.fx.wrap
def _end_to_end(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(1) for tensor in tensors], 1)

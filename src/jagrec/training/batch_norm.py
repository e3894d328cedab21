"""Batch norm over the whole of a batch that ranks have split. PyTorch's needs GPUs for that."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from jagrec.comm.communicator import Communicator
from jagrec.support.errors import InputError

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class GlobalBatchNorm(nn.SyncBatchNorm):
    """It also takes a batch of one sample, as the last of an epoch may be."""

    comm: Communicator

    def forward(self, input: Tensor) -> Tensor:
        needs_no_batch = not self.training and self.track_running_stats
        if needs_no_batch or (self.comm.size == 1 and input.numel() > input.size(1)):
            return nn.BatchNorm1d.forward(self, input)
        values = input.transpose(0, 1).flatten(1).double()
        mine = [
            values.sum(1),
            values.square().sum(1),
            values.new_full([len(values)], values.size(1)),
        ]
        sums, squares, counts = _SumOverRanks.apply(torch.stack(mine), self.comm)
        if (count := int(counts[0])) < 2 and self.track_running_stats:
            statistics = self.running_mean, self.running_var
            return functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)
        mean = sums / count
        variance = (squares / count - mean.square()).clamp(min=0)
        if self.training and self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1))
        channels_last = input.movedim(1, -1)
        output = ((channels_last - mean) * (variance + self.eps).rsqrt()).to(input.dtype)
        output = output if self.weight is None else output * self.weight
        return (output if self.bias is None else output + self.bias).movedim(-1, 1)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches: Any = self.num_batches_tracked
        batches += 1
        share = 1 / int(batches) if self.momentum is None else self.momentum
        for running, seen in (self.running_mean, mean), (self.running_var, variance):
            assert running is not None
            running.lerp_(seen.to(running.dtype), share)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, comm: Communicator) -> Tensor:
        context.comm, total = comm, tensor.contiguous().clone()
        if comm.size > 1:
            comm.wait(comm.all_reduce_async(total))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, context.comm), None


def make_batch_norms_global(model: nn.Module, comm: Communicator) -> None:
    """Convert the model's batch norm layers in place. Their state keeps its keys."""
    for path, layer in model.named_modules():
        if type(layer) in _KINDS:
            layer.__class__ = GlobalBatchNorm
            layer.comm = comm
        elif isinstance(layer, _KINDS) and comm.size > 1 and layer.training:
            raise InputError(
                f"'{path}' is a {type(layer).__name__}, which would normalise each rank's samples "
                "apart. Build it from PyTorch's own batch norm, or train on one rank."
            )


def tracking_batch_norms(model: nn.Module) -> list[nn.SyncBatchNorm]:
    """Return the layers whose running statistics follow training."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, _KINDS)]
    return [layer for layer in layers if layer.training and layer.track_running_stats]

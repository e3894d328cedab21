"""Average the gradients of the dense parameters over the ranks, while the backward pass goes on.

DistributedDataParallel does this only for passes through its own forward, needs every parameter
used, and would run its collectives outside of the Communicator.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.support.devices import constant

_BUCKET_BYTES = 4 << 20


class DenseAllReduce:
    """The all-reduces of one backward pass, in buckets that start in one order on all ranks.

    If it `overlaps` with the pass, each bucket starts as soon as it is complete.
    """

    def __init__(self, comm: Communicator, parameters: Sequence[Tensor], overlaps: bool) -> None:
        self._comm, self.overlaps = comm, overlaps
        self._buckets: list[list[Tensor]] = []
        self._started: list[tuple[Tensor, Any]] = []
        self.ready: set[int] = set()
        size, kind = 0, None
        for parameter in reversed(parameters):  # Roughly the order in which gradients come.
            if size >= _BUCKET_BYTES or kind != (parameter.dtype, parameter.device):
                self._buckets.append([])
                size, kind = 0, (parameter.dtype, parameter.device)
            self._buckets[-1].append(parameter)
            size += parameter.nbytes

    def mark_ready(self, parameter: Tensor) -> None:
        self.ready.add(id(parameter))
        for bucket in self._buckets[len(self._started) :]:
            if not self.overlaps or self._stays_in_host(bucket):
                break
            if not all(id(p) in self.ready for p in reversed(bucket)):
                break
            self._start(bucket)

    def start_the_rest(self, again: bool) -> None:
        """Start the remaining buckets; with `again` all anew, since gradients have changed."""
        for bucket in self._buckets[len(self._started) :]:
            self._start(bucket)
        if again:
            while self._started:
                self._wait(self._started.pop()[1])
            self.start_the_rest(again=False)

    def finish(self) -> list[Tensor]:
        """Set the gradients. Return the parameters that got one on any rank."""
        reached = []
        for bucket, (flat, work) in zip(self._buckets, self._started, strict=False):
            self._wait(work)
            *averages, flags = flat.split([*(member.numel() for member in bucket), len(bucket)])
            is_complete = all(id(member) in self.ready for member in bucket)
            used = [True] * len(bucket) if is_complete else (flags != 0).tolist()
            for parameter, average, is_used in zip(bucket, averages, used, strict=True):
                if is_used:
                    if parameter.grad is None or parameter.grad.is_sparse:
                        parameter.grad = torch.empty_like(parameter)
                    parameter.grad.copy_(average.view(parameter.shape))
                    reached.append(parameter)
        return reached

    @torch.no_grad()
    def _start(self, bucket: list[Tensor]) -> None:
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
        is_ready = np.array([id(member) in self.ready for member in bucket])
        flags = constant(is_ready, bucket[0].device).to(bucket[0].dtype)
        flat = torch.cat([*(part.reshape(-1) for part in parts), flags]).div_(self._comm.size)
        if self._stays_in_host(bucket):
            self._comm.all_reduce_in_host(flat)
            self._started.append((flat, None))
        else:
            self._started.append((flat, self._comm.all_reduce_async(flat)))

    def _stays_in_host(self, bucket: list[Tensor]) -> bool:
        """Then there is no link to wait for, and a thread would only take a core from the pass."""
        return bucket[0].is_cpu and self._comm.needs_no_network()

    def _wait(self, work: Any) -> None:
        if work is not None:
            self._comm.wait(work)

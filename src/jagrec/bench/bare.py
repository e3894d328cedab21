"""The limit of an embedding step: a loop that only moves the rows.

It has vector rows, prefetching, huge pages and PyTorch's threads. It checks nothing, and applies
each use of a row by itself, so threads may race. Only its time means anything.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.bench.timing import Step
from jagrec.bench.workloads import LEARNING_RATE, Workload
from jagrec.kernels.cpu.language import Span, load, prefetch, span_at, store, total, zeros
from jagrec.kernels.cpu.lookup import ids_ahead
from jagrec.kernels.cpu.threads import Driver
from jagrec.kernels.memory import allocate

_RUN_WORDS = 6  # Its weights' and state's addresses, rows, first and last bag, and first vector.


class BareLoop:
    """Zeroed tables for a workload, and a step on each of its batches."""

    def __init__(self, workload: Workload, batches: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._workload, tables = workload, workload.tables
        self._dims = [dim for _, _, dim in tables]
        shapes = [(rows, dim) for _, rows, dim in tables] + [(rows,) for _, rows, _ in tables]
        shapes += [(workload.batch_size, sum(self._dims))] * 2
        *memory, self.output, self.gradient = allocate([(s, torch.float32) for s in shapes])
        self.weights, self._state = memory[: len(tables)], memory[len(tables) :]
        for tensor in *memory, self.output:
            tensor.zero_()  # Maps its pages.
        self.gradient.normal_(0, 0.001)
        self._threads, self._stride = torch.get_num_threads(), sum(self._dims)
        self._launches = [self._launches_of(*batch) for batch in batches]

    def step(self) -> Step:
        def run(batch: int) -> None:
            self.run(batch, backward=False)
            self.run(batch, backward=True)

        return run

    def step_in_autograd(self) -> Step:
        """The same as one autograd node, which is the least that any collection has to be."""
        anchor = torch.empty(0, requires_grad=True)
        return lambda batch: _Node.apply(anchor, self, batch).backward(self.gradient)

    def run(self, batch: int, backward: bool) -> None:
        vectors, threads = self.gradient if backward else self.output, self._threads
        for driver, *inputs in self._launches[batch]:
            driver.complete(threads, threads, *inputs, vectors, self._stride, backward)

    def _launches_of(self, ids: Tensor, lengths: Tensor) -> list[tuple]:
        """For each dimension: its driver, and for each thread the runs of bags that it takes."""
        size, launches = self._workload.batch_size, []
        offsets, columns = np.append(0, lengths.numpy().cumsum()), np.cumsum([0, *self._dims])
        for dim in dict.fromkeys(self._dims):
            tables = [t for t, own in enumerate(self._dims) if own == dim]
            work = (lengths.view(-1, size)[tables] + 1).flatten().cumsum(0).numpy()
            cuts = work.searchsorted(np.linspace(0, work[-1], self._threads + 1), "right")
            runs = np.zeros((self._threads, len(tables), _RUN_WORDS), np.int64)
            for i, t in enumerate(tables):
                bags = (cuts - i * size).clip(0, size)
                runs[:, i, :3] = (
                    self.weights[t].data_ptr(),
                    self._state[t].data_ptr(),
                    len(self.weights[t]),
                )
                runs[:, i, 3], runs[:, i, 4] = t * size + bags[:-1], t * size + bags[1:]
                runs[:, i, 5] = bags[:-1] * columns[-1] + columns[t]
            driver = _driver(dim, self._workload.optimizer == "rowwise_adagrad")
            launches.append((driver, torch.from_numpy(runs), ids, torch.from_numpy(offsets)))
        return launches


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, loop: BareLoop, batch: int) -> Tensor:
        ctx.loop, ctx.batch = loop, batch
        loop.run(batch, backward=False)
        return loop.output.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        ctx.loop.run(ctx.batch, backward=True)
        return None, None, None


@functools.cache
def _driver(dim: int, is_adagrad: bool) -> Driver:
    ahead, rate = ids_ahead(dim), np.float32(-LEARNING_RATE)

    def loop(
        task: int,
        tasks: int,
        _worker: int,
        runs: Span,
        ids: Span,
        offsets: Span,
        vectors: Span,
        stride: int,
        backward: int,
    ) -> bool:
        for run in range(len(runs) * task // tasks, len(runs) * (task + 1) // tasks, _RUN_WORDS):
            table = span_at(runs[run], runs[run + 2] * dim, "float32")
            sums = span_at(runs[run + 1], runs[run + 2], "float32")
            last, at = offsets[runs[run + 4]] - 1, runs[run + 5]
            for bag in range(runs[run + 3], runs[run + 4]):
                if not backward:
                    pooled = zeros(dim)
                    for i in range(offsets[bag], offsets[bag + 1]):
                        prefetch(table, ids[min(i + ahead, last)] * dim, dim)
                        pooled += load(table, ids[i] * dim, dim)
                    store(vectors, at, pooled)
                else:
                    prefetch(vectors, at + ahead // 2 * stride, dim)
                    gradient, factor = load(vectors, at, dim), rate
                    square = total(gradient * gradient) / np.float32(dim) if is_adagrad else rate
                    for i in range(offsets[bag], offsets[bag + 1]):
                        row, coming = ids[i], ids[min(i + ahead, last)]
                        prefetch(table, coming * dim, dim)
                        if is_adagrad:
                            prefetch(sums, coming, 1)
                            sums[row] += square
                            factor = rate / (np.sqrt(sums[row]) + np.float32(1e-10))
                        store(table, row * dim, load(table, row * dim, dim) + factor * gradient)
                at += stride
        return True

    return Driver(loop, "int64[] int64[] int64[] float32[] int64 int64")

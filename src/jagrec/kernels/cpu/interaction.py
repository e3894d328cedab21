"""DLRM's dot interaction. A sample's vectors are read where they are, and stay in L1."""

import functools

from torch import Tensor

from jagrec.kernels.cpu.language import Span, load, part, store, total
from jagrec.kernels.cpu.threads import Driver, count_workers

_TASKS_PER_WORKER = 4


def forward(dense: Tensor, sparse: Tensor, out: Tensor) -> None:
    _run(_forward_driver(sparse.size(2)), dense, sparse, out)


def backward(dense: Tensor, sparse: Tensor, gradient: Tensor, *results: Tensor) -> None:
    """From the output's gradient to those of `dense` and `sparse`."""
    _run(_backward_driver(sparse.size(2)), dense, sparse, gradient, *results)


def _run(driver: Driver, dense: Tensor, sparse: Tensor, *others: Tensor) -> None:
    # Each vector is read once for every other one, but from L1.
    workers = count_workers(sparse.nbytes * (sparse.size(1) + 3) // 4)
    driver.complete(workers * _TASKS_PER_WORKER, workers, dense, sparse, *others, sparse.size(1))


@functools.cache
def _forward_driver(dim: int) -> Driver:
    def interact(
        task: int, tasks: int, _worker: int, dense: Span, sparse: Span, out: Span, count: int
    ) -> bool:
        samples, width = len(dense) // dim, dim + count * (count + 1) // 2
        for sample in range(samples * task // tasks, samples * (task + 1) // tasks):
            vectors = part(sparse, sample * count * dim, (sample + 1) * count * dim)
            left = load(dense, sample * dim, dim)
            store(out, sample * width, left)
            at = sample * width + dim
            for first in range(count):
                for other in range(first, count):
                    out[at] = total(left * load(vectors, other * dim, dim))
                    at += 1
                left = load(vectors, first * dim, dim)
        return True

    return Driver(interact, "float32[] float32[] float32[] int64")


@functools.cache
def _backward_driver(dim: int) -> Driver:
    def differentiate(
        task: int,
        tasks: int,
        _worker: int,
        dense: Span,
        sparse: Span,
        gradient: Span,
        to_dense: Span,
        to_sparse: Span,
        count: int,
    ) -> bool:
        samples, width = len(dense) // dim, dim + count * (count + 1) // 2
        for sample in range(samples * task // tasks, samples * (task + 1) // tasks):
            vectors = part(sparse, sample * count * dim, (sample + 1) * count * dim)
            pairs = part(gradient, sample * width + dim, (sample + 1) * width)
            summed = load(gradient, sample * width, dim)
            for other in range(count):
                summed += load(vectors, other * dim, dim) * pairs[other]
            store(to_dense, sample * dim, summed)
            for own in range(count):
                # Down this vector's column of the triangle, and then along its row.
                summed, at = load(dense, sample * dim, dim) * pairs[own], own
                for other in range(own):
                    at += count - other - 1
                    summed += load(vectors, other * dim, dim) * pairs[at]
                at += count - own
                for other in range(own + 1, count):
                    summed += load(vectors, other * dim, dim) * pairs[at]
                    at += 1
                store(to_sparse, (sample * count + own) * dim, summed)
        return True

    return Driver(differentiate, "float32[] float32[] float32[] float32[] float32[] int64")

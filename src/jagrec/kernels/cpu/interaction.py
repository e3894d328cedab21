"""DLRM's dot interaction. A sample's vectors are read where they are, and stay in L1."""

import functools

from jagrec.kernels.cpu.spans import Span, part
from jagrec.kernels.cpu.threads import Driver
from jagrec.kernels.cpu.vectors import load, store, total


@functools.cache
def forward_driver(dim: int) -> Driver:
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
def backward_driver(dim: int) -> Driver:
    def spread(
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

    return Driver(spread, "float32[] float32[] float32[] float32[] float32[] int64")

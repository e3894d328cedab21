"""DLRM's dot interaction. A sample's vectors are read where they are, and stay in L1."""

import functools

from torch import Tensor

from jagrec.kernels.cpu.language import (
    TILE,
    Span,
    floats_on_stack,
    load,
    multiply_add,
    part,
    store,
    total,
    transpose_tile,
    zeros,
)
from jagrec.kernels.cpu.threads import Driver, count_workers

_TASKS_PER_WORKER = 4
_WIDEST_TILED = 256  # Its tiles are on the stack.


def forward(dense: Tensor, sparse: Tensor, out: Tensor) -> None:
    _, count, dim = sparse.shape
    has_tiles = count >= TILE and dim % TILE == 0 and dim <= _WIDEST_TILED
    _run((_tiled_driver if has_tiles else _forward_driver)(dim), dense, sparse, out)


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
def _tiled_driver(dim: int) -> Driver:
    """With TILE vectors transposed, each lane is a dot product, and none is summed across lanes."""
    size = dim * TILE

    def interact(
        task: int, tasks: int, _worker: int, dense: Span, sparse: Span, out: Span, count: int
    ) -> bool:
        samples, width = len(dense) // dim, dim + count * (count + 1) // 2
        columns = floats_on_stack(size)
        for sample in range(samples * task // tasks, samples * (task + 1) // tasks):
            vectors = part(sparse, sample * count * dim, (sample + 1) * count * dim)
            own = part(dense, sample * dim, (sample + 1) * dim)
            # Lanes before the diagonal land on earlier results, which are therefore written later.
            for tile in range((count - 1) // TILE, -1, -1):
                start = max(count - (tile + 1) * TILE, 0)
                for d in range(0, dim, TILE):
                    transpose_tile(vectors, start * dim + d, dim, columns, d * TILE, TILE)
                for first in range(start + TILE - 1, -1, -1):
                    left = part(vectors, (first - 1) * dim, first * dim) if first else own
                    even = odd = zeros(TILE)
                    for d in range(0, dim, 2):
                        even = multiply_add(left[d], load(columns, d * TILE, TILE), even)
                        odd = multiply_add(left[d + 1], load(columns, (d + 1) * TILE, TILE), odd)
                    before = first * count - first * (first + 1) // 2
                    store(out, sample * width + dim + before + start, even + odd)
            store(out, sample * width, load(own, 0, dim))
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
            found = part(to_sparse, sample * count * dim, (sample + 1) * count * dim)
            left, summed = load(dense, sample * dim, dim), load(gradient, sample * width, dim)
            for other in range(count):
                summed = multiply_add(pairs[other], load(vectors, other * dim, dim), summed)
                store(found, other * dim, pairs[other] * left)
            store(to_dense, sample * dim, summed)
            at = count
            for first in range(0, count * dim, dim):  # A pair adds to the gradients of both.
                left, summed = load(vectors, first, dim), load(found, first, dim)
                for other in range(first + dim, count * dim, dim):
                    summed = multiply_add(pairs[at], load(vectors, other, dim), summed)
                    store(found, other, multiply_add(pairs[at], left, load(found, other, dim)))
                    at += 1
                store(found, first, summed)
        return True

    return Driver(differentiate, "float32[] float32[] float32[] float32[] float32[] int64")

"""Products over listed pairs of a query and a key. Query q has the pairs bounds[q]:bounds[q+1]."""

import functools
from collections.abc import Callable

from torch import Tensor

from jagrec.kernels.cpu.language import Span, load, store, total, zeros
from jagrec.kernels.cpu.threads import Driver, count_workers

_PARAMETERS = "float32[] float32[] float32[] int64[] int64[] int64"
_TASKS_PER_WORKER = 4


def dots(queries: Tensor, keys: Tensor, bounds: Tensor, key_of: Tensor) -> Tensor:
    """Vectors are [count, heads, dim]. Returns [pairs, heads]."""
    scores = queries.new_empty(len(key_of), queries.size(1))
    _run(_dots_driver, queries, keys, scores, bounds, key_of)
    return scores


def sums_for_queries(weights: Tensor, keys: Tensor, bounds: Tensor, key_of: Tensor) -> Tensor:
    queries = keys.new_empty(len(bounds) - 1, *keys.shape[1:])
    _run(_queries_driver, queries, keys, weights, bounds, key_of)
    return queries


def sums_for_keys(
    weights: Tensor, queries: Tensor, bounds: Tensor, key_of: Tensor, count: int
) -> Tensor:
    keys = queries.new_zeros(count, *queries.shape[1:])
    _run(_keys_driver, queries, keys, weights, bounds, key_of)
    return keys


def _run(driver: Callable[[int], Driver], *tensors: Tensor) -> None:
    (_, heads, dim), pairs = tensors[0].shape, len(tensors[-1])
    workers = count_workers(pairs * heads * dim)
    given = (tensor.contiguous() for tensor in tensors)
    driver(dim).complete(workers * _TASKS_PER_WORKER, workers, *given, heads)


@functools.cache
def _dots_driver(dim: int) -> Driver:
    def multiply(
        task: int, tasks: int, _worker: int,
        queries: Span, keys: Span, scores: Span, bounds: Span, key_of: Span, heads: int,
    ) -> bool:  # fmt: skip
        count = len(bounds) - 1
        for q in range(count * task // tasks, count * (task + 1) // tasks):
            for head in range(heads):
                query = load(queries, (q * heads + head) * dim, dim)
                for pair in range(bounds[q], bounds[q + 1]):
                    key = load(keys, (key_of[pair] * heads + head) * dim, dim)
                    scores[pair * heads + head] = total(query * key)
        return True

    return Driver(multiply, _PARAMETERS)


@functools.cache
def _queries_driver(dim: int) -> Driver:
    def gather(
        task: int, tasks: int, _worker: int,
        queries: Span, keys: Span, weights: Span, bounds: Span, key_of: Span, heads: int,
    ) -> bool:  # fmt: skip
        count = len(bounds) - 1
        for q in range(count * task // tasks, count * (task + 1) // tasks):
            for head in range(heads):
                summed = zeros(dim)
                for pair in range(bounds[q], bounds[q + 1]):
                    key = load(keys, (key_of[pair] * heads + head) * dim, dim)
                    summed += key * weights[pair * heads + head]
                store(queries, (q * heads + head) * dim, summed)
        return True

    return Driver(gather, _PARAMETERS)


@functools.cache
def _keys_driver(dim: int) -> Driver:
    def scatter(
        task: int, tasks: int, _worker: int,
        queries: Span, keys: Span, weights: Span, bounds: Span, key_of: Span, heads: int,
    ) -> bool:  # fmt: skip
        count = len(keys) // (heads * dim)
        first, end = count * task // tasks, count * (task + 1) // tasks  # Only it writes these.
        for q in range(len(bounds) - 1):
            if bounds[q] == bounds[q + 1]:
                continue
            shift = bounds[q] - key_of[bounds[q]]  # A query's keys follow each other.
            for pair in range(max(bounds[q], first + shift), min(bounds[q + 1], end + shift)):
                for head in range(heads):
                    at = (key_of[pair] * heads + head) * dim
                    query = load(queries, (q * heads + head) * dim, dim)
                    store(keys, at, load(keys, at, dim) + query * weights[pair * heads + head])
        return True

    return Driver(scatter, _PARAMETERS)

"""The exact best items for queries, a block of the matrix product at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels import dense
from jagrec.kernels.cpu.threads import count_workers
from jagrec.kernels.cpu.top_k import keep_best

_QUERIES, _BLOCK_SCORES = 1024, 1 << 20  # A block stays in the cache.
_LOWEST = -3e38


class Adjustments(NamedTuple):
    """For some items of each query: a factor on the product, and a term. -inf rules one out."""

    bounds: np.ndarray  # [queries + 1] int64
    items: np.ndarray  # int64, ascending for each query
    factors: np.ndarray  # float32
    terms: np.ndarray  # float32

    @staticmethod
    def ruling_out(bounds: np.ndarray, items: np.ndarray) -> "Adjustments":
        ones = np.ones(len(items), np.float32)
        return Adjustments(bounds, items.astype(np.int64), ones, ones * -np.inf)


class Lists(NamedTuple):
    """[queries, top], best first. Where a list is short, items are -1 and scores -inf."""

    items: np.ndarray
    scores: np.ndarray


def top_k(queries: Tensor, vectors: Tensor, bias: Tensor, top: int, changes: Adjustments) -> Lists:
    """Rank items by `queries @ vectors.T + bias`. Of equal scores, the lower item is first."""
    queries, vectors, bias = queries.float(), vectors.float(), bias.float()
    best = queries.new_full((len(queries), top), _LOWEST)
    items = torch.full_like(best, -1, dtype=torch.int64)
    bounds, *special = (torch.from_numpy(np.ascontiguousarray(part)) for part in changes)
    cursors, ends, bias = bounds[:-1].clone(), bounds[1:], bias.contiguous()
    for first in range(0, len(queries) if top else 0, _QUERIES):
        rows = slice(first, first + _QUERIES)
        some, state = (
            queries[rows].contiguous(),
            (best[rows], items[rows], cursors[rows], ends[rows]),
        )
        width = _BLOCK_SCORES // len(some) // 128 * 128
        for start in range(0, len(vectors), width):
            part = bias[start : start + width]
            block = dense.product(some, vectors[start : start + width].t(), part)
            workers = count_workers(block.nbytes)
            keep_best.complete(workers, workers, block, part, start, *state, *special)
    return in_order(items.numpy(), best.masked_fill_(items < 0, -np.inf).numpy())


def in_order(items: np.ndarray, scores: np.ndarray) -> Lists:
    order = np.lexsort((items, -scores))
    return Lists(np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1))

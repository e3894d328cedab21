"""The training loss: a softmax over each target and a sample of negatives, which a step shares."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels import dense
from jagrec.models.retriever import Retriever
from jagrec.modules.kernel_use import kernels_can_take
from jagrec.tasks.retrieval.windows import WindowBatch

_ID_DROPOUT = 0.2  # So that features learn to stand for an item that has no events.


class Negatives:
    """Draws items, popular ones more often. One with no events is never drawn."""

    def __init__(self, counts: np.ndarray, size: int) -> None:
        weights = counts.astype(np.float64) ** 0.75
        self._size, self._is_whole = size, np.count_nonzero(counts) <= size
        self._shares = torch.from_numpy(weights / weights.sum())
        self._totals = self._shares.cumsum(0)

    def draw(self) -> tuple[Tensor, Tensor]:
        """Return distinct items in order, and the log of how many of all items each stands for."""
        if self._is_whole:
            items = self._shares.nonzero().flatten()
            return items, torch.zeros(len(items))
        # One from each stratum, which has less variance than independent draws.
        points = (
            torch.arange(self._size) + torch.rand(self._size, dtype=torch.float64)
        ) / self._size
        drawn = torch.searchsorted(self._totals, points * self._totals[-1], right=True)
        items, times = drawn.clamp(max=len(self._totals) - 1).unique_consecutive(return_counts=True)
        return items, (times / (self._size * self._shares[items])).log().float()


def target_losses(network: Retriever, batch: WindowBatch, sampler: Negatives) -> Tensor:
    """Return the cross-entropy of each target."""
    (items, lengths, times), device = batch.inputs, batch.targets.device
    negatives, corrections = (part.to(device) for part in sampler.draw())
    distinct, places = torch.cat([items, batch.targets, negatives]).unique(return_inverse=True)
    factor = int(torch.randint(1 << 62, ())) * 2 + 1
    uses_id = (distinct * factor >> 56) & 255 >= 256 * _ID_DROPOUT
    table = network.item_vectors(distinct, uses_id)
    vectors, right, wrong = table.index_select(0, places).split(
        [len(items), len(batch.targets), len(negatives)]
    )
    sources, asked = batch.sources.unique_consecutive(return_inverse=True)
    queries = network(vectors, lengths, times, batch.keys).index_select(0, sources)
    logits = (queries.index_select(0, asked) * right).sum(1)
    total = _LogSumExp.apply(queries, wrong, corrections).index_select(0, asked)
    # A negative that is the target leaves the sum, and the target itself enters it.
    at = torch.searchsorted(negatives, batch.targets).clamp(max=len(negatives) - 1)
    drawn = torch.where(negatives[at] == batch.targets, corrections[at].exp(), 0)
    largest = torch.maximum(total, logits).detach()
    own = (logits - largest).exp()
    others = ((total - largest).exp() - drawn * own).clamp(min=0)
    return (own + others).log() + largest - logits


class _LogSumExp(torch.autograd.Function):
    """logsumexp(queries @ items.T + bias), which makes one matrix where autograd would make six."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, items: Tensor, bias: Tensor) -> Tensor:
        logits = _product(queries, items.t(), bias)
        largest = logits.amax(1, keepdim=True)
        totals = logits.sub_(largest).exp_().sum(1)
        ctx.save_for_backward(queries, items, logits, totals)
        return totals.log() + largest.squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, items, weights, totals = ctx.saved_tensors
        factors = (gradient / totals).unsqueeze(1)
        to_items = _product((queries * factors).t().contiguous(), weights).t()
        return _product(weights, items) * factors, to_items, None


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if kernels_can_take(left, right, bias) and (bias is None or bias.is_contiguous()):
        return dense.product(left, right, bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)

"""From histories to lists of items, by their numbers."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jagrec.data.arrays import bounds_of
from jagrec.data.events.histories import Histories
from jagrec.kernels.top_k import Adjustments, Lists, top_k
from jagrec.models.retriever import Retriever
from jagrec.support.sets import distinct
from jagrec.tasks.retrieval.blend import Blend, records_of
from jagrec.tasks.retrieval.index import Clusters, Index
from jagrec.tasks.retrieval.trends import Trends
from jagrec.tasks.retrieval.windows import inputs_of

_ENCODED_EVENTS = 1 << 12  # Their activations stay in the cache.
_EVENTS_AT_ONCE, _USERS_AT_ONCE = 1 << 19, 1 << 12


@dataclass(frozen=True)
class Ranker:
    """Threads may share one."""

    network: Retriever
    vectors: Tensor  # [items, dim]
    blend: Blend
    trends: Trends
    is_joined: np.ndarray
    has_times: bool  # Whether the network reads them.
    clusters: Clusters | None = None
    allowed: np.ndarray | None = None  # Ascending items. Lists have no others.

    def only(self, items: np.ndarray) -> "Ranker":
        return replace(self, allowed=distinct(items).astype(np.int64), clusters=None)

    @functools.cached_property
    def is_candidate(self) -> np.ndarray:
        return (self.trends.counts[:, 0] > 0) | self.is_joined

    @functools.cached_property
    def bias(self) -> Tensor:
        return self._for_candidates(self.blend.bias(self.trends))

    @functools.cached_property
    def index(self) -> Index | None:
        return Index(self.clusters, self.vectors, self.bias) if self.clusters else None

    def lists(self, histories: Histories, top: int, allows_seen: bool) -> Lists:
        """A user with no history gets what is popular now."""
        top = min(top, len(self.vectors))
        shape, known = (len(histories), top), np.flatnonzero(histories.lengths)
        found = Lists(np.empty(shape, np.int64), np.empty(shape, np.float32))
        if len(known) < len(histories):
            nothing = Adjustments.ruling_out(np.zeros(2, np.int64), np.empty(0))
            zeros = self.vectors.new_zeros(1, self.vectors.size(1))
            found.items[:], found.scores[:] = self._exact(
                zeros, self.vectors, self._popular, top, nothing
            )
        for some in histories[known].chunks(_EVENTS_AT_ONCE, _USERS_AT_ONCE):
            queries, changes = self.blended_queries(histories[known[some]], allows_seen)
            found.items[known[some]], found.scores[known[some]] = self.search(queries, top, changes)
        return found

    def search(self, queries: Tensor, top: int, changes: Adjustments) -> Lists:
        if self.index is not None:
            return self.index.search(queries, top, changes)
        return self._exact(queries, self.vectors, self.bias, top, changes)

    def blended_queries(
        self, histories: Histories, allows_seen: bool
    ) -> tuple[Tensor, Adjustments]:
        records = records_of(histories, self.trends, allows_seen)
        return self.blend.applied(self.queries(histories), records)

    @torch.no_grad()
    def queries(self, histories: Histories) -> Tensor:
        max_len, queries = self.network.encoder.max_len, []
        for some in histories.latest(max_len).chunks(_ENCODED_EVENTS):
            now = self.trends.now if self.has_times else None
            items, lengths, times = inputs_of(histories[some], max_len, now)
            tokens = self.vectors.index_select(0, items)
            queries.append(self.network(tokens, lengths, times, only_last=True))
        return torch.cat(queries)

    def similar(self, items: np.ndarray, top: int) -> Lists:
        """By the cosine of their vectors. An item that has no vector is like no other."""
        has_vector, bias = self._comparable
        itself = Adjustments.ruling_out(np.arange(len(items) + 1), items)
        queries, top = self.unit_vectors[items.astype(np.int64)], min(top, len(self.vectors))
        found = self._exact(queries, self.unit_vectors, bias, top, itself)
        found.items[~has_vector[items]] = -1
        return found

    @functools.cached_property
    def unit_vectors(self) -> Tensor:
        return functional.normalize(self.vectors, dim=1)

    @functools.cached_property
    def _comparable(self) -> tuple[np.ndarray, Tensor]:
        has_vector = self.unit_vectors.any(1).numpy()
        return has_vector, self._for_candidates(np.where(has_vector, 0, -np.inf))

    @functools.cached_property
    def _popular(self) -> Tensor:
        return self._for_candidates(self.trends.popular_now())

    def _for_candidates(self, scores: np.ndarray) -> Tensor:
        return torch.from_numpy(np.where(self.is_candidate, scores, -np.inf).astype(np.float32))

    def _exact(
        self, queries: Tensor, vectors: Tensor, bias: Tensor, top: int, changes: Adjustments
    ) -> Lists:
        if (allowed := self.allowed) is None:
            return top_k(queries, vectors, bias, top, changes)
        places = allowed.searchsorted(changes.items).clip(max=len(allowed) - 1)
        kept = allowed[places] == changes.items
        bounds = bounds_of(kept)[changes.bounds]
        changes = Adjustments(bounds, places[kept], changes.factors[kept], changes.terms[kept])
        items, scores = top_k(queries, vectors[allowed], bias[allowed], top, changes)
        return Lists(np.where(items < 0, -1, allowed[items]), scores)

"""Measure a network on the held-out events, with a blend that is fitted on other users' events."""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from jagrec.data.events.histories import Histories
from jagrec.kernels.top_k import top_k
from jagrec.metrics.lists import list_metrics, per_user
from jagrec.tasks.retrieval.baselines import Baselines
from jagrec.tasks.retrieval.blend import records_of
from jagrec.tasks.retrieval.fitting import Fit, evidence_of, fit
from jagrec.tasks.retrieval.trends import Trends
from jagrec.tasks.task import Results

TOP = 10
TITLES = {
    "ndcg@10": "NDCG@10",
    "recall@10": "Recall@10",
    "hit_rate@10": "Hit rate@10",
    "mrr@10": "MRR@10",
    "coverage@10": "Coverage@10",
    "loss": "Loss",
}
_MOST_SCORES, _FEWEST_USERS, _MOST_USERS = 2 * 10**9, 5_000, 50_000
_LENGTHS = (1, 2, 5, 10, 20, 50, 200)


class Validation:
    """The users who have events both before and after the split; or of very many, a sample."""

    def __init__(
        self,
        known: Histories,
        ends: np.ndarray,
        trends: Trends,
        is_joined: np.ndarray,
        allows_seen: bool,
        given: Fit | None = None,
    ) -> None:
        """With a `given` blend, none is fitted."""
        users = np.flatnonzero((known.lengths > 0) & (ends > known.ends))
        most = min(max(_MOST_SCORES // len(is_joined), _FEWEST_USERS), _MOST_USERS)
        if len(users) > most:
            users = np.sort(np.random.default_rng(0).choice(users, most, replace=False))
        self.users, self.before = users, known[users]
        self.after = replace(known, starts=known.ends, ends=ends)[users]
        self._known, self._trends, self._allows_seen = known, trends, allows_seen
        self._is_candidate = (trends.counts[:, 0] > 0) | is_joined
        self._given = self._fit = given

    def measure(self, queries: Tensor, vectors: Tensor) -> Results:
        """Each half of the users is scored by the blend that was fitted on the other half."""
        halves = slice(0, None, 2), slice(1, None, 2)
        facts = vectors, self._trends, self._is_candidate, self._allows_seen
        parts = [evidence_of(self.before[h], self.after[h], queries[h], *facts) for h in halves]
        self._parts, self._fit = parts, self._given
        self.lists, loss = np.empty((len(queries), TOP), np.int64), 0.0
        for half, own, other in zip(halves, parts, reversed(parts), strict=True):
            blend = (self._given or fit(other)).blend
            records = records_of(self.before[half], self._trends, self._allows_seen)
            scaled, changes = blend.applied(queries[half], records)
            bias = np.where(self._is_candidate, blend.bias(self._trends), np.float32(-np.inf))
            self.lists[half] = top_k(scaled, vectors, torch.from_numpy(bias), TOP, changes).items
            loss += own.loss(blend, tail=0)  # The tail overfits while the lists still improve.
        users, items, _ = self.after.flat()
        self.latest = list_metrics(self.lists, users, items, int(self._is_candidate.sum()))
        return self.latest | {"loss": loss / max(sum(part.user_count for part in parts), 1)}

    def fitted(self) -> Fit:
        """Return the blend of the last network that was measured, fitted on both halves."""
        self._fit = self._fit or fit(*self._parts)
        return self._fit

    @functools.cached_property
    def baselines(self) -> dict[str, Results]:
        methods = Baselines(self._known, self._trends, self.before, self._allows_seen, TOP)
        return methods.measure(self.after, int(self._is_candidate.sum()))

    def by_history_length(self) -> list[Results]:
        found = per_user(self.lists, *self.after.flat()[:2])
        groups = np.searchsorted(_LENGTHS, self.before.lengths, "right") - 1
        return [
            {
                "least_events": least,
                "most_events": int(self.before.lengths[chosen].max()),
                "users": int(chosen.sum()),
                **{name: float(values[chosen].mean()) for name, values in found.items()},
            }
            for number, least in enumerate(_LENGTHS)
            if (chosen := groups == number).any()
        ]

"""Fit a blend's weights, so that a softmax over its scores predicts the events that came next.

An event of probability p costs -log(p + _FLOOR) - _TAIL log p. Plain likelihood would spend the
weights on events that no list of ten could have had.

A user's softmax runs over all items. The likeliest ones and the user's own are summed exactly, and
a sample stands for the rest. Each Newton step is taken on a convex bound of the loss.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.data.arrays import bounds_of
from jagrec.data.events.histories import Histories
from jagrec.kernels.top_k import top_k
from jagrec.modules.pairs import Pairs, dots
from jagrec.support.sets import are_in, distinct
from jagrec.tasks.retrieval.blend import OF_OWN, PRIOR, Blend, item_terms, records_of
from jagrec.tasks.retrieval.trends import Trends

_LIKELIEST, _SAMPLED = 48, 80
_MOST_CANDIDATES = 400_000
_PRIOR_STRENGTH = 1.0  # In users.
_FLOOR, _TAIL = 0.01, 0.1
_MOST_STEPS, _TOLERANCE = 30, 1e-4


class Evidence(NamedTuple):
    """The candidates of some users, user after user."""

    terms: Tensor  # [candidates, weights]
    offsets: Tensor  # The log of how many items each stands for.
    shares: Tensor  # Of its user's next items.
    users: Tensor
    user_count: int

    def loss(self, blend: Blend, tail: float = _TAIL) -> float:
        """Return the sum over the users of the mean loss of their next items."""
        weights = torch.tensor([blend.weights[name] for name in PRIOR], dtype=torch.float64)
        return self.softmax(weights, tail)[0]

    def softmax(self, weights: Tensor, tail: float = _TAIL) -> tuple[float, Tensor]:
        """Return the loss, and each candidate's probability."""
        scores, zeros = self.terms @ weights, weights.new_zeros(self.user_count)
        logits = scores + self.offsets
        largest = zeros.scatter_reduce(0, self.users, logits, "amax", include_self=False)
        masses = (logits - largest.gather(0, self.users)).exp()
        totals = zeros.scatter_add(0, self.users, masses)
        chances = masses / totals.gather(0, self.users)
        return -float(
            self.shares @ ((chances + _FLOOR).log() + tail * (chances + 1e-300).log())
        ), chances


def evidence_of(
    before: Histories,
    after: Histories,
    queries: Tensor,
    vectors: Tensor,
    trends: Trends,
    is_candidate: np.ndarray,
    allows_seen: bool,
) -> Evidence:
    """Take as many of these users as fit the limit, evenly spread."""
    cost = _LIKELIEST + _SAMPLED + after.lengths + before.lengths * allows_seen
    cost += np.minimum(before.lengths, 10) * trends.neighbours.items.shape[1]
    chosen = np.arange(0, len(before), -(-int(cost.sum()) // _MOST_CANDIDATES) or 1)
    before, after, queries = before[chosen], after[chosen], queries[chosen]
    records, prior = records_of(before, trends, allows_seen), Blend(PRIOR)
    scaled, changes = prior.applied(queries, records)
    bias = torch.from_numpy(np.where(is_candidate, prior.bias(trends), -np.inf).astype(np.float32))
    likeliest = top_k(scaled, vectors, bias, _LIKELIEST, changes).items
    rows, own = np.arange(len(chosen))[:, None] << 32, records.keys[records.own]
    users, items, _ = after.flat()
    wanted = distinct((users << 32 | items)[is_candidate[items]])
    wanted = wanted if allows_seen else wanted[~are_in(wanted, own)]
    special = records.keys if allows_seen else np.delete(records.keys, records.own)
    exact = distinct((rows | likeliest)[likeliest >= 0], wanted, special)

    chances = np.sqrt(trends.counts[:, 1].astype(np.float64) + 0.1) * is_candidate
    chances /= chances.sum()
    drawn = rows | np.random.default_rng(0).choice(len(chances), (len(rows), _SAMPLED), p=chances)
    drawn = drawn[~are_in(drawn, distinct(exact, own))]
    keys = np.r_[exact, drawn]
    offsets = np.r_[np.zeros(len(exact)), -np.log(_SAMPLED * chances[drawn & 0xFFFFFFFF])]
    sizes = np.bincount(wanted >> 32, minlength=len(rows))
    order = keys.argsort(kind="stable")
    order = order[sizes[keys[order] >> 32] > 0]
    keys, users, items = keys[order], keys[order] >> 32, keys[order] & 0xFFFFFFFF

    pairs = bounds_of(np.bincount(users, minlength=len(rows))), users, items
    products = dots(
        queries[:, None], vectors[:, None], Pairs(*map(torch.from_numpy, pairs))
    ).numpy()
    of_own = np.zeros((len(keys), len(OF_OWN)))
    if records.of_own is not None:
        of_own = _looked_up(keys, own, records.of_own)
    of_network = records.of_users[users] * products, of_own[:, :1] * products
    of_near, of_items = _looked_up(keys, records.keys, records.of_near), item_terms(trends)[items]
    terms = np.hstack([of_network[0], of_items, of_near, of_own, of_network[1]])
    shares, numbers = are_in(keys, wanted) / sizes[users], (sizes > 0).cumsum()[users] - 1
    given = (torch.from_numpy(part) for part in (terms, offsets[order], shares, numbers))
    return Evidence._make([*given, int(np.count_nonzero(sizes))])


def _looked_up(keys: np.ndarray, known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    at = known.searchsorted(keys).clip(max=len(known) - 1)
    return rows[at] * (known[at] == keys)[:, None]


class Fit(NamedTuple):
    """A blend, and how firmly its evidence holds it: a prior for later evidence."""

    blend: Blend
    precision: np.ndarray  # [weights, weights]
    users: float

    def faded(self, most_users: int) -> "Fit":
        share, least = min(most_users / max(self.users, 1), 1), NO_EVIDENCE.precision
        return Fit(self.blend, least + share * (self.precision - least), share * self.users)


NO_EVIDENCE = Fit(Blend(PRIOR), _PRIOR_STRENGTH * np.eye(len(PRIOR)), 0)


def fit(*parts: Evidence, prior: Fit = NO_EVIDENCE) -> Fit:
    centre = torch.tensor([prior.blend.weights[name] for name in PRIOR], dtype=torch.float64)
    precision = torch.tensor(prior.precision)

    def objective(weights: Tensor) -> tuple[float, list[Tensor]]:
        found = [part.softmax(weights) for part in parts]
        penalty = float((weights - centre) @ precision @ (weights - centre)) / 2
        return penalty + sum(loss for loss, _ in found), [chances for _, chances in found]

    weights, users = centre, sum(part.user_count for part in parts)
    loss, all_chances = objective(weights)
    for _ in range(_MOST_STEPS):
        gradient, hessian = precision @ (weights - centre), precision.clone()
        for part, chances in zip(parts, all_chances, strict=True):
            shares = part.shares * (chances / (chances + _FLOOR) + _TAIL)
            totals = shares.new_zeros(part.user_count).scatter_add_(0, part.users, shares)
            weighted = part.terms * chances.unsqueeze(1)
            means = weighted.new_zeros(part.user_count, len(weights)).index_add_(
                0, part.users, weighted
            )
            gradient += totals @ means - shares @ part.terms
            weighted *= totals.gather(0, part.users).unsqueeze(1)
            hessian += weighted.T @ part.terms - (means.T * totals) @ means
        step = torch.linalg.solve(hessian, gradient)
        while step @ gradient > _TOLERANCE * max(users, 1):
            if (tried := objective(weights - step))[0] < loss:
                weights, (loss, all_chances) = weights - step, tried
                break
            step /= 2
        else:
            break
    blend = Blend(dict(zip(PRIOR, weights.tolist(), strict=True)))
    return Fit(blend, hessian.numpy(), prior.users + users)

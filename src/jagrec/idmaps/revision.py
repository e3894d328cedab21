"""A sorted map's revision of one bucket: score its ids and the newcomers, and keep the best."""

from typing import NamedTuple

import torch
from torch import Tensor

from jagrec.idmaps.policies import Policy

VACANT = 2**63 - 1  # A vacancy sorts last. Its count of 0 tells it from the id of this value.


class Bucket(NamedTuple):
    """Views of the state, by ascending id. The last entry is the row that all other ids share."""

    ids: Tensor
    rows: Tensor
    counts: Tensor
    last_steps: Tensor

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each id's entry, and whether it is the id's own."""
        places = torch.searchsorted(self.ids, ids).clamp_(max=len(self.ids) - 1)
        is_own = (self.ids[places] == ids) & (self.counts[places] > 0)
        return places.where(is_own, len(self.ids) - 1), is_own


def revise(
    bucket: Bucket, seen: Tensor, step: int, policy: Policy, pinned: Tensor, seed: int
) -> tuple[Tensor, int]:
    """Give the bucket's rows to the best ids. `seen` is [n, 2]: an id, and the step that saw it.

    Returns the rows that have new owners, and how many of those had one before.
    """
    ids, inverse, counts = seen[:, 0].unique(return_inverse=True, return_counts=True)
    steps = torch.zeros_like(ids).scatter_reduce_(0, inverse, seen[:, 1], "amax")
    if policy.threshold_filtering_func is not None:
        with torch.random.fork_rng(devices=[]):  # So that a random filter follows no plan.
            torch.default_generator.manual_seed(seed)
            passes = policy.threshold_filtering_func(counts.cpu())[0].to(ids.device)
        ids, counts, steps = ids[passes], counts[passes], steps[passes]
    places, is_resident = bucket.find(ids)
    bucket.counts[places[is_resident]] += counts[is_resident]
    bucket.last_steps[places[is_resident]] = steps[is_resident]
    ids, counts, steps = ids[~is_resident], counts[~is_resident], steps[~is_resident]

    def scores(counts: Tensor, steps: Tensor) -> Tensor:
        return policy.scores(counts.double(), (step + 1 - steps).double())

    order = counts.argsort(descending=True, stable=True)
    theirs, by_score = scores(counts, steps)[order].sort(descending=True, stable=True)
    best = order[by_score][: len(bucket.ids) - 1]
    if not len(best):
        return best, 0
    ours = scores(bucket.counts[:-1], bucket.last_steps[:-1]).nan_to_num()
    if len(pinned):
        ours = ours.masked_fill(torch.isin(bucket.rows[:-1], pinned), torch.inf)
    worst = _lowest(ours.masked_fill(bucket.counts[:-1] == 0, -torch.inf), len(best))
    count = int((theirs[: len(best)] > worst[1]).sum())
    best, losers = best[:count], worst[0][:count].flip(0)
    rows, evictions = bucket.rows[losers], int((bucket.counts[losers] > 0).sum())
    if count:
        _swap(bucket, losers, Bucket(ids[best], rows, counts[best], steps[best]))
    return rows, evictions


def _lowest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the places and values of the lowest scores, ascending. Ties go to later places."""
    limit = scores.kthvalue(count).values
    below, level = (scores < limit).nonzero()[:, 0], (scores == limit).nonzero()[:, 0]
    places = torch.cat([below.flip(0), level[len(level) - count + len(below) :].flip(0)])
    lowest, order = scores[places].sort(stable=True)
    return places[order], lowest


def _swap(bucket: Bucket, leaving: Tensor, arriving: Bucket) -> None:
    """Replace entries by a merge, since a sort of the whole bucket would take most of the time."""
    stays = torch.ones_like(bucket.ids, dtype=torch.bool).index_fill_(0, leaving, False)
    kept, order = stays.nonzero()[:, 0], arriving.ids.argsort()
    places = torch.searchsorted(bucket.ids.index_select(0, kept), arriving.ids[order])
    places += torch.arange(len(places), device=places.device)
    others = stays.fill_(True).index_fill_(0, places, False).nonzero()[:, 0]
    sources = torch.zeros_like(bucket.ids).index_copy_(0, others, kept)
    for column, new in zip(bucket, arriving, strict=True):
        column.copy_(column.index_select(0, sources))
        column[places] = new[order]

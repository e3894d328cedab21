"""A sorted map's revision of one bucket: score its ids and the newcomers, and keep the best.

No shape depends on a tensor's values, so that a GPU is never waited for. Entries that do not count
are masked, and only on a CPU are they removed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from jagrec.idmaps.policies import Policy

VACANT = 2**63 - 1  # A vacancy sorts last. Its count of 0 tells it from the id of this value.
NO_ROW = -1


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


class Revised(NamedTuple):
    rows: Tensor  # Those that have new owners, and any number of NO_ROW.
    tally: Tensor  # How many they are, how many had an owner, and how many this step's ids got.


def narrowed(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return the mask and the tensors; on a CPU, only where the mask is true."""
    chosen = mask.nonzero()[:, 0] if mask.is_cpu else slice(None)
    return [tensor[chosen] for tensor in (mask, *tensors)]


def revise(
    bucket: Bucket, seen: Tensor, step: int, policy: Policy, pinned: Tensor, seed: int
) -> Revised:
    """Give the bucket's rows to the best ids.

    `seen` is [n, 2]: an id, and the step that saw it, or 0 if it does not count.
    """
    ids, counts, steps = _distinct(seen)
    if policy.threshold_filtering_func is not None:
        (was_seen,) = counts.nonzero().T
        with torch.random.fork_rng(devices=[]):  # So that a random filter follows no plan.
            torch.default_generator.manual_seed(seed)
            passes = policy.threshold_filtering_func(counts[was_seen].cpu())[0]
        counts[was_seen] *= passes.to(ids.device)
    places, is_resident = bucket.find(ids)
    is_resident &= counts > 0
    bucket.counts.index_add_(0, places, counts * is_resident)
    _write(bucket.last_steps, places, steps, is_resident)
    is_new, ids, counts, steps = narrowed((counts > 0) & ~is_resident, ids, counts, steps)

    def scores(counts: Tensor, steps: Tensor) -> Tensor:
        return policy.scores(counts.double(), (step + 1 - steps).double())

    order = counts.argsort(descending=True, stable=True)
    theirs = scores(counts, steps).where(is_new, -torch.inf)[order]
    theirs, by_score = theirs.sort(descending=True, stable=True)
    best = order[by_score][: len(bucket.ids) - 1]
    if not len(best):
        return Revised(best, best.new_zeros(3))
    ours = scores(bucket.counts[:-1], bucket.last_steps[:-1]).nan_to_num()
    if len(pinned):
        nearest = torch.searchsorted(pinned, bucket.rows[:-1]).clamp_(max=len(pinned) - 1)
        ours = ours.masked_fill(pinned[nearest] == bucket.rows[:-1], torch.inf)
    worst, lowest = _lowest(ours.masked_fill(bucket.counts[:-1] == 0, -torch.inf), len(best))
    # The best newcomer takes the row of the best id that loses.
    left = (theirs[: len(best)] > lowest).sum() - torch.arange(len(best), device=best.device)
    wins, best, losers = narrowed(left > 0, best, worst[(left - 1).clamp(min=0)])
    rows, had_owner = bucket.rows[losers], bucket.counts[losers] > 0
    if len(best):
        newcomers = Bucket(ids[best].where(wins, VACANT), rows, counts[best], steps[best])
        _swap(bucket, losers, newcomers, wins)
    tally = torch.stack([wins, wins & had_owner, wins & (steps[best] == step)]).sum(1)
    return Revised(rows.where(wins, NO_ROW), tally)


def _distinct(seen: Tensor) -> list[Tensor]:
    """Return the ids in ascending order, their counts, and their last steps."""
    ids, order = seen[:, 0].sort()
    steps, numbers = seen[:, 1][order], (ids.diff(prepend=ids[:1]) != 0).cumsum(0)
    counts = torch.zeros_like(ids).index_add_(0, numbers, (steps > 0).long())
    latest = torch.zeros_like(ids).scatter_reduce_(0, numbers, steps, "amax")
    return narrowed(counts > 0, torch.zeros_like(ids).scatter_(0, numbers, ids), counts, latest)[1:]


def _lowest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the places and values of the lowest scores, ascending. Ties go to later places."""
    # A GPU's kthvalue runs on one block, and a CPU's topk sorts.
    few = scores.kthvalue(count) if scores.is_cpu else scores.topk(count, 0, False, False)
    is_below, is_level = (scores < few.values.max()).flip(0), (scores == few.values.max()).flip(0)
    below, level = (torch.nonzero_static(mask, size=count)[:, 0] for mask in (is_below, is_level))
    beyond = torch.arange(count, device=scores.device) - (below >= 0).sum()
    places = len(scores) - 1 - below.where(beyond < 0, level[beyond.clamp(min=0)])
    lowest, order = scores[places].sort(stable=True)
    return places[order], lowest


def _swap(bucket: Bucket, leaving: Tensor, arriving: Bucket, counts: Tensor) -> None:
    """Replace entries by a merge, since a sort of the whole bucket would take most of the time.

    Only those are swapped for which the mask `counts` is true. They come first.
    """
    stays = torch.ones_like(bucket.ids, dtype=torch.bool)
    _write(stays, leaving, ~counts, counts)
    ids, order = arriving.ids.sort(stable=True)
    kept = _places_of(stays)
    places = torch.searchsorted(kept, torch.searchsorted(bucket.ids, ids))
    places += torch.arange(len(places), device=places.device)
    _write(stays.fill_(True), places, ~counts, counts)
    others = _places_of(stays)
    sources = torch.zeros_like(bucket.ids).scatter_(0, others, kept)
    for column, new in zip(bucket, arriving, strict=True):
        column.copy_(column.index_select(0, sources))
        _write(column, places, new[order], counts)


def _places_of(mask: Tensor) -> Tensor:
    """Return where it is true. On a GPU, the last place then repeats up to the mask's length."""
    if mask.is_cpu:
        return mask.nonzero()[:, 0]
    return torch.nonzero_static(mask, size=len(mask), fill_value=len(mask) - 1)[:, 0]


def _write(column: Tensor, places: Tensor, values: Tensor, mask: Tensor) -> None:
    """column[places[mask]] = values[mask]. The rest go to the last entry, with its own value."""
    column.scatter_(0, places.where(mask, len(column) - 1), values.where(mask, column[-1]))

"""A sorted map's revision of one bucket: score its ids and the newcomers, and keep the best.

No shape depends on a tensor's values, so that a GPU is never waited for. Entries that do not count
are masked. revision_on_cpu.py has the same functions.
"""

import torch
from torch import Tensor

from jagrec.idmaps.buckets import NO_ROW, VACANT, Bucket, Revised, apply_filter, scores_at
from jagrec.idmaps.policies import Policy


def fill_rows(bucket: Bucket, ids: Tensor, is_mine: Tensor, rows: Tensor) -> Tensor:
    """Write the rows of the bucket's ids. Return how many of them have their own."""
    places, is_own = _find(bucket, ids)
    rows.copy_(bucket.rows.take(places).where(is_mine, rows))
    return (is_own & is_mine).sum()


def revise(
    bucket: Bucket, seen: Tensor, step: int, policy: Policy, pinned: Tensor, seed: int
) -> Revised:
    """Give the bucket's rows to the best ids.

    `seen` is [n, 2]: an id, and the step that saw it, or 0 if it does not count.
    """
    ids, counts, steps = _distinct(seen)
    apply_filter(policy, counts, seed)
    places, is_resident = _find(bucket, ids)
    is_resident &= counts > 0
    bucket.counts.index_add_(0, places, counts * is_resident)
    _write(bucket.last_steps, places, steps, is_resident)

    order = counts.argsort(descending=True, stable=True)
    theirs = scores_at(step, policy, counts, steps).where((counts > 0) & ~is_resident, -torch.inf)
    theirs, by_score = theirs[order].sort(descending=True, stable=True)
    best = order[by_score][: len(bucket.ids) - 1]
    if not len(best):
        return Revised(best, best.new_zeros(3))

    ours = scores_at(step, policy, bucket.counts, bucket.last_steps).nan_to_num()
    if len(pinned):
        nearest = torch.searchsorted(pinned, bucket.rows).clamp_(max=len(pinned) - 1)
        ours.masked_fill_(pinned[nearest] == bucket.rows, torch.inf)
    worst, lowest = _lowest(ours.masked_fill_(bucket.counts == 0, -torch.inf)[:-1], len(best))
    # The best newcomer takes the row of the best id that loses.
    left = (theirs[: len(best)] > lowest).sum() - torch.arange(len(best), device=best.device)
    wins, losers = left > 0, worst[(left - 1).clamp(min=0)]
    rows, had_owner = bucket.rows[losers], bucket.counts[losers] > 0
    newcomers = Bucket(ids[best].where(wins, VACANT), rows, counts[best], steps[best])
    _swap(bucket, losers, newcomers, wins)
    tally = torch.stack([wins, wins & had_owner, wins & (steps[best] == step)]).sum(1)
    return Revised(rows.where(wins, NO_ROW), tally)


def _find(bucket: Bucket, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return each id's entry, and whether it is the id's own."""
    places = torch.searchsorted(bucket.ids, ids).clamp_(max=len(bucket.ids) - 1)
    is_own = (bucket.ids.take(places) == ids) & (bucket.counts.take(places) > 0)
    return places.where(is_own, len(bucket.ids) - 1), is_own


def _distinct(seen: Tensor) -> list[Tensor]:
    """Return the ids in ascending order, their counts, and their last steps."""
    ids, order = seen[:, 0].sort()
    steps, numbers = seen[:, 1][order], (ids.diff(prepend=ids[:1]) != 0).cumsum(0)
    counts = torch.zeros_like(ids).index_add_(0, numbers, (steps > 0).long())
    latest = torch.zeros_like(ids).scatter_reduce_(0, numbers, steps, "amax")
    return [torch.zeros_like(ids).scatter_(0, numbers, ids), counts, latest]


def _lowest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the places and values of the lowest scores, ascending. Ties go to later places."""
    few = scores.topk(count, 0, False, False)  # kthvalue would run on one block.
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
    ids, order = arriving.ids.sort(stable=True)
    stays = torch.ones_like(bucket.ids, dtype=torch.bool)
    _write(stays, leaving, ~counts, counts)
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
    """Return where it is true. The last place then repeats up to the mask's length."""
    return torch.nonzero_static(mask, size=len(mask), fill_value=len(mask) - 1)[:, 0]


def _write(column: Tensor, places: Tensor, values: Tensor, mask: Tensor) -> None:
    """column[places[mask]] = values[mask]. The rest go to the last entry, with its own value."""
    column.scatter_(0, places.where(mask, len(column) - 1), values.where(mask, column[-1]))

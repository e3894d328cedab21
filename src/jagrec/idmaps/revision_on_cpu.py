"""revision.py's functions for a CPU, where entries that do not count are left out."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from jagrec.idmaps import policies
from jagrec.idmaps.buckets import Bucket, Revised, apply_filter, scores_at
from jagrec.idmaps.policies import Policy
from jagrec.kernels.cpu import sorted_maps as kernels
from jagrec.kernels.cpu.sorting import ascending
from jagrec.kernels.cpu.threads import count_workers

_BYTES_A_SEARCH = 512
_BLOCK = 1 << 15  # Scores that stay in the cache from one operator to the next.
_KINDS = {
    policies.LFU_EvictionPolicy: kernels.BY_COUNT,
    policies.LRU_EvictionPolicy: kernels.BY_AGE,
    policies.DistanceLFU_EvictionPolicy: kernels.BY_BOTH,
}
# From the end of some entries and a limit: the places and scores below that, and where they start.
Scan = Callable[[int, float], tuple[np.ndarray, np.ndarray, int]]


def fill_rows(bucket: Bucket, ids: Tensor, is_mine: Tensor, rows: Tensor) -> Tensor:
    chosen = slice(None) if is_mine.numpy().all() else np.flatnonzero(is_mine.numpy())
    places, rows.numpy()[chosen] = _find(bucket, ids.numpy()[chosen], bucket.rows)
    return torch.tensor(np.count_nonzero(places >= 0), device="cpu")


def revise(
    bucket: Bucket, seen: Tensor, step: int, policy: Policy, pinned: Tensor, seed: int
) -> Revised:
    _, own_rows, own_counts, own_steps = (column.numpy() for column in bucket)
    ids, counts, steps = _distinct(*seen.numpy().T)
    if policy.threshold_filtering_func is not None:
        apply_filter(policy, torch.from_numpy(counts), seed)
        ids, counts, steps = (column[counts > 0] for column in (ids, counts, steps))
    places, before = _find(bucket, ids, bucket.counts)
    known, new = np.flatnonzero(places >= 0), np.flatnonzero(places < 0)
    own_counts[places[known]] = before[known] + counts[known]
    own_steps[places[known]] = steps[known]

    theirs = scores_at(
        step, policy, torch.from_numpy(counts[new]), torch.from_numpy(steps[new])
    ).numpy()
    order = np.lexsort((-counts[new], -theirs))[: len(own_rows) - 1]
    scan = _scan(bucket, step, policy, pinned.numpy(), len(order))
    worst, lowest = _lowest(scan, len(own_rows) - 1, len(order), theirs.max(initial=-np.inf))
    wins = np.count_nonzero(theirs[order[: len(lowest)]] > lowest)
    # The best newcomer takes the row of the best id that loses.
    best, losers = new[order[:wins]], worst[:wins][::-1]
    rows = own_rows[losers]
    tally = wins, np.count_nonzero(own_counts[losers]), np.count_nonzero(steps[best] == step)
    if wins:
        by_id = best.argsort()
        entries = np.stack([ids[best], rows, counts[best], steps[best]]).take(by_id, axis=1)
        _swap(bucket, np.sort(losers), ~places[best[by_id]], entries)
    return Revised(torch.from_numpy(rows), torch.tensor(tally, device="cpu"))


def _find(bucket: Bucket, ids: np.ndarray, column: Tensor) -> tuple[np.ndarray, np.ndarray]:
    places, values = np.empty((2, len(ids)), np.int64)
    workers = count_workers(len(ids) * _BYTES_A_SEARCH)
    arrays = map(torch.from_numpy, (np.ascontiguousarray(ids), places, values))
    kernels.find_ids.complete(4 * workers, workers, bucket.ids, bucket.counts, column, *arrays)
    return places, values


def _distinct(ids: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
    """Return the ids in ascending order, their counts, and their last steps."""
    if not steps.all():
        ids, steps = ids[steps > 0], steps[steps > 0]
    if (steps == steps[:1]).all():  # Values alone sort several times faster.
        ids, steps = ascending(ids), steps.copy()
    else:
        ids, steps = ids[order := ids.argsort()], steps[order]
    count = kernels.count_runs(ids, steps, counts := np.empty_like(ids))
    return [ids[:count], counts[:count], steps[:count]]


def _scan(bucket: Bucket, step: int, policy: Policy, pinned: np.ndarray, count: int) -> Scan:
    _, rows, counts, steps = (column.numpy() for column in bucket)
    # The kernel's scores are PyTorch's, bit for bit, as long as they need no power.
    kind = _KINDS.get(type(policy)) if getattr(policy, "decay_exponent", 1) == 1 else None

    def scan(end: int, limit: float) -> tuple[np.ndarray, np.ndarray, int]:
        if kind is not None:
            places, scores = np.empty(count + _BLOCK, np.int64), np.empty(count + _BLOCK)
            given = kind, counts, steps, step, end, np.array([limit], np.float64)
            listed, start = kernels.list_below(*given, places, scores)
            places, scores = places[:listed], scores[:listed]
        else:
            part = slice(start := max(end - _BLOCK, 0), end)
            found = scores_at(step, policy, bucket.counts[part], bucket.last_steps[part])
            scores = found.nan_to_num().masked_fill_(bucket.counts[part] == 0, -np.inf).numpy()
            places = np.flatnonzero(scores < limit)[::-1]
            places, scores = start + places, scores[places]
        if len(pinned):
            nearest = pinned.searchsorted(rows[places]).clip(max=len(pinned) - 1)
            is_free = (pinned[nearest] != rows[places]) | (counts[places] == 0)
            places, scores = places[is_free], scores[is_free]
        return places, scores, start

    return scan


def _lowest(scan: Scan, end: int, count: int, limit: float) -> list[np.ndarray]:
    """Return the places and values of up to `count` lowest scores below `limit`, ascending.

    Ties go to later places.
    """
    places, values, held = [np.empty(0, np.int64)], [np.empty(0)], 0
    while end and limit > -np.inf:
        at, found, end = scan(end, limit)
        places, values, held = [*places, at], [*values, found], held + len(at)
        if held >= count + min(count, _BLOCK) or (held >= count and not end):
            at, found = np.concatenate(places), np.concatenate(values)
            # np.partition takes ten times as long if many are equal.
            limit = torch.from_numpy(found).kthvalue(count).values.item()
            is_kept = found < limit
            is_kept[np.flatnonzero(found == limit)[: count - is_kept.sum()]] = True
            places, values, held = [at[is_kept]], [found[is_kept]], count
    at, found = np.concatenate(places), np.concatenate(values)
    order = found.argsort(kind="stable")[:count]
    return [at[order], found[order]]


def _swap(bucket: Bucket, leaving: np.ndarray, before: np.ndarray, entries: np.ndarray) -> None:
    """Replace entries by a merge, since a sort of the whole bucket would take most of the time."""
    addresses = torch.tensor([column.data_ptr() for column in bucket], device="cpu")
    workers = min(count_workers(len(bucket) * bucket.ids.nbytes), len(bucket))
    arrays = map(torch.from_numpy, (leaving, before, entries))
    kernels.replace_entries.complete(len(bucket), workers, addresses, len(bucket.ids), *arrays)

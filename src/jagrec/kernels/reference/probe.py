"""The multi-probe map in plain PyTorch. Hits are found together, and new ids placed one by one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels import slots as kinds
from jagrec.kernels.rng import next_key, shift_right
from jagrec.kernels.slots import DROPPED, EMPTY, Probed, Probing, Run, Slots
from jagrec.support import murmur


def probe(maps: Sequence[Slots], runs: Sequence[Run], ids: Tensor, rows: Tensor) -> list[Probed]:
    found = []
    for m, slots in enumerate(maps):
        mine = [run for run in runs if run.map == m]
        places = torch.cat([torch.arange(r.start, r.end, device=ids.device) for r in mine])
        stamps = torch.cat([ids.new_full((r.end - r.start,), r.stamp) for r in mine])
        rows[places], probed = _probe(slots, ids[places], stamps)
        found.append(probed)
    return found


def _probe(slots: Slots, ids: Tensor, stamps: Tensor) -> tuple[Tensor, Probed]:
    how, counts, taken = slots.probing, np.zeros(len(kinds.OUTCOMES), np.int64), []
    ids, inverse, uses = ids.unique(return_inverse=True, return_counts=True)
    stamps = torch.zeros_like(ids).scatter_reduce_(0, inverse, stamps, "amax")
    hashes, firsts = _hashes(ids), ids % how.buckets * how.bucket_size
    span = how.bucket_size - how.reserved
    steps = torch.arange(how.probes, device=ids.device)
    windows = firsts[:, None] + (_remainder(hashes, span)[:, None] + steps) % span - how.first_row
    is_mine = (slots.owners[windows] == ids[:, None]) & (slots.stamps[windows] != EMPTY)
    is_hit, held = is_mine.any(1), (windows * is_mine).sum(1)
    shared = firsts + _remainder(hashes, how.reserved or span) + (span if how.reserved else 0)
    rows = torch.where(is_hit, held + how.first_row, shared if how.falls_back else DROPPED)
    if how.writes:
        slots.stamps.scatter_reduce_(0, held[is_hit], stamps[is_hit], "amax")
        counts[kinds.HIT] = int(uses[is_hit].sum())
        is_admitted = (shift_right(next_key(how.key, ids), 40) < how.chance).tolist()
        for i in (~is_hit).nonzero().flatten().tolist():
            if not is_admitted[i]:
                counts[kinds.NOT_ADMITTED] += int(uses[i])
                rows[i] = shared[i] if how.reserved else DROPPED
            elif (slot := _free_slot(how, slots, windows[i])) is None:
                counts[kinds.COLLIDED] += int(uses[i])
            else:
                was_owned = bool(slots.stamps[slot] != EMPTY)
                counts[kinds.TOOK_OVER if was_owned else kinds.INSERTED] += 1
                counts[kinds.HIT] += int(uses[i]) - 1
                if was_owned:
                    taken.append(slot + how.first_row)
                slots.owners[slot], slots.stamps[slot] = ids[i], stamps[i]
                rows[i] = slot + how.first_row
    return rows[inverse], Probed(counts, np.array(taken, np.int64))


def _free_slot(how: Probing, slots: Slots, window: Tensor) -> int | None:
    stamps = slots.stamps[window]
    is_pinned = torch.isin(window + how.first_row, slots.pinned)
    is_free = (stamps == EMPTY) | ((stamps < how.now * how.evicts) & ~is_pinned)
    if not is_free.any():
        return None
    return int(window[is_free][stamps[is_free].argmin() if how.takes_oldest else 0])


def _hashes(ids: Tensor) -> Tensor:
    """murmur.murmur, in signed arithmetic."""
    first, second, third, fourth, low_addend, high_addend = (
        int(word.astype(np.int64))
        for word in (*murmur.MULTIPLIERS, *murmur.FINISHERS, *murmur.ADDENDS)
    )

    def rotated(x: Tensor, bits: int) -> Tensor:
        return x << bits | shift_right(x, 64 - bits)

    def finish(x: Tensor) -> Tensor:
        x = (x ^ shift_right(x, 33)) * third
        x = (x ^ shift_right(x, 33)) * fourth
        return x ^ shift_right(x, 33)

    low = rotated(rotated(ids * first, 31) * second, 27) * 5 + low_addend
    high = (low * 5 + high_addend) ^ 16
    low = (low ^ 16) + high
    low, high = finish(low), finish(high + low)
    return (low + high) ^ (low + high + high)


def _remainder(unsigned: Tensor, divisor: int) -> Tensor:
    return (unsigned % divisor + (unsigned < 0) * (2**64 % divisor)) % divisor

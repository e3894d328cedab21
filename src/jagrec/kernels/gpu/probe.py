"""The multi-probe map, with new ids placed side by side and yet as if in ascending order.

Each new id claims the best slot of its window that no smaller id has claimed. An id that loses its
slot tries again. In whatever order that happens, it ends as if they had chosen one after another.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from jagrec.kernels import slots as kinds
from jagrec.kernels.gpu import launching
from jagrec.kernels.gpu.launching import Value, blocks_of, launch, upload
from jagrec.kernels.gpu.tiles import next_key, shift_right
from jagrec.kernels.slots import Probed, Probing, Run, Slots
from jagrec.support import murmur

_places = list(map(tl.constexpr, range(len(Probing._fields) + 4)))
BUCKETS, BUCKET_SIZE, RESERVED, PROBES, FALLS_BACK, WRITES, EVICTS, TAKES_OLDEST = _places[:8]
NOW, CHANCE, KEY, IS_CROWDED, FIRST_ROW, OWNERS, STAMPS, FIRST_CLAIM, FIELDS = _places[8:]
EMPTY, DROPPED, NOBODY = map(tl.constexpr, (kinds.EMPTY, kinds.DROPPED, 2**31 - 1))
HIT, INSERTED, TOOK_OVER, COLLIDED, NOT_ADMITTED, UNCOUNTED = map(
    tl.constexpr, range(len(kinds.OUTCOMES) + 1)
)
_FIRST, _SECOND, _THIRD, _FOURTH, _LOW, _HIGH = (
    tl.constexpr(int(word.astype(np.int64)))
    for word in (*murmur.MULTIPLIERS, *murmur.FINISHERS, *murmur.ADDENDS)
)
_IDS = 128  # One for each thread.


def probe(maps: Sequence[Slots], runs: Sequence[Run], ids: Tensor, rows: Tensor) -> list[Probed]:
    listed, device = np.array(runs, np.int64).reshape(-1, 4), ids.device
    firsts = np.cumsum([0, *(len(slots.owners) * slots.probing.writes for slots in maps)])
    records = [
        (*slots.probing, slots.owners.data_ptr(), slots.stamps.data_ptr(), first)
        for slots, first in zip(maps, firsts, strict=False)
    ]
    table = upload(np.array(records, np.int64), device)
    ends = (listed[:, 2] - listed[:, 1]).cumsum()
    count = int(ends[-1]) if len(ends) else 0
    positions = torch.arange(count, device=device)
    by_run = upload(np.stack([listed[:, 0], listed[:, 2] - ends, listed[:, 3]]), device)
    run_of = torch.searchsorted(upload(ends, device), positions, right=True)
    map_of, shifts, stamps = by_run[:, run_of].contiguous()
    positions += shifts
    chosen = ids[positions]
    found, outcomes = torch.empty_like(chosen), torch.empty_like(chosen)
    _launch(find, table, map_of, chosen, stamps, found, outcomes)

    counts, taken = np.zeros((len(maps), UNCOUNTED.value + 1), np.int64), np.zeros((2, 0), np.int64)
    if firsts[-1]:
        new = (outcomes == kinds.COLLIDED).nonzero()[:, 0]
        if len(new):
            pairs = torch.stack([map_of[new], chosen[new]])
            pairs, inverse = pairs.unique(dim=1, return_inverse=True)
            latest = torch.zeros_like(pairs[0]).scatter_reduce_(0, inverse, stamps[new], "amax")
            pairs = pairs.contiguous()
            given, results = _place(maps, firsts, table, pairs[0], pairs[1], latest)
            has_slot = (results != kinds.COLLIDED)[inverse]
            found[new] = torch.where(has_slot, given[inverse], found[new])
            outcomes[new] = torch.where(has_slot, kinds.HIT, kinds.COLLIDED)
            placed = torch.stack([pairs[0], given, results]).cpu().numpy()
            placed = placed[:, placed[2] != kinds.COLLIDED]
            np.add.at(counts, (placed[0], placed[2]), 1)
            np.add.at(counts, (placed[0], kinds.HIT), -1)  # Its other uses are hits.
            taken = placed[:2, placed[2] == kinds.TOOK_OVER]
        tally = (map_of * counts.shape[1] + outcomes).bincount(minlength=counts.size)
        counts += tally.view(counts.shape).cpu().numpy()
    rows[positions] = found
    return [Probed(counts[m, :-1], taken[1, taken[0] == m]) for m in range(len(maps))]


def _place(
    maps: Sequence[Slots],
    firsts: np.ndarray,
    table: Tensor,
    map_of: Tensor,
    ids: Tensor,
    stamps: Tensor,
) -> tuple[Tensor, Tensor]:
    """The row and the outcome of each new id. They are distinct, and ascend within a map."""
    claims = torch.full((int(firsts[-1]),), NOBODY.value, dtype=torch.int32, device=ids.device)
    for slots, first in zip(maps, firsts.tolist(), strict=False):
        if slots.probing.writes and len(slots.pinned):
            held = slots.pinned - slots.probing.first_row
            held = held[(held >= 0) & (held < len(slots.stamps))]
            claims[first + held[slots.stamps[held] != kinds.EMPTY]] = -1
    rows, outcomes = torch.empty_like(ids), torch.empty_like(ids)
    _launch(claim, table, map_of, ids, claims)
    _launch(take_slots, table, map_of, ids, claims, stamps, rows, outcomes)
    return rows, outcomes


def _launch(kernel: Any, table: Tensor, map_of: Tensor, *tensors: Tensor) -> None:
    count, steps = len(map_of), min(2 * launching.TILE // _IDS, 64)
    launch(kernel, blocks_of(count, _IDS), table, map_of, *tensors, count, COUNT=_IDS, STEPS=steps)


@triton.jit
def _rotated(x: Value, BITS: tl.constexpr) -> Value:
    return x << BITS | shift_right(x, 64 - BITS)


@triton.jit
def _finish(x: Value) -> Value:
    x = (x ^ shift_right(x, 33)) * _THIRD
    x = (x ^ shift_right(x, 33)) * _FOURTH
    return x ^ shift_right(x, 33)


@triton.jit
def _hash_mod(ids: Value, divisors: Value) -> Value:
    """murmur.murmur of each id, modulo its divisor."""
    low = _rotated(_rotated(ids * _FIRST, 31) * _SECOND, 27) * 5 + _LOW
    high = (low * 5 + _HIGH) ^ 16
    low = (low ^ 16) + high
    high = _finish(high + low)
    low = _finish(low) + high
    return ((low ^ (low + high)).to(tl.uint64) % divisors.to(tl.uint64)).to(tl.int64)


@triton.jit
def _window(maps: Value, map_of: Value, ids: Value, at: Value, is_id: Value) -> Value:
    """Each id's map, the id, its bucket's first slot here, its unreserved slots, and its start."""
    how, id = maps + tl.load(map_of + at, is_id, 0) * FIELDS, tl.load(ids + at, is_id, 0)
    buckets, size = tl.load(how + BUCKETS), tl.load(how + BUCKET_SIZE)
    first = (id % buckets + buckets) % buckets * size - tl.load(how + FIRST_ROW)
    span = size - tl.load(how + RESERVED)
    return how, id, first, span, _hash_mod(id, span)


@triton.jit
def _stretch(
    first: Value, span: Value, start: Value, probes: Value, step: Value, STEPS: tl.constexpr
) -> Value:
    """The slots of the windows' next steps, and which are within them."""
    steps = step + tl.arange(0, STEPS)[None, :]
    place = start[:, None] + steps
    slots = first[:, None] + place - span[:, None] * (place >= span[:, None])
    return slots, steps < probes[:, None]


@triton.jit
def _words(how: Value, FIELD: tl.constexpr) -> Value:
    return tl.load(how + FIELD).to(tl.pointer_type(tl.int64))


@triton.jit(do_not_specialize=["count"])
def find(
    maps: Value,
    map_of: Value,
    ids: Value,
    stamps: Value,
    rows: Value,
    outcomes: Value,
    count: Value,
    COUNT: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Find the hits. A new id gets what it would have without a slot, as if it had collided."""
    at = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    is_id = at < count
    how, id, first, span, start = _window(maps, map_of, ids, at, is_id)
    probes, held, step = tl.load(how + PROBES) * is_id, 0 * at - 1, 0
    while tl.max(probes) > step:
        slots, is_in = _stretch(first, span, start, probes, step, STEPS)
        is_mine = is_in & (tl.load(_words(how, OWNERS)[:, None] + slots, is_in, 0) == id[:, None])
        is_mine &= tl.load(_words(how, STAMPS)[:, None] + slots, is_mine, EMPTY) != EMPTY
        held = tl.maximum(held, tl.max(tl.where(is_mine, slots, -1), 1))
        probes *= held < 0
        step += STEPS
    is_hit, writes, reserved = held >= 0, tl.load(how + WRITES) != 0, tl.load(how + RESERVED)
    tl.atomic_max(
        _words(how, STAMPS) + held, tl.load(stamps + at, is_id, 0), is_hit & writes, "relaxed"
    )
    shared = first + tl.where(reserved > 0, span + _hash_mod(id, tl.maximum(reserved, 1)), start)
    is_refused = writes & (
        shift_right(next_key(tl.load(how + KEY), id), 40) >= tl.load(how + CHANCE)
    )
    has_row = is_hit | (tl.where(is_refused, reserved, tl.load(how + FALLS_BACK)) != 0)
    row = tl.where(is_hit, held, shared) + tl.load(how + FIRST_ROW)
    tl.store(rows + at, tl.where(has_row, row, DROPPED), is_id)
    outcome = tl.where(is_hit, HIT, tl.where(is_refused, NOT_ADMITTED, COLLIDED))
    tl.store(outcomes + at, tl.where(writes, outcome, UNCOUNTED), is_id)


@triton.jit(do_not_specialize=["count"])
def claim(
    maps: Value,
    map_of: Value,
    ids: Value,
    claims: Value,
    count: Value,
    COUNT: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Claim a slot for each new id. A claim is the position of the smallest id that wants it."""
    me = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    is_looking = me < count
    while tl.max(is_looking.to(tl.int32)) > 0:
        how, _, first, span, start = _window(maps, map_of, ids, me, is_looking)
        mine, takes_oldest = claims + tl.load(how + FIRST_CLAIM), tl.load(how + TAKES_OLDEST)
        expiry = tl.load(how + NOW) * tl.load(how + EVICTS)
        probes, step = tl.load(how + PROBES) * is_looking, 0
        best, least = 0 * first - 1, 0 * first + 2**62
        while tl.max(probes) > step:
            slots, is_in = _stretch(first, span, start, probes, step, STEPS)
            stamps = tl.load(_words(how, STAMPS)[:, None] + slots, is_in, 0)
            is_free = is_in & ((stamps == EMPTY) | (stamps < expiry[:, None]))
            is_free &= tl.load(mine[:, None] + slots, is_free, 0, volatile=True) > me[:, None]
            scores = tl.where(is_free, stamps * takes_oldest[:, None], 2**62)
            lowest, steps = tl.min(scores, 1), tl.arange(0, STEPS)[None, :]
            chosen = tl.min(tl.where(scores == lowest[:, None], steps, STEPS), 1)
            slot = tl.sum(tl.where(steps == chosen[:, None], slots, 0), 1)
            best, least = tl.where(lowest < least, slot, best), tl.minimum(lowest, least)
            probes *= least > tl.where(takes_oldest != 0, EMPTY, 0)  # Or none can be better.
            step += STEPS
        is_looking &= best >= 0
        before = tl.atomic_min(mine + best, me, is_looking, "relaxed")
        is_looking &= before != NOBODY
        me = tl.where(is_looking, tl.maximum(me, before), me)  # Go on for the one that lost.


@triton.jit(do_not_specialize=["count"])
def take_slots(
    maps: Value,
    map_of: Value,
    ids: Value,
    claims: Value,
    stamps: Value,
    rows: Value,
    outcomes: Value,
    count: Value,
    COUNT: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    me = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    is_id = me < count
    how, id, first, span, start = _window(maps, map_of, ids, me, is_id)
    mine = claims + tl.load(how + FIRST_CLAIM)
    probes, held, step = tl.load(how + PROBES) * is_id, 0 * first - 1, 0
    while tl.max(probes) > step:
        slots, is_in = _stretch(first, span, start, probes, step, STEPS)
        is_mine = tl.load(mine[:, None] + slots, is_in, -1) == me[:, None]
        held = tl.maximum(held, tl.max(tl.where(is_mine, slots, -1), 1))
        probes *= held < 0
        step += STEPS
    has_slot = held >= 0
    was_empty = tl.load(_words(how, STAMPS) + held, has_slot, 0) == EMPTY
    tl.debug_barrier()  # Other threads may hold the same lane, and have yet to read that.
    tl.store(_words(how, OWNERS) + held, id, has_slot)
    tl.store(_words(how, STAMPS) + held, tl.load(stamps + me, is_id, 0), has_slot)
    tl.store(rows + me, held + tl.load(how + FIRST_ROW), is_id)
    outcome = tl.where(was_empty, INSERTED, TOOK_OVER)
    tl.store(outcomes + me, tl.where(has_slot, outcome, COLLIDED), is_id)

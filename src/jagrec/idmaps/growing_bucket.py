"""One bucket of a growing id map. Its rows are numbered from 0, which its other ids share."""

from typing import NamedTuple

import numpy as np
import torch

from jagrec.kernels import memory
from jagrec.kernels.cpu import growing as kernels
from jagrec.kernels.cpu.growing import FORGOTTEN, ROW_BITS, ROW_MASK
from jagrec.kernels.slots import COLLIDED, INSERTED, NOT_ADMITTED, OUTCOMES, TOOK_OVER
from jagrec.support.sets import are_in

VACANT = -1  # The stamp of a row that has no id.
_LEAST_SLOTS, _LEAST_WAITING = 1 << 10, 1 << 16
_NONE = np.empty(0, np.int64)
_SWEEPS_A_TTL = 4  # Each reads all slots.


class Rules(NamedTuple):
    now: int
    min_count: int
    ttl: int | None
    most_rows: int  # With the shared one.
    pinned: np.ndarray  # Ascending.


class GrowingBucket:
    """What it does with a call's ids does not depend on their order, nor on its slots' layout."""

    def __init__(self) -> None:
        self.slots = _new_slots(0)
        self.owners, self.is_owned = np.zeros(1, np.int64), np.zeros(1, bool)
        self.top, self._free = 1, np.empty(0, np.int64)  # Of the rows below `top`, ascending.
        self._filled = self.waiting = self._swept = self._listed_at = 0
        self._victims = _NONE

    def is_due(self, rules: Rules) -> bool:
        interval = -(-(rules.ttl or 0) // _SWEEPS_A_TTL) or 1
        return rules.ttl is not None and rules.now // interval > self._swept // interval

    def learn(self, ids: np.ndarray, rules: Rules) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count ids that have no row. Return their rows, the changed ones, and the outcomes."""
        counts, lost = np.zeros(len(OUTCOMES), np.int64), self._free[:0]
        if rules.ttl is not None and self.is_due(rules):
            self._swept, lost = rules.now, self._expire(rules.now - rules.ttl, rules.pinned)
        self._reserve(len(ids))
        places, ripe = np.empty((2, len(ids)), np.int64)
        found, filled, fresh = kernels.count(self.slots, ids, rules.min_count, places, ripe)
        self._filled, self.waiting = self._filled + filled, self.waiting + fresh
        words, ripe = self.slots[:, 1], np.sort(ripe[:found])
        if (lacking := found - len(self._free) - max(rules.most_rows - self.top, 0)) > 0:
            old = self._evict_oldest(lacking, rules)
            lost, (ripe, refused) = np.r_[lost, old], np.split(ripe, [found - lacking + len(old)])
            counts[COLLIDED] = len(self._swap(refused, -rules.min_count))
            self.waiting -= len(refused) * (rules.min_count == 1)
        given = self._take_rows(len(ripe))
        self._swap(ripe, rules.now << ROW_BITS | given)
        self.owners[given], self.is_owned[given] = ripe, True
        rows, self.waiting = np.maximum(words[places], 0) & ROW_MASK, self.waiting - len(ripe)
        counts[INSERTED], counts[TOOK_OVER] = len(given), len(lost)
        counts[NOT_ADMITTED] = len(rows) - np.count_nonzero(rows) - counts[COLLIDED]
        if self.waiting > (most := max(_LEAST_WAITING, 2 * (self.top - len(self._free)))):
            self._forget(most // 2)
        return rows, np.concatenate([given, lost[~self.is_owned[lost]]]), counts

    def assign(self, rows: np.ndarray, ids: np.ndarray, is_owned: np.ndarray) -> None:
        """Give these rows these owners, or none."""
        self._cover(int(rows.max(initial=0)) + 1)
        owned = rows[self.is_owned[rows]]
        self._swap(self.owners[owned], FORGOTTEN)
        self._freed(owned)
        self._victims = self._victims[:0]
        rows, ids = rows[is_owned], ids[is_owned]
        self._reserve(len(ids))
        self.waiting -= int((self._swap(ids, FORGOTTEN) < FORGOTTEN).sum())
        self._filled += kernels.put(
            np.column_stack([ids, self._swept << ROW_BITS | rows]), self.slots
        )
        self.owners[rows], self.is_owned[rows] = ids, True
        top = max(self.top, int(rows.max(initial=0)) + 1)
        free = np.r_[self._free, np.arange(self.top, top)]
        self.top, self._free = top, free[~self.is_owned[free]]

    def state(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return [size, 2]: each row's id and stamp; and [n, 2] ids and counts, by id."""
        rows, words = np.zeros((size, 2), np.int64), self.slots[:, 1]
        rows[0, 0], rows[:, 1] = self._swept, VACANT
        owned, waiting = self.slots[words > 0], self.slots[words < FORGOTTEN]
        rows[owned[:, 1] & ROW_MASK] = np.column_stack([owned[:, 0], owned[:, 1] >> ROW_BITS])
        waiting[:, 1] = -1 - waiting[:, 1]
        return rows, waiting[waiting[:, 0].argsort()]

    @staticmethod
    def of_state(rows: np.ndarray, waiting: np.ndarray) -> "GrowingBucket":
        bucket, waiting = GrowingBucket(), waiting[waiting[:, 1] > 0]
        bucket.is_owned, bucket._swept = rows[:, 1] != VACANT, int(rows[0, 0])
        bucket.owners, owned = rows[:, 0] * bucket.is_owned, np.flatnonzero(bucket.is_owned)
        bucket.top, bucket.waiting = int(owned.max(initial=0)) + 1, len(waiting)
        bucket._free = np.flatnonzero(~bucket.is_owned[: bucket.top])[1:]
        words = np.r_[rows[owned, 1] << ROW_BITS | owned, -1 - waiting[:, 1]]
        bucket.slots = _new_slots(len(words))
        entries = np.column_stack([np.r_[rows[owned, 0], waiting[:, 0]], words])
        bucket._filled = kernels.put(entries, bucket.slots)
        return bucket

    def _swap(
        self, ids: np.ndarray, words: np.ndarray | int, only: np.ndarray = _NONE
    ) -> np.ndarray:
        """Return the words that they had."""
        given = np.broadcast_to(words, ids.shape).astype(np.int64)
        kernels.swap(self.slots, np.ascontiguousarray(ids), given, only)
        return given

    def _words_before(self, stamp: int) -> np.ndarray:
        """Return the words of the rows that were last used before `stamp`. It reads all slots."""
        found = np.empty(self.top, np.int64)
        return found[: kernels.words_below(self.slots, max(stamp, 0) << ROW_BITS, found)]

    def _expire(self, stamp: int, pinned: np.ndarray) -> np.ndarray:
        """Free the rows that were last used before `stamp`. It reads all slots and all rows."""
        is_pinned, rows = np.zeros(self.top, bool), np.empty(self.top, np.int64)
        is_pinned[pinned[pinned < self.top]] = True
        rows = rows[: kernels.expire(self.slots, max(stamp, 0) << ROW_BITS, is_pinned, rows)]
        self.owners[rows], self.is_owned[rows] = 0, False
        self._free = np.flatnonzero(~self.is_owned[: self.top])[1:]
        return rows

    def _evict_oldest(self, count: int, rules: Rules) -> np.ndarray:
        """Free up to so many rows that this call has not used, by stamp and then by number.

        One look at all slots lists the next victims. Those not used since then are still next.
        """
        found, pinned, has_looked = [_NONE], [_NONE], False
        self._victims = self._victims if rules.now >= self._listed_at else _NONE
        while (wanted := count - sum(map(len, found))) and (len(self._victims) or not has_looked):
            if not len(self._victims):
                self._victims, self._listed_at = np.sort(self._words_before(rules.now)), rules.now
                pinned, has_looked = [_NONE], True
            words, self._victims = self._victims[:wanted], self._victims[wanted:]
            is_pinned = are_in(words & ROW_MASK, rules.pinned)
            pinned.append(words[is_pinned])
            rows = (words := words[~is_pinned]) & ROW_MASK
            found.append(rows[self._swap(self.owners[rows], FORGOTTEN, words) == words])
        if len(kept := np.concatenate(pinned)):
            self._victims = np.r_[kept, self._victims]
        return self._freed(np.concatenate(found))

    def _freed(self, rows: np.ndarray) -> np.ndarray:
        self._free = np.sort(np.concatenate([self._free, rows]))
        self.owners[rows], self.is_owned[rows] = 0, False
        return rows

    def _take_rows(self, count: int) -> np.ndarray:
        """The lowest that are free."""
        reused, self._free = self._free[:count], self._free[count:]
        first, self.top = self.top, self.top + count - len(reused)
        self._cover(self.top)
        return np.concatenate([reused, np.arange(first, self.top)])

    def _cover(self, rows: int) -> None:
        if (more := rows - len(self.owners)) > 0:
            more = max(more, len(self.owners) // 2)
            self.owners, self.is_owned = (
                np.pad(a, (0, more)) for a in (self.owners, self.is_owned)
            )

    def _reserve(self, more: int) -> None:
        if 3 * (self._filled + more) > 2 * len(self.slots):
            old, self.slots = self.slots, _new_slots(self.top + self.waiting + more)
            self._filled = kernels.put(old, self.slots)

    def _forget(self, most: int) -> None:
        """All counts fall alike, so that the rarest ids go (Misra-Gries)."""
        words = self.slots[:, 1]
        places = np.flatnonzero(words < FORGOTTEN)
        counts = -1 - words[places]
        counts = np.maximum(counts - np.partition(counts, -most)[-most], 0)
        words[places], self.waiting = -1 - counts, int(np.count_nonzero(counts))


def _new_slots(entries: int) -> np.ndarray:
    size = max(1 << (5 * entries // 2).bit_length(), _LEAST_SLOTS)
    return memory.allocate([((size, 2), torch.int64)])[0].numpy()

"""The rules of the id maps, as dictionaries and loops."""

from collections import Counter

import mmh3
import torch

import jagrec


def hash_of(raw):
    low, high = mmh3.hash64(raw.to_bytes(8, "little", signed=True) + bytes(8), signed=False)
    return low ^ high


def call(id_map, **features):
    """Each feature is one bag."""
    bags = {
        name: jagrec.JaggedTensor(
            torch.tensor(ids, dtype=torch.int64), lengths=torch.tensor([len(ids)])
        )
        for name, ids in features.items()
    }
    return {name: found.values().tolist() for name, found in id_map(bags).items()}


def evicted(id_map):
    rows = id_map.evict()
    return [] if rows is None else rows.tolist()


class MultiProbe:
    def __init__(self, size, buckets, max_probe, policy, reserved, falls_back):
        self.size, self.buckets, self.max_probe = size // buckets, buckets, max_probe
        self.policy, self.reserved, self.falls_back = policy, reserved, falls_back
        self.rows, self.owners, self.stamps, self.counts = {}, {}, {}, Counter()

    def read(self, raw):
        if raw in self.rows or not self.falls_back:
            return self.rows.get(raw)
        first = raw % self.buckets * self.size
        if self.reserved:
            return first + self.size - self.reserved + hash_of(raw) % self.reserved
        return first + hash_of(raw) % self.size

    def train(self, uses, now):
        """`uses` are (id, ttl). Returns the rows that were taken over."""
        stamps, taken = {}, []
        for raw, ttl in uses:
            stamps[raw] = max(stamps.get(raw, 0), now + ttl)
        for raw in stamps.keys() & self.rows.keys():
            self.stamps[self.rows[raw]] = max(self.stamps[self.rows[raw]], stamps[raw])
        for raw in sorted(stamps.keys() - self.rows.keys()):
            if (row := self._free_row(raw, now)) is not None:
                self.counts["evictions" if row in self.owners else "inserts"] += 1
                self.counts["hits"] -= 1
                if row in self.owners:
                    taken.append(row)
                    del self.rows[self.owners[row]]
                self.rows[raw], self.owners[row], self.stamps[row] = row, raw, stamps[raw]
        self.counts.update("hits" if raw in self.rows else "collisions" for raw, _ in uses)
        return sorted(taken)

    def _free_row(self, raw, now):
        first, span = raw % self.buckets * self.size, self.size - self.reserved
        window = [first + (hash_of(raw) + i) % span for i in range(self.max_probe)]
        empty = [row for row in window if row not in self.owners]
        expired = [row for row in window if self.stamps.get(row, now) < now]
        if self.policy == "ttl":
            return next((row for row in window if row in empty or row in expired), None)
        if self.policy == "lru" and expired and not empty:
            return min(expired, key=self.stamps.get)
        return empty[0] if empty else None


class Sorted:
    """One bucket, whose rows count from 0."""

    def __init__(self, size, interval, score):
        self.size, self.interval, self.score = size, interval, score
        self.rows, self.counts, self.last, self.seen, self.step = {}, {}, {}, [], 0

    def train(self, ids):
        """Returns the rows that were reset."""
        self.step += 1
        self.seen += [(raw, self.step) for raw in ids]
        if self.step % self.interval:
            return []
        self.counts = {raw: self.counts[raw] for raw in self.rows}
        for raw, step in self.seen:
            self.counts[raw], self.last[raw] = self.counts.get(raw, 0) + 1, step
        self.seen = []

        def rank(raw):
            score = self.score(self.counts[raw], self.step - self.last[raw] + 1)
            return -score, (0, 0) if raw in self.rows else (1, -self.counts[raw]), raw

        ranked, room = sorted(self.counts, key=rank), self.size - 1
        vacant = sorted(set(range(room)) - set(self.rows.values()))
        lost = [self.rows.pop(raw) for raw in ranked[room:] if raw in self.rows]
        newcomers = [raw for raw in ranked[:room] if raw not in self.rows]
        lost += vacant[len(vacant) - (len(newcomers) - len(lost)) :]
        self.rows |= dict(zip(newcomers, lost, strict=True))
        return sorted(lost)

    def read(self, raw):
        return self.rows.get(raw, self.size - 1)

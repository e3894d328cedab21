"""Choose a grid for each table and ranks for its shards, so that the slowest rank is fast.

An attempt gives each table its cheapest grid whose shards are small enough, and deals the shards
out, largest first, to the least loaded ranks. Attempts differ in what is small enough, and in how
full a rank may get. The best one that fits wins.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jagrec.planning.candidates import Candidate, list_candidates
from jagrec.planning.costs import Cuts, TableRequirements, Tables, estimate
from jagrec.planning.placement import IN_ONE_HOST, Placement
from jagrec.planning.topology import Topology


class _Attempt(NamedTuple):
    """The limits are shares of a mean rank's time or memory."""

    shard_time: float = math.inf
    shard_memory: float = math.inf
    rank_memory: float = math.inf
    memory_first: bool = False
    replicates: bool = False  # Unless it is asked for. Copies that are each cheap add up.


_ATTEMPTS = [
    *(_Attempt(share) for share in (math.inf, 1, 0.5, 0.25, 0.1)),
    _Attempt(0.25, replicates=True),
    *(_Attempt(share, share, 1 + share) for share in (1, 0.5, 0.25, 0.1)),
    *(_Attempt(shard_memory=share, memory_first=True) for share in (0.5, 0.1, 0.01, 0)),
]
_MEMORY_BREAKS_TIES = 0.02
_FEW_RANKS = 8
_PRICE_OF_CUTS = 0.05  # Of cutting every table over all ranks. A simpler plan surprises less.
_PRICE_OF_UNEVEN_MEMORY = 0.05  # A plan may be this much slower, to halve its fullest rank.


class Search:
    def __init__(
        self,
        demands: Sequence[TableRequirements],
        topology: Topology,
        batch_size: int,
        reserved: float,
    ) -> None:
        """`reserved` bytes of every rank are not for the tables."""
        self._hosts, self._room = topology.hosts, topology.capacity - reserved
        by_table = [list_candidates(demand, self._hosts) for demand in demands]
        self._candidates = [candidate for found in by_table for candidate in found]
        counts = np.array([len(found) for found in by_table])
        self._table, self._firsts = (
            np.repeat(np.arange(len(counts)), counts),
            counts.cumsum() - counts,
        )
        self._barred = np.zeros((len(demands), self._hosts.ranks))
        for barred, demand in zip(self._barred, demands, strict=True):
            if demand.constraints.ranks is not None:
                barred[np.setdiff1d(range(self._hosts.ranks), demand.constraints.ranks)] = math.inf

        numbers = np.array([d.numbers(topology.compute_device) for d in demands], float)
        tables = Tables(*numbers[self._table].T)
        shapes = [(*c[1:], c.kind == "data_parallel", 0) for c in self._candidates]
        cuts = Cuts(*np.array(shapes, float).T)
        cost = estimate(tables, cuts, topology, batch_size)
        self._is_replicated = cuts.is_replicated
        copies = np.where(cuts.is_replicated, self._hosts.ranks, 1)
        share = np.ceil(tables.rows / cuts.strips) * np.ceil(tables.dim / cuts.blocks)
        share /= tables.rows * tables.dim * copies
        memory = cost.weights + cost.state + cost.shards_buffers
        self._shard_ms, self._shard_bytes = share * cost.shards_ms, share * memory
        self._shared_ms, self._shared_bytes = cost.everywhere_ms, cost.everywhere_buffers
        self._mean_ms = cost.shards_ms / self._hosts.ranks + cost.everywhere_ms
        self._unit_ms = max(self._least(self._mean_ms).sum(), 1e-9)
        self._unit_bytes = self._least(memory).sum() / self._hosts.ranks

    def best(self) -> list[Placement]:
        """If no attempt fits, the one that comes closest."""
        tried = {}
        for attempt in _ATTEMPTS:
            chosen = self._choose(attempt)
            key = (chosen.tobytes(), attempt.rank_memory, attempt.memory_first)
            if key not in tried:
                tried[key] = (*self._deal(chosen, attempt), chosen)
        _, ranks, chosen = min(tried.values(), key=lambda found: found[0])
        pairs = zip((self._candidates[c] for c in chosen), ranks, strict=True)
        return [_placement(*pair) for pair in pairs]

    def _least(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self._firsts)

    def _choose(self, attempt: _Attempt) -> np.ndarray:
        """Each table's cheapest candidate among those that exceed the limits least."""
        room = self._room - self._least(self._shared_bytes).sum()
        most_bytes = max(min(attempt.shard_memory * self._unit_bytes, room), 1)
        too_large = np.maximum(self._shard_bytes / most_bytes, 1)
        too_slow = np.maximum(self._shard_ms / (attempt.shard_time * self._unit_ms), 1)
        avoided = self._is_replicated * (not attempt.replicates)
        return np.lexsort((self._mean_ms, too_slow, too_large, avoided, self._table))[self._firsts]

    def _deal(
        self, chosen: np.ndarray, attempt: _Attempt
    ) -> tuple[tuple[float, float], list[np.ndarray]]:
        """The bytes by which a rank overflows, and the plan's price; and each table's ranks."""
        ms = np.full(self._hosts.ranks, self._shared_ms[chosen].sum())
        memory = np.full(self._hosts.ranks, self._shared_bytes[chosen].sum())
        room = min(self._room, memory[0] + attempt.rank_memory * self._unit_bytes)
        shard_ms, shard_bytes = self._shard_ms[chosen], self._shard_bytes[chosen]
        times, spaces = shard_ms / self._unit_ms, shard_bytes / self._unit_bytes
        sizes = spaces if attempt.memory_first else times + _MEMORY_BREAKS_TIES * spaces
        largest = sizes if attempt.rank_memory == math.inf else np.maximum(times, spaces)
        load, dealt = np.zeros(self._hosts.ranks), [np.empty(0)] * len(chosen)
        # Tables that have hardly a choice of ranks go first.
        choices = (self._barred == 0).sum(1)
        choices[choices > min(_FEW_RANKS, self._hosts.ranks - 1)] = self._hosts.ranks
        for t in np.lexsort((-largest, choices)).tolist():
            overflow = np.maximum(memory + (shard_bytes[t] - room), 0)
            ranks = self._pick(self._candidates[chosen[t]], load + self._barred[t] + overflow)
            shards = np.bincount(ranks, minlength=self._hosts.ranks)
            load += shards * sizes[t]
            ms += shards * shard_ms[t]
            memory += shards * shard_bytes[t]
            dealt[t] = ranks
        price = ms.max() * (
            1 + _PRICE_OF_UNEVEN_MEMORY * math.log2(memory.max() / self._unit_bytes)
        )
        price *= 1 + _PRICE_OF_CUTS * sum(map(len, dealt)) / (len(dealt) * self._hosts.ranks)
        return (max(memory.max() - self._room, 0), price), dealt

    def _pick(self, candidate: Candidate, load: np.ndarray) -> np.ndarray:
        """The rank of each shard, row by row. A barred rank has an infinite load."""
        kind, strips, blocks, sums_a_bag = candidate
        if kind == "table_wise":
            return load.argmin(0, keepdims=True)
        if kind == "data_parallel":
            return np.arange(len(load))
        per_host = self._hosts.per_host
        by_host = load.reshape(-1, per_host)
        if kind == "row_wise" and len(by_host) > 1:  # It was costed as spread over this many hosts.
            hosts = _least_loaded(by_host.min(1), sums_a_bag)
            load = load.copy()
            load[hosts * per_host + by_host.argmin(1)[hosts]] = -1
        if kind not in (*IN_ONE_HOST, "grid_shard"):
            return _least_loaded(load, strips * blocks)
        wanted = strips if kind == "grid_shard" else strips * blocks
        most_allowed = int(np.isfinite(by_host).sum(1).max())
        busiest = np.sort(by_host, axis=1)[:, min(wanted, most_allowed) - 1]
        hosts = _least_loaded(busiest, blocks if kind == "grid_shard" else 1)
        return np.stack(
            [h * per_host + _least_loaded(by_host[h], wanted) for h in hosts], 1
        ).ravel()


def _least_loaded(load: np.ndarray, count: int) -> np.ndarray:
    """In ascending order. If too few are allowed, they take turns."""
    allowed = load.argsort(kind="stable")[: np.isfinite(load).sum()]
    return np.sort(allowed[:count] if count <= len(allowed) else np.resize(allowed, count))


def _placement(candidate: Candidate, ranks: np.ndarray) -> Placement:
    blocks = candidate.blocks if candidate.kind == "grid_shard" else None
    return Placement(candidate.kind, ranks.tolist(), column_blocks=blocks)

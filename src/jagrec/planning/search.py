"""Choose a grid for each table and ranks for its shards, so that the slowest rank is fast.

An attempt gives each table its cheapest grid whose shards are small enough, and assigns the shards,
largest first, to the least loaded ranks. Attempts differ in what is small enough, and in how
full a rank may get. The best one that fits wins.
"""

import math
from typing import NamedTuple

import numpy as np

from jagrec.planning.candidates import Candidate, list_candidates
from jagrec.planning.costs import GridSizes, Problem, TableSizes, estimate
from jagrec.planning.grids import RETURNS
from jagrec.planning.placement import Placement
from jagrec.planning.strategies import STRATEGIES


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
    """Searches for the best plan. Its arrays have an entry for each candidate of each table."""

    def __init__(self, problem: Problem) -> None:
        requirements, topology = problem.requirements, problem.topology
        self._hosts, self._room = topology.hosts, topology.capacity - problem.reserved
        by_table = [list_candidates(required, self._hosts) for required in requirements]
        self._candidates = [candidate for found in by_table for candidate in found]
        counts = np.array([len(found) for found in by_table])
        self._table = np.repeat(np.arange(len(counts)), counts)  # Of each candidate.
        self._firsts = counts.cumsum() - counts
        self._forbidden = np.zeros((len(requirements), self._hosts.ranks))
        for forbidden, required in zip(self._forbidden, requirements, strict=True):
            if (allowed := required.constraints.ranks) is not None:
                forbidden[np.setdiff1d(range(self._hosts.ranks), allowed)] = math.inf

        sizes = np.array([r.sizes(topology.compute_device) for r in requirements], float)
        tables = TableSizes(*sizes[self._table].T)
        grid = GridSizes(*np.array(list(map(self._sizes_of, self._candidates)), float).T)
        cost = estimate(tables, grid, topology, problem.batch_size)
        self._is_replicated = grid.is_replicated
        copies = np.where(grid.is_replicated, self._hosts.ranks, 1)
        share = np.ceil(tables.rows / grid.row_shards) * np.ceil(tables.dim / grid.column_shards)
        share /= tables.rows * tables.dim * copies
        memory = cost.weights + cost.state + cost.shards_buffers
        self._shard_ms, self._shard_bytes = share * cost.shards_ms, share * memory
        self._shared_ms, self._shared_bytes = cost.everywhere_ms, cost.everywhere_buffers
        self._mean_ms = cost.shards_ms / self._hosts.ranks + cost.everywhere_ms
        self._unit_ms = max(self._least(self._mean_ms).sum(), 1e-9)
        self._unit_bytes = self._least(memory).sum() / self._hosts.ranks

    def best(self) -> list[Placement]:
        """The best placements; or, if no attempt fits, those that come closest."""
        tried = {}
        for attempt in _ATTEMPTS:
            chosen = self._choose(attempt)
            key = (chosen.tobytes(), attempt.rank_memory, attempt.memory_first)
            if key not in tried:
                tried[key] = (*self._assign_ranks(chosen, attempt), chosen)
        _, ranks, chosen = min(tried.values(), key=lambda found: found[0])
        pairs = zip((self._candidates[c] for c in chosen), ranks, strict=True)
        return [_placement(*pair) for pair in pairs]

    def _sizes_of(self, candidate: Candidate) -> GridSizes:
        row_shards, column_shards, hosts = candidate.shape
        sums = row_shards if self._hosts.per_host == self._hosts.ranks else hosts
        is_replicated = STRATEGIES[candidate.kind].is_replicated
        return GridSizes(row_shards, column_shards, sums, is_replicated, RETURNS.index("auto"))

    def _least(self, values: np.ndarray) -> np.ndarray:
        """For each table, the least over its candidates."""
        return np.minimum.reduceat(values, self._firsts)

    def _choose(self, attempt: _Attempt) -> np.ndarray:
        """Each table's cheapest candidate among those that exceed the limits least."""
        room = self._room - self._least(self._shared_bytes).sum()
        most_bytes = max(min(attempt.shard_memory * self._unit_bytes, room), 1)
        too_large = np.maximum(self._shard_bytes / most_bytes, 1)
        too_slow = np.maximum(self._shard_ms / (attempt.shard_time * self._unit_ms), 1)
        avoided = self._is_replicated * (not attempt.replicates)
        return np.lexsort((self._mean_ms, too_slow, too_large, avoided, self._table))[self._firsts]

    def _assign_ranks(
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
        load, assigned = np.zeros(self._hosts.ranks), [np.empty(0)] * len(chosen)
        # Tables that have hardly a choice of ranks go first.
        choices = (self._forbidden == 0).sum(1)
        choices[choices > min(_FEW_RANKS, self._hosts.ranks - 1)] = self._hosts.ranks
        for t in np.lexsort((-largest, choices)).tolist():
            overflow = np.maximum(memory + (shard_bytes[t] - room), 0)
            kind, shape = self._candidates[chosen[t]]
            by_host = (load + self._forbidden[t] + overflow).reshape(-1, self._hosts.per_host)
            ranks = STRATEGIES[kind].pick(shape, by_host)
            shards = np.bincount(ranks, minlength=self._hosts.ranks)
            load += shards * sizes[t]
            ms += shards * shard_ms[t]
            memory += shards * shard_bytes[t]
            assigned[t] = ranks
        unevenness = math.log2(memory.max() / self._unit_bytes)
        price = ms.max() * (1 + _PRICE_OF_UNEVEN_MEMORY * unevenness)
        price *= 1 + _PRICE_OF_CUTS * sum(map(len, assigned)) / (len(assigned) * self._hosts.ranks)
        return (max(memory.max() - self._room, 0), price), assigned


def _placement(candidate: Candidate, ranks: np.ndarray) -> Placement:
    blocks = candidate.shape.column_shards if STRATEGIES[candidate.kind].states_blocks else None
    return Placement(candidate.kind.value, ranks.tolist(), column_blocks=blocks)

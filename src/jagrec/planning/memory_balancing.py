"""The last resort when memory is tight: swap whole tables, and cut others to fill what is left."""

from collections.abc import Sequence

import numpy as np

from jagrec.planning.costs import Problem
from jagrec.planning.placement import Placement

_MOST_SWAPS = 1000


def balance_memory(problem: Problem, closest: Sequence[Placement]) -> list[Placement]:
    """A plan whose fullest rank is as empty as it can be made, whatever that costs in time."""
    requirements, size = problem.requirements, problem.topology.world_size
    placements = list(closest)
    allowed = [list(required.constraints.ranks or range(size)) for required in requirements]
    kinds = [required.constraints.sharding_types or ["row_wise"] for required in requirements]
    cuttable = sorted(
        (t for t in range(len(requirements)) if "row_wise" in kinds[t]),
        key=lambda t: len(allowed[t]),
    )
    for t in cuttable:
        placements[t] = Placement("row_wise", allowed[t])
    loads = problem.loads(placements)
    in_shards = loads.memory() - loads.shared_buffers
    sizes = in_shards.sum(1)
    memory = np.delete(in_shards, cuttable, axis=0).sum(0)

    whole = [t for t, placement in enumerate(placements) if placement.sharding_type == "table_wise"]
    if whole:
        may_hold = np.array([np.isin(range(size), allowed[t]) for t in whole])
        ranks = _swap(sizes[whole], in_shards[whole].argmax(1), may_hold, memory)
        for t, rank in zip(whole, ranks.tolist(), strict=True):
            placements[t] = Placement("table_wise", [rank])
    for t in cuttable:
        rows, ranks = requirements[t].table.num_embeddings, np.array(allowed[t])
        shares = _water_fill(memory[ranks], sizes[t])
        counts = np.diff((shares.cumsum() / shares.sum() * rows).round().astype(int), prepend=0)
        memory[ranks] += counts * (sizes[t] / rows)
        cuts = [0, *counts[counts > 0].cumsum().tolist()]
        placements[t] = Placement("row_wise", ranks[counts > 0].tolist(), row_cuts=cuts)
    return placements


def _swap(
    sizes: np.ndarray, ranks: np.ndarray, may_hold: np.ndarray, memory: np.ndarray
) -> np.ndarray:
    """Move a table off the fullest rank, or trade it for a smaller one, as long as that helps."""
    # A move is a trade for an empty table, of which each rank has one that may go anywhere.
    count, everyone = len(sizes), np.arange(len(memory))
    sizes, ranks = np.append(sizes, 0 * everyone), np.append(ranks, everyone)
    may_hold = np.vstack([may_hold, np.ones((len(memory), len(memory)), bool)])
    for _ in range(_MOST_SWAPS):
        fullest = memory.argmax()
        here = np.flatnonzero(ranks[:count] == fullest)
        moved = sizes[here, None] - sizes
        gain = np.minimum(moved, memory[fullest] - memory[ranks] - moved)
        gain *= may_hold[here][:, ranks] & may_hold[:, fullest]
        if gain.max(initial=0) < 1:
            break
        i, other = np.unravel_index(gain.argmax(), gain.shape)
        memory[[fullest, ranks[other]]] += -moved[i, other], moved[i, other]
        ranks[here[i]], ranks[other] = ranks[other], fullest if other < count else ranks[other]
    return ranks[:count]


def _water_fill(levels: np.ndarray, amount: float) -> np.ndarray:
    """Divide `amount` so that the lowest levels rise to one level. Returns what each gets."""
    reachable = (np.sort(levels).cumsum() + amount) / np.arange(1, len(levels) + 1)
    return np.maximum(reachable.min() - levels, 0)

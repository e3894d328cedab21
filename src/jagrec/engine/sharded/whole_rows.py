"""Statistics of whole rows, for formulas that need them, in cells that have only some columns.

The update runs twice. The first time it only measures, and writes each touched row's share of the
statistics. Peers add those up, and the second time the update reads them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.engine.layouts import id_counts, select
from jagrec.engine.ranks import Ranks
from jagrec.engine.runs import repeat, starts_of, take_runs, totals_by
from jagrec.kernels.interface import ROW_STATISTICS, TABLE, Backend, Route, Rule, Table
from jagrec.planning.grids import Grid
from jagrec.tables.offload.staging import over_any
from jagrec.tables.weights import allocate


class Peers(NamedTuple):
    """An entry for each pair of a cell of mine and a cell of the same rows, itself included."""

    cell: np.ndarray
    rank: np.ndarray
    block: np.ndarray  # the other cell's
    sending_order: np.ndarray
    receiving_order: np.ndarray


def find_peers(grids: Sequence[Grid], ranks: Ranks) -> Peers:
    pairs, cell = [], 0
    for t, grid in enumerate(grids):
        for i, j, owner in grid.cells(ranks.size):
            if owner == ranks.rank:
                row = () if grid.replicated else grid.ranks[i]
                pairs += [(cell, peer, t, i, j, k) for k, peer in enumerate(row)]
                cell += 1
    cells, peers, table, strip, mine, theirs = np.array(pairs, np.int64).reshape(-1, 6).T
    return Peers(
        cells,
        peers,
        theirs,
        sending_order=np.lexsort((theirs, mine, strip, table, peers)),
        receiving_order=np.lexsort((mine, theirs, strip, table, peers)),
    )


class WholeRows:
    """`cells` are those that it was given, with room for statistics where they need it."""

    def __init__(self, cells: list[Table], backend: Backend, like: Tensor, count: int) -> None:
        """`count` is the most statistics that any of the collection's formulas reads."""
        is_cut = [c.weight.size(1) < c.whole_dim and c.formula in ROW_STATISTICS for c in cells]
        self._is_cut = np.array(is_cut, bool)
        heights = np.array([len(cell.weight) for cell in cells], np.int64) * self._is_cut
        self._bases = starts_of(heights)
        (self._room,) = allocate([((int(heights.sum()) + 1, count), backend.dtype)], like.device)
        self.cells = [
            cell._replace(statistics=self._room[base : base + height]) if height else cell
            for cell, base, height in zip(cells, self._bases, heights, strict=True)
        ]
        self._measuring = over_any(
            backend,
            [
                c._replace(formula=None) if c.statistics is None else c._replace(only_measures=True)
                for c in self.cells
            ],
        )

    def measure(
        self,
        ranks: Ranks,
        peers: Peers,
        route: Route,
        gradients: Tensor,
        rules: Sequence[Rule],
        steps: Tensor,
    ) -> None:
        """Peers got the same ids in the same order, so they send statistics for each, and no id."""
        route = select(route, np.flatnonzero(self._is_cut[route.lookups.numpy()[:, TABLE]]))
        cells, ids = route.lookups.numpy()[:, TABLE], id_counts(route)
        if len(cells):
            self._measuring.update(route, gradients, rules, steps)
        rows = repeat(self._bases[cells], ids, gradients.device).add_(route.rows)
        counts = totals_by(cells, ids, len(self.cells))
        whole = _add_over_peers(ranks, peers, self._room.index_select(0, rows), counts)
        self._room.index_copy_(0, rows, whole)


def _add_over_peers(ranks: Ranks, peers: Peers, partial: Tensor, counts: np.ndarray) -> Tensor:
    """All add in the order of the columns, so that their copies of per-row state stay equal."""
    firsts, sizes = starts_of(counts)[peers.cell], counts[peers.cell]
    outgoing = take_runs(partial, firsts[peers.sending_order], sizes[peers.sending_order])
    by_rank = totals_by(peers.rank, sizes, ranks.size)
    arrived = outgoing.new_zeros(len(outgoing) + counts.max(initial=0), outgoing.size(1))
    ranks.exchange("statistics", outgoing, by_rank, arrived[: len(outgoing)], by_rank)
    # A cell with fewer peers than others takes the zeros at the end.
    starts = np.full((peers.block.max(initial=0) + 1, len(counts)), len(outgoing))
    order = peers.receiving_order
    starts[peers.block[order], peers.cell[order]] = starts_of(sizes[order])
    whole = torch.zeros_like(partial)
    for of_one_block in starts:
        whole += take_runs(arrived, of_one_block, counts)
    return whole

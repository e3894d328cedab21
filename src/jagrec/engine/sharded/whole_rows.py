"""Update cells that hold only some columns by a formula that needs statistics of whole rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.engine.layouts import id_counts, make_route, place, select
from jagrec.engine.ranks import Ranks
from jagrec.engine.runs import repeat, starts_of, take_runs, totals_by
from jagrec.engine.sharded.sums import add_runs, over_buffer, transpose
from jagrec.kernels.interface import STATISTICS, TABLE, Route, Rule
from jagrec.kernels.reference.formulas import sum_squares
from jagrec.planning.grids import Grid
from jagrec.tables.store import Cells


class Peers(NamedTuple):
    """An entry for each pair of a cell of mine and a cell of the same rows, itself included."""

    cell: np.ndarray
    rank: np.ndarray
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
        sending_order=np.lexsort((theirs, mine, strip, table, peers)),
        receiving_order=np.lexsort((mine, theirs, strip, table, peers)),
    )


def update_with_whole_rows(
    ranks: Ranks,
    peers: Peers,
    whole_dims: np.ndarray,
    cells: Cells,
    route: Route,
    gradients: Tensor,
    rules: Sequence[Rule],
    steps: Tensor,
) -> Route:
    """Update the cells that are given statistics. Returns the route of the other cells.

    Peers got the same ids, so each knows how many statistics the others send, and their order.
    """
    device, tables = gradients.device, cells.tables
    heights, widths = np.array([t.weight.shape for t in tables], np.int64).reshape(-1, 2).T
    is_given = np.array([table.is_given_statistics for table in tables], bool)
    is_chosen = is_given[route.lookups.numpy()[:, TABLE]]
    chosen = select(route, np.flatnonzero(is_chosen))
    bases = starts_of(heights)
    keys = repeat(bases[chosen.lookups.numpy()[:, TABLE]], id_counts(chosen), device)
    uses = cells.backend.group(keys.add_(chosen.rows), int(heights.sum()))
    edges = torch.as_tensor(np.append(bases, heights.sum()), device=device)
    counts = np.diff(torch.searchsorted(uses.distinct, edges).cpu().numpy())
    rows = uses.distinct - repeat(bases, counts, device)

    # Each distinct row's summed gradient, with room for its statistics right after it.
    strides = widths + STATISTICS
    starts, kinds = starts_of(counts * strides), np.unique(widths)
    summed = cells.backend.empty((int(counts @ strides),))
    summing = place(
        transpose(chosen, uses, counts, None), kinds.searchsorted(widths), starts, strides
    )
    over_buffer(cells.backend, gradients, kinds).look_up(summing, summed)

    partial = summed.new_zeros(len(rows), STATISTICS)
    blocks = zip(rows.split(counts.tolist()), partial.split(counts.tolist()), strict=True)
    for c, (mine, statistics) in enumerate(blocks if len(counts) else ()):
        if len(mine):
            gradient = summed[starts[c] :].as_strided((len(mine), widths[c]), (strides[c], 1))
            sum_squares(tables[c], rules[tables[c].rule], int(steps[c]), mine, gradient, statistics)
            statistics /= whole_dims[c]
    arrived, terms = _swap(ranks, peers, partial, counts)
    fan, two = np.bincount(peers.cell, minlength=len(tables)), np.full(len(tables), STATISTICS)
    # Every peer adds in the order of the columns, so that their copies of per-row state stay equal.
    adding = place(add_runs(terms, fan, two, counts, device), 0, starts + widths, strides)
    over_buffer(cells.backend, arrived, np.array([STATISTICS])).look_up(adding, summed)

    if len(rows):
        by_row = place(make_route(counts, rows), np.arange(len(tables)), starts, strides)
        by_row = by_row._replace(lookups=by_row.lookups[torch.from_numpy(counts > 0)])
        cells.backend.update(by_row, summed, rules, steps)
    return route._replace(lookups=route.lookups[torch.from_numpy(~is_chosen)])


def _swap(
    ranks: Ranks, peers: Peers, partial: Tensor, counts: np.ndarray
) -> tuple[Tensor, np.ndarray]:
    """The peers' statistics, and where in them those of each entry of `peers` start."""
    firsts, sizes = starts_of(counts)[peers.cell], counts[peers.cell]
    sending, receiving = peers.sending_order, peers.receiving_order
    outgoing = take_runs(partial, firsts[sending], sizes[sending])
    incoming, by_rank = torch.empty_like(outgoing), totals_by(peers.rank, sizes, ranks.size)
    ranks.exchange("statistics", outgoing, by_rank, incoming, by_rank)
    starts = np.empty_like(sizes)
    starts[receiving] = starts_of(sizes[receiving]) * STATISTICS
    return incoming, starts

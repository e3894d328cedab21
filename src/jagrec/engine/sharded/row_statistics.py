"""Statistics of whole rows, for optimizers that need them, in shards that have only some columns.

The update runs twice. The first time it only measures, and writes each touched row's share of the
statistics. Peers add those up, and the second time the update reads them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.engine.layouts import id_counts, select
from jagrec.engine.runs import repeat, starts_of, take_runs, totals_by
from jagrec.kernels.interface import TABLE, Backend, Route, Table
from jagrec.kernels.optimizers import Hyperparameters
from jagrec.planning.grids import Grid
from jagrec.tables.offload.staging import over_any
from jagrec.tables.weights import allocate


class Peers(NamedTuple):
    """An entry for each pair of a local shard and any shard of the same rows, itself included."""

    shard: np.ndarray
    rank: np.ndarray
    block: np.ndarray  # the other shard's
    sending_order: np.ndarray
    receiving_order: np.ndarray


def statistics_of(table: Table) -> int:
    """Return how many statistics of whole rows the table's optimizer reads."""
    return table.optimizer.statistics if table.optimizer else 0


def find_peers(grids: Sequence[Grid], comm: Communicator) -> Peers:
    pairs, shard = [], 0
    for t, grid in enumerate(grids):
        for i, j, owner in grid.shards(comm.size):
            if owner == comm.rank:
                row = () if grid.replicated else grid.ranks[i]
                pairs += [(shard, peer, t, i, j, k) for k, peer in enumerate(row)]
                shard += 1
    shards, peers, table, row_block, mine, theirs = np.array(pairs, np.int64).reshape(-1, 6).T
    return Peers(
        shards,
        peers,
        theirs,
        sending_order=np.lexsort((theirs, mine, row_block, table, peers)),
        receiving_order=np.lexsort((mine, theirs, row_block, table, peers)),
    )


class RowStatistics:
    """Computes the statistics. Its `shards` are the given ones, with memory for them."""

    def __init__(self, shards: list[Table], backend: Backend, like: Tensor, count: int) -> None:
        """`count` is the most statistics that any of the collection's optimizers reads."""
        is_cut = [s.weight.size(1) < s.whole_dim and statistics_of(s) > 0 for s in shards]
        self._is_cut = np.array(is_cut, bool)
        heights = np.array([len(shard.weight) for shard in shards], np.int64) * self._is_cut
        self._bases = starts_of(heights)
        (self._statistics,) = allocate(
            [((int(heights.sum()) + 1, count), backend.dtype)], like.device
        )
        self.shards = [
            shard._replace(statistics=self._statistics[base : base + height]) if height else shard
            for shard, base, height in zip(shards, self._bases, heights, strict=True)
        ]
        self._measuring = over_any(
            backend,
            [
                s._replace(optimizer=None)
                if s.statistics is None
                else s._replace(only_measures=True)
                for s in self.shards
            ],
        )

    def measure(
        self,
        comm: Communicator,
        peers: Peers,
        route: Route,
        gradients: Tensor,
        hyperparameters: Sequence[Hyperparameters],
        steps: Tensor,
    ) -> None:
        """Compute the touched rows' statistics.

        Peers got the same ids in the same order, so they send a statistic for each, and no id.
        """
        route = select(route, np.flatnonzero(self._is_cut[route.lookups.numpy()[:, TABLE]]))
        shards, ids = route.lookups.numpy()[:, TABLE], id_counts(route)
        if len(shards):
            self._measuring.update(route, gradients, hyperparameters, steps)
        rows = repeat(self._bases[shards], ids, gradients.device).add_(route.rows)
        counts = totals_by(shards, ids, len(self.shards))
        statistics = self._statistics.squeeze(1)  # PyTorch indexes a vector many times as fast.
        whole = _add_over_peers(comm, peers, statistics.index_select(0, rows), counts)
        statistics.index_copy_(0, rows, whole)


def _add_over_peers(
    comm: Communicator, peers: Peers, partial: Tensor, counts: np.ndarray
) -> Tensor:
    """Sum the peers' shares in column order, so that their copies of per-row state stay equal."""
    firsts, sizes = starts_of(counts)[peers.shard], counts[peers.shard]
    outgoing = take_runs(partial, firsts[peers.sending_order], sizes[peers.sending_order])
    by_rank = totals_by(peers.rank, sizes, comm.size)
    arrived = outgoing.new_empty(len(outgoing) + counts.max(initial=0), *outgoing.shape[1:])
    arrived[len(outgoing) :] = 0
    comm.all_to_all("statistics", outgoing, by_rank, arrived[: len(outgoing)], by_rank)
    # A shard with fewer peers than others takes the zeros at the end.
    starts = np.full((peers.block.max(initial=0) + 1, len(counts)), len(outgoing))
    order = peers.receiving_order
    starts[peers.block[order], peers.shard[order]] = starts_of(sizes[order])
    return functools.reduce(torch.add, (take_runs(arrived, block, counts) for block in starts))

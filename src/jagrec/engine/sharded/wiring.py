"""What a plan fixes about the exchanges, as arrays that are worked out once.

- A *strip* is a run of a table's rows, between two row cuts.
- A *segment* is the part of a feed's ids that falls into one strip.
- A *block* is the part of a feed's vector that lies between two column cuts.
- A *channel* carries a segment to one shard, and brings back that shard's share of a block.
- A *bundle* is two or more channels of one block whose shards share a host. A source on another
  host gets their partial sums added up by a *relay*: the rank there that has its own local rank.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from jagrec.engine.runs import starts_of
from jagrec.planning.grids import Grid, Hosts
from jagrec.tables.configs import TableConfig


class Wiring:
    def __init__(
        self, configs: Sequence[TableConfig], grids: Sequence[Grid], rank: int, hosts: Hosts
    ) -> None:
        self.rank, self.size = rank, hosts.ranks
        rows = np.array([config.num_embeddings for config in configs])
        table_features = np.array([len(config.feature_names) for config in configs])
        strips = np.array([len(grid.row_cuts) - 1 for grid in grids])
        blocks = np.array([len(grid.column_cuts) - 1 for grid in grids])
        self.tables = SimpleNamespace(
            rows=rows,
            base=starts_of(rows),  # Rows are numbered through all tables.
            first_feature=starts_of(table_features),
            strips=strips,
            first_strip=starts_of(strips),
            blocks=blocks,
            returns=np.array(["rows" if grid.replicated else grid.returns for grid in grids]),
            sums_a_bag=np.array([grid.sums_a_bag(hosts) for grid in grids]),
        )
        self.feature_table = np.repeat(np.arange(len(configs)), table_features)
        self.row_cuts = [np.array(grid.row_cuts) for grid in grids]
        bases = zip(self.tables.base, grids, strict=True)
        self.edges = np.array([*(b + cut for b, g in bases for cut in g.row_cuts[:-1]), rows.sum()])
        self.first_segment = starts_of(strips[self.feature_table])
        self.segment_feature = np.repeat(
            np.arange(len(self.feature_table)), strips[self.feature_table]
        )
        self.first_block = starts_of(blocks[self.feature_table])
        self.blocks = _columns(
            "feature column width",
            [
                (feature, low, high - low)
                for feature, table in enumerate(self.feature_table.tolist())
                for low, high in pairwise(grids[table].column_cuts)
            ],
        )
        self.widths = np.unique(self.blocks.width)
        self._lay_channels(grids, table_features)
        self._find_bundles(hosts.per_host)
        tallest = max(np.diff(self.edges))
        self.has_wide_ids = bool(tallest > np.iinfo(np.int32).max)

    def _lay_channels(self, grids: Sequence[Grid], table_features: np.ndarray) -> None:
        """In the order of their owners, and within one owner in that of its shards."""
        found: list[list[tuple[int, ...]]] = [[] for _ in range(self.size)]
        shards = [0] * self.size
        first_segment, first_block = self.first_segment.tolist(), self.first_block.tolist()
        for table, grid in enumerate(grids):
            first_feature, first_strip = (
                self.tables.first_feature[table],
                self.tables.first_strip[table],
            )
            for i, j, owner in grid.shards(self.size):
                shard, strip = (owner, shards[owner], grid.replicated), int(first_strip) + i
                shards[owner] += 1
                for f in range(first_feature, first_feature + table_features[table]):
                    found[owner].append(
                        (*shard, f, strip, first_segment[f] + i, first_block[f] + j)
                    )
        channels = self.channels = _columns(
            "owner shard is_replica feature strip segment block",
            [c for mine in found for c in mine],
        )
        channels.width = self.blocks.width[channels.block]
        counts = np.array([len(mine) for mine in found])
        channels.place = np.arange(counts.sum()) - starts_of(counts)[channels.owner]
        self.most_channels = int(counts.max())
        self.mine = np.flatnonzero(channels.owner == self.rank)
        self.has_replicas = bool(channels.is_replica.any())
        self.by_block = np.lexsort((channels.strip, channels.block))
        self.by_strip = np.lexsort((channels.block, channels.strip))

    def _find_bundles(self, per_host: int) -> None:
        channels, hosts = self.channels, np.arange(self.size) // per_host
        members: dict[tuple[int, int], list[int]] = defaultdict(list)
        if hosts[-1] > 0:
            for c in np.flatnonzero(channels.is_replica == 0).tolist():
                members[hosts[channels.owner[c]], channels.block[c]].append(c)
        members = {key: found for key, found in members.items() if len(found) > 1}
        bundles = self.bundles = _columns("host block", list(members))
        bundles.feature = self.blocks.feature[bundles.block]
        bundles.width = self.blocks.width[bundles.block]
        bundles.relay = bundles.host * per_host + self.rank % per_host  # Mine, as a source.
        bundles.is_far = bundles.host != hosts[self.rank]
        channels.bundle = np.full(len(channels.owner), -1)
        for number, found in enumerate(members.values()):
            channels.bundle[found] = number
        channels.is_far = hosts[channels.owner] != hosts[self.rank]

        everyone = np.arange(self.size)
        self.is_far = hosts != hosts[self.rank]
        self.relay_here = hosts[self.rank] * per_host + everyone % per_host  # Of each source.
        self.served = np.flatnonzero(self.is_far & (self.relay_here == self.rank))
        self.bundles_here = np.flatnonzero(~bundles.is_far)
        self.bundled_here = np.flatnonzero(~channels.is_far & (channels.bundle >= 0))


def _columns(names: str, rows: Sequence[tuple[int, ...]]) -> SimpleNamespace:
    matrix = np.array(rows, np.int64).reshape(-1, len(names.split()))
    return SimpleNamespace(**dict(zip(names.split(), matrix.T.copy(), strict=True)))

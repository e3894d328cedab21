"""The sharding strategies. Each is only a way to lay ranks out as the grid of a table's shards.

To add one, name it in ShardingType, and give it an entry in STRATEGIES. The engine, the cost
model and checkpoints see nothing but the Grid that results. This module does not import torch.
"""

import enum
import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from jagrec.support.errors import InputError, suggest


class ShardingType(enum.Enum):
    """How a table is cut. The `table_` kinds keep it within one host."""

    DATA_PARALLEL = "data_parallel"
    TABLE_WISE = "table_wise"
    COLUMN_WISE = "column_wise"
    ROW_WISE = "row_wise"
    TABLE_ROW_WISE = "table_row_wise"
    TABLE_COLUMN_WISE = "table_column_wise"
    GRID_SHARD = "grid_shard"


class Shape(NamedTuple):
    """A grid before ranks are chosen for it."""

    row_shards: int = 1
    column_shards: int = 1
    hosts: int = 1  # over which the row shards of one column are spread


class Limits(NamedTuple):
    """What a table and its constraints allow the planner."""

    rows: int
    most_column_shards: int
    on_hosts: list[int]  # how many ranks it may use on each host, most first
    is_named: bool  # whether the constraints name its strategies
    has_min_partition: bool

    def row_shards(self, ranks: int) -> list[int]:
        """The numbers of row shards to try on so many ranks. A named strategy takes them all."""
        most = min(ranks, self.rows)
        return [most] if self.is_named else _doublings(most)

    def column_shards(self, ranks: int) -> list[int]:
        if not self.is_named:
            return _doublings(min(ranks, self.most_column_shards))
        if self.has_min_partition:
            return [self.most_column_shards]
        return _doublings(min(ranks, self.most_column_shards)) or [1]


class Strategy(NamedTuple):
    # From a plan's ranks, the ranks of a host and any column blocks that the plan states, to the
    # rank of each shard: [row shard][column shard].
    arrange: Callable[[list[int], int, int | None], list[list[int]]]
    # For the planner: the shapes to try, and the ranks for one of them, row by row. `pick` gets
    # the load of each rank as [hosts, ranks of a host], which is infinite where it may not go.
    shapes: Callable[[Limits], list[Shape]]
    pick: Callable[[Shape, np.ndarray], np.ndarray]
    scope: Literal["rank", "host", "job"] = "job"  # the most that it covers, and its default
    is_replicated: bool = False
    needs_hosts: bool = False  # whether the planner tries it unasked only on several hosts
    states_blocks: bool = False  # whether the planner has to write column_blocks for `arrange`


def _by_rows(ranks: list[int], _per_host: int, _blocks: int | None) -> list[list[int]]:
    return [[rank] for rank in ranks]


def _by_columns(ranks: list[int], _per_host: int, _blocks: int | None) -> list[list[int]]:
    return [ranks]


def _as_grid(ranks: list[int], per_host: int, blocks: int | None) -> list[list[int]]:
    """Unless the blocks are stated, each host has one, and cuts it by rows."""
    if blocks is None:
        by_host = [list(run) for _, run in itertools.groupby(ranks, lambda r: r // per_host)]
        if len({len(run) for run in by_host}) > 1:
            raise InputError(f"ranks {ranks} are not equally many on each of their hosts.")
        return [list(row) for row in zip(*by_host, strict=True)]
    if len(ranks) % blocks:
        raise InputError(f"ranks {ranks} do not make a grid_shard of {blocks} column blocks.")
    return [ranks[first : first + blocks] for first in range(0, len(ranks), blocks)]


def _row_shapes(limits: Limits) -> list[Shape]:
    hosts = len(limits.on_hosts)
    return [Shape(n, 1, min(n, hosts)) for n in limits.row_shards(sum(limits.on_hosts))]


def _grid_shapes(limits: Limits) -> list[Shape]:
    shapes = []
    for blocks in limits.column_shards(len(limits.on_hosts)):
        on_smallest_host = limits.on_hosts[:blocks][-1]
        shapes.append(Shape(min(on_smallest_host, limits.rows), blocks))
    return shapes


def _pick_anywhere(shape: Shape, load: np.ndarray) -> np.ndarray:
    return _least_loaded(load.ravel(), shape.row_shards * shape.column_shards)


def _pick_across_hosts(shape: Shape, load: np.ndarray) -> np.ndarray:
    """At least one rank on each of as many hosts as the shape was costed for."""
    if len(load) > 1:
        hosts, load = _least_loaded(load.min(1), shape.hosts), load.copy()
        load[hosts, load.argmin(1)[hosts]] = -1
    return _pick_anywhere(shape, load)


def _pick_on_hosts(load: np.ndarray, hosts: int, ranks: int) -> np.ndarray:
    """So many ranks on each of so many hosts, with the hosts taking turns."""
    most_allowed = int(np.isfinite(load).sum(1).max())
    busiest = np.sort(load, axis=1)[:, min(ranks, most_allowed) - 1]
    chosen = [
        h * load.shape[1] + _least_loaded(load[h], ranks) for h in _least_loaded(busiest, hosts)
    ]
    return np.stack(chosen, 1).ravel()


# Of two that cost the same, the planner takes the earlier.
STRATEGIES = {
    ShardingType.TABLE_WISE: Strategy(
        _by_rows,
        shapes=lambda _: [Shape()],
        pick=lambda _, load: load.ravel().argmin(0, keepdims=True),
        scope="rank",
    ),
    ShardingType.DATA_PARALLEL: Strategy(
        lambda *_: [],
        shapes=lambda _: [Shape()],
        pick=lambda _, load: np.arange(load.size),
        is_replicated=True,
    ),
    ShardingType.TABLE_ROW_WISE: Strategy(
        _by_rows,
        shapes=lambda limits: [Shape(n) for n in limits.row_shards(limits.on_hosts[0])],
        pick=lambda shape, load: _pick_on_hosts(load, 1, shape.row_shards),
        scope="host",
        needs_hosts=True,
    ),
    ShardingType.ROW_WISE: Strategy(_by_rows, _row_shapes, _pick_across_hosts),
    ShardingType.COLUMN_WISE: Strategy(
        _by_columns,
        shapes=lambda limits: [Shape(1, n) for n in limits.column_shards(sum(limits.on_hosts))],
        pick=_pick_anywhere,
    ),
    ShardingType.TABLE_COLUMN_WISE: Strategy(
        _by_columns,
        shapes=lambda limits: [Shape(1, n) for n in limits.column_shards(limits.on_hosts[0])],
        pick=lambda shape, load: _pick_on_hosts(load, 1, shape.column_shards),
        scope="host",
        needs_hosts=True,
    ),
    ShardingType.GRID_SHARD: Strategy(
        _as_grid,
        shapes=_grid_shapes,
        pick=lambda shape, load: _pick_on_hosts(load, shape.column_shards, shape.row_shards),
        needs_hosts=True,
        states_blocks=True,
    ),
}


def sharding_type_named(kind: object) -> str:
    """The name of a ShardingType, given either."""
    name = kind.value if isinstance(kind, ShardingType) else kind
    names = [known.value for known in ShardingType]
    if not isinstance(name, str) or name not in names:
        raise InputError(f"there is no sharding type {name!r}. {suggest(str(name), names)}")
    return name


def _doublings(most: int) -> list[int]:
    """2, 4, 8 and so on, and `most` itself."""
    return sorted({min(2**n, most) for n in range(1, most.bit_length() + 1)} - {1})


def _least_loaded(load: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` least, ascending. If too few are finite, they take turns."""
    allowed = load.argsort(kind="stable")[: np.isfinite(load).sum()]
    return np.sort(allowed[:count] if count <= len(allowed) else np.resize(allowed, count))

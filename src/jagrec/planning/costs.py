"""The one function that says what a grid costs in time and memory, and its sum over a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jagrec.kernels.optimizers import OptimizerKind
from jagrec.planning.grids import RETURNS
from jagrec.planning.placement import Placement
from jagrec.planning.topology import ParameterConstraints, Topology
from jagrec.support.errors import InputError
from jagrec.tables.configs import TORCH_DTYPES, EmbeddingConfig, TableConfig, stored_width
from jagrec.tables.offload.config import StorageConfig

# Work that is no plain copy, as the bytes of memory traffic that take as long.
_BYTES_TO_HANDLE_AN_ID = 200
_BYTES_TO_SORT_AN_ID = 400
_BYTES_TO_HANDLE_A_CHANNEL = 2000
_CACHED = 0.3  # What a row costs once it has been read in this step.
_SKEW = 1.15  # Real ids are not uniform, so one strip of a table is busier than the others.
_INDEX_BYTES = 64  # Memory for an id's copies and the kernels' scratch.
_BYTES_TO_FIND_A_ROW, _BYTES_TO_TRACK_A_SLOT = 4, 24  # Of an offloaded table, on the host.


@dataclass(frozen=True)
class TableRequirements:
    """A table, and how it will be used."""

    path: str  # of its collection
    table: TableConfig
    formula: OptimizerKind | None  # None if it is frozen
    constraints: ParameterConstraints
    storage: StorageConfig = field(default_factory=StorageConfig)
    is_placed_by_planner: bool = False

    def __post_init__(self) -> None:
        factors, features = self.constraints.pooling_factors, self.table.feature_names
        if len(factors) not in (1, len(features)):
            raise InputError(
                f"table '{self.table.name}' has {len(features)} features, and {len(factors)} "
                "pooling_factors. Give one for each, or one for all."
            )

    def numbers(self, device: str) -> tuple[float, ...]:
        """The fields of Tables."""
        table, factors = self.table, self.constraints.pooling_factors
        table_features = len(table.feature_names)
        slots = self.formula.state if self.formula else ()
        return (
            table.num_embeddings,
            table.embedding_dim,
            TORCH_DTYPES[table.data_type].itemsize * stored_width(table) / table.embedding_dim,
            4 * sum(not slot.per_row for slot in slots),
            4 * sum(slot.per_row for slot in slots),
            table_features,
            sum(factors) * table_features / len(factors),
            isinstance(table, EmbeddingConfig),
            self.formula is not None,
            4 * self.formula.statistics if self.formula else 0,
            self.storage.is_offloaded(device),
            self.storage.cached_share(),
        )


class Tables(NamedTuple):
    """Each field is an array, with an entry for each grid to be costed."""

    rows: Any
    dim: Any
    value_bytes: Any
    state_bytes_a_value: Any
    state_bytes_a_row: Any
    table_features: Any
    ids_a_sample: Any
    is_sequence: Any
    trains: Any
    statistics_bytes_a_row: Any
    is_offloaded: Any
    cached_share: Any

    def bytes_a_row(self) -> Any:
        return self.dim * (self.value_bytes + self.state_bytes_a_value) + self.state_bytes_a_row


class Cuts(NamedTuple):
    strips: Any
    blocks: Any
    sums_a_bag: Any
    is_replicated: Any
    returns: Any  # as its position in RETURNS


class Cost(NamedTuple):
    """`shards` are shared out among a table's shards, and `everywhere` falls on every rank."""

    shards_ms: Any
    everywhere_ms: Any
    weights: Any  # bytes, like the rest
    state: Any
    shards_buffers: Any
    everywhere_buffers: Any
    backing: Any  # bytes outside of a rank's memory


def estimate(tables: Tables, cuts: Cuts, topology: Topology, batch_size: int) -> Cost:
    """For one training step with `batch_size` samples a rank, and ids that are uniform.

    A replicated table counts as a shard on each rank, and so has all copies in its totals.
    """
    ranks, per_host = topology.hosts
    copies = np.where(cuts.is_replicated, ranks, 1)
    row, vector = tables.dim * tables.value_bytes, 4 * tables.dim
    statistics = tables.statistics_bytes_a_row * (cuts.blocks > 1)
    state = tables.dim * tables.state_bytes_a_value + cuts.blocks * (
        tables.state_bytes_a_row + statistics
    )

    # What one source asks for, and gets back.
    ids, bags = batch_size * tables.ids_a_sample, batch_size * tables.table_features
    rows_are_fewer = np.minimum(ids, tables.rows) <= bags * cuts.sums_a_bag
    by_rows = np.where(cuts.returns == 0, rows_are_fewer, cuts.returns == RETURNS.index("rows"))
    by_rows = by_rows | (tables.is_sequence + cuts.is_replicated > 0)
    asked = np.where(by_rows, _distinct(ids, tables.rows), ids)
    vectors = np.where(by_rows, asked, bags * cuts.strips)
    far_vectors = np.where(by_rows, asked, bags * cuts.sums_a_bag)

    # Each way, a byte on a link is charged half to either end.
    ways = np.where(cuts.is_replicated, tables.trains * ranks, 1 + tables.trains)
    relayed = np.where(far_vectors < vectors, (ranks - per_host) * (1 - 1 / per_host), 0)
    near = (vectors * (per_host - 1 + relayed)) / topology.intra_host_bw
    link_ms = ways * vector * (near + far_vectors * (ranks - per_host) / topology.inter_host_bw)

    a_byte_ms = (per_host - 1) / topology.intra_host_bw + (
        ranks - per_host
    ) / topology.inter_host_bw
    link_ms += 4 * asked * cuts.blocks * copies * a_byte_ms

    served, touched = ranks * asked, _distinct(ranks * asked, tables.rows)
    reads = touched + _CACHED * (served - touched)
    update = 2 * (touched * (row + state) + _CACHED * (served - touched) * vector)
    update += (statistics > 0) * served * (vector + 2 * cuts.blocks * _BYTES_TO_HANDLE_AN_ID)
    handling = served * cuts.blocks * _BYTES_TO_HANDLE_AN_ID + ranks * vectors * vector
    at_shards = reads * row + handling + tables.trains * copies * (update + handling)

    is_sorted = by_rows | (cuts.strips > 1)
    combining = vectors * vector + by_rows * (ids - asked) * vector * _CACHED
    combining += np.where(by_rows, ids, vectors) * cuts.blocks * _BYTES_TO_HANDLE_AN_ID
    channels = tables.table_features * cuts.strips * cuts.blocks * copies
    outputs = np.where(tables.is_sequence, ids, bags) * vector
    at_source = (1 + tables.trains * copies) * combining + (1 + tables.trains) * outputs
    at_source += is_sorted * ids * _BYTES_TO_SORT_AN_ID + channels * _BYTES_TO_HANDLE_A_CHANNEL

    # An offloaded table holds its cache, which is at least a batch, and an index.
    cached = np.maximum(tables.cached_share * tables.rows, touched) * (tables.cached_share > 0)
    held = np.where(tables.is_offloaded, cached, tables.rows)
    index = (
        tables.rows * (_BYTES_TO_FIND_A_ROW + 8 * (cached == 0)) + cached * _BYTES_TO_TRACK_A_SLOT
    )
    index = index * tables.is_offloaded * cuts.blocks * (topology.compute_device == "cpu")
    misses = tables.is_offloaded * touched * (1 - tables.cached_share)
    missing_ms = (1 + tables.trains) * copies * misses * (row + state) / topology.ddr_mem_bw

    bandwidth = topology.ddr_mem_bw if topology.compute_device == "cpu" else topology.hbm_mem_bw
    return Cost(
        shards_ms=(at_shards / bandwidth + link_ms / 2 + missing_ms)
        * np.where(cuts.strips > 1, _SKEW, 1),
        everywhere_ms=at_source / bandwidth + link_ms / 2 / ranks,
        weights=copies * held * row,
        state=copies * (held * state + index),
        shards_buffers=copies * ranks * (2 * vectors * vector + asked * cuts.blocks * _INDEX_BYTES),
        everywhere_buffers=2 * (vectors * vector + outputs) + ids * cuts.blocks * _INDEX_BYTES,
        backing=copies * tables.is_offloaded * tables.rows * (row + state),
    )


class Loads(NamedTuple):
    """Each is [tables, ranks]."""

    ms: np.ndarray
    weights: np.ndarray
    state: np.ndarray
    buffers: np.ndarray
    shared_buffers: np.ndarray  # [tables, 1]: the part of `buffers` that every rank has
    backing: np.ndarray

    def memory(self) -> np.ndarray:
        return self.weights + self.state + self.buffers


def loads_under(
    demands: Sequence[TableRequirements],
    placements: Sequence[Placement],
    topology: Topology,
    batch_size: int,
) -> Loads:
    hosts = topology.hosts
    grids = [p.grid(demand.table, hosts) for demand, p in zip(demands, placements, strict=True)]
    shares = np.zeros((len(grids), hosts.ranks))
    for share, grid in zip(shares, grids, strict=True):
        areas = np.outer(np.diff(grid.row_cuts).astype(float), np.diff(grid.column_cuts))
        np.add.at(share, np.ravel(grid.ranks or range(hosts.ranks)), areas.ravel())
        share /= share.sum()
    cuts = [
        (
            *(len(g.row_cuts) - 1, len(g.column_cuts) - 1),
            *(g.sums_a_bag(hosts), g.replicated, RETURNS.index(g.returns)),
        )
        for g in grids
    ]
    placed = (
        replace(d, storage=p.storage(d.storage)) if p.location else d
        for d, p in zip(demands, placements, strict=True)
    )
    tables = Tables(*np.array([d.numbers(topology.compute_device) for d in placed], float).T)
    cost = estimate(tables, Cuts(*np.array(cuts, float).T), topology, batch_size)
    cost = Cost(*(part[:, None] for part in cost))
    return Loads(
        shares * cost.shards_ms + cost.everywhere_ms,
        shares * cost.weights,
        shares * cost.state,
        shares * cost.shards_buffers + cost.everywhere_buffers,
        cost.everywhere_buffers,
        shares * cost.backing,
    )


def _distinct(ids: Any, rows: Any) -> Any:
    return -rows * np.expm1(-ids / rows)

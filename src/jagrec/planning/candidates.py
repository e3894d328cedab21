"""The grids that a table's constraints allow, before ranks are chosen for their shards."""

import functools
from collections import Counter
from typing import NamedTuple

from jagrec.planning.costs import TableRequirements
from jagrec.planning.grids import Hosts, ShardingType
from jagrec.support.errors import InputError
from jagrec.tables.configs import BITS, TableConfig

_NARROWEST_BLOCK = 32  # Unless it is asked for: two cache lines of float32.


class Candidate(NamedTuple):
    kind: str
    strips: int
    blocks: int
    sums_a_bag: int


def list_candidates(demand: TableRequirements, hosts: Hosts) -> list[Candidate]:
    table, wanted = demand.table, demand.constraints
    ranks = tuple(range(hosts.ranks) if wanted.ranks is None else wanted.ranks)
    if ranks[-1] >= hosts.ranks:
        raise InputError(
            f"table '{table.name}' is constrained to rank {ranks[-1]}, and the last rank is "
            f"{hosts.ranks - 1}."
        )
    kinds = None if wanted.sharding_types is None else tuple(wanted.sharding_types)
    rows = min(table.num_embeddings, hosts.ranks)
    found = _candidates(rows, table.embedding_dim, kinds, wanted.min_partition, ranks, hosts)
    if not found:
        raise InputError(
            f"table '{table.name}' cannot be data_parallel, since it is constrained to the ranks "
            f"{list(ranks)}. Allow it all ranks, or another sharding type."
        )
    if table.data_type in BITS and not (found := [one for one in found if one.blocks == 1]):
        raise column_cuts_error(table)
    return found


def column_cuts_error(table: TableConfig) -> InputError:
    return InputError(
        f"table '{table.name}' is {table.data_type.value}, and a row's codes share one scale, so "
        "it cannot be cut by columns. Use row_wise, table_wise or data_parallel."
    )


@functools.lru_cache(maxsize=1024)
def _candidates(
    rows: int,
    dim: int,
    kinds: tuple[str, ...] | None,
    min_partition: int | None,
    ranks: tuple[int, ...],
    hosts: Hosts,
) -> list[Candidate]:
    on_hosts = sorted(Counter(rank // hosts.per_host for rank in ranks).values(), reverse=True)
    finest = max(dim // (min_partition or (1 if kinds else _NARROWEST_BLOCK)), 1)

    def strips(most: int) -> list[int]:
        return [min(most, rows)] if kinds else _doublings(min(most, rows))

    def blocks(most: int) -> list[int]:
        if kinds and min_partition:
            return [finest]
        return _doublings(min(most, finest)) or [1] * bool(kinds)

    def sums(count: int, spread: int) -> int:
        return count if hosts.per_host == hosts.ranks else min(count, spread)

    several_hosts = len(on_hosts) > 1
    shapes = {
        "table_wise": [(1, 1, 1)],
        "data_parallel": [(1, 1, 1)] * (len(ranks) == hosts.ranks),
        "table_row_wise": [(s, 1, sums(s, 1)) for s in strips(on_hosts[0])],
        "row_wise": [(s, 1, sums(s, len(on_hosts))) for s in strips(len(ranks))],
        "column_wise": [(1, k, 1) for k in blocks(len(ranks))],
        "table_column_wise": [(1, k, 1) for k in blocks(on_hosts[0])],
        "grid_shard": [
            (s, k, sums(s, 1))
            for k in blocks(len(on_hosts))
            for s in [min(on_hosts[min(k, len(on_hosts)) - 1], rows)]
        ],
    }
    within_a_host = ("table_row_wise", "table_column_wise", "grid_shard")
    chosen = kinds or [
        k.value for k in ShardingType if several_hosts or k.value not in within_a_host
    ]
    return [Candidate(kind, *shape) for kind in shapes if kind in chosen for shape in shapes[kind]]


def _doublings(most: int) -> list[int]:
    """2, 4, 8 and so on, and `most` itself."""
    return sorted({min(2**n, most) for n in range(1, most.bit_length() + 1)} - {1})

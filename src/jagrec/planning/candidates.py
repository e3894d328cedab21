"""The grids that a table's constraints allow, before ranks are chosen for their shards."""

import functools
from collections import Counter
from typing import NamedTuple

from jagrec.planning.costs import TableRequirements
from jagrec.planning.grids import Hosts
from jagrec.planning.strategies import STRATEGIES, Limits, Shape, ShardingType
from jagrec.support.errors import InputError
from jagrec.tables.configs import BITS, TableConfig

_NARROWEST_BLOCK = 32  # Unless it is asked for: two cache lines of float32.


class Candidate(NamedTuple):
    kind: ShardingType
    shape: Shape


def list_candidates(required: TableRequirements, hosts: Hosts) -> list[Candidate]:
    table, wanted = required.table, required.constraints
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
    if table.data_type in BITS:
        found = [candidate for candidate in found if candidate.shape.column_shards == 1]
    if not found:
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
    narrowest = min_partition or (1 if kinds else _NARROWEST_BLOCK)
    limits = Limits(rows, max(dim // narrowest, 1), on_hosts, bool(kinds), bool(min_partition))
    found = []
    for kind, strategy in STRATEGIES.items():
        is_wanted = kind.value in kinds if kinds else len(on_hosts) > 1 or not strategy.needs_hosts
        if is_wanted and (len(ranks) == hosts.ranks or not strategy.is_replicated):
            found += [Candidate(kind, shape) for shape in strategy.shapes(limits)]
    return found

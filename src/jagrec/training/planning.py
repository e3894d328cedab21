"""The plans that the `sharding` setting of `train` and `plan` stands for."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jagrec.comm.communicator import Communicator
from jagrec.distributed.planner import EmbeddingShardingPlanner, collections_of
from jagrec.planning import declared
from jagrec.planning.costs import TableRequirements
from jagrec.planning.grids import Hosts, ShardingType
from jagrec.planning.plan import ShardingPlan, grids_under
from jagrec.planning.planner import make_plan
from jagrec.planning.topology import ParameterConstraints, Topology
from jagrec.serving.tabular_model import TabularModel
from jagrec.support.errors import InputError, suggest
from jagrec.support.settings import bytes_in
from jagrec.training.config import TrainConfig

_NAMES = ["auto", *(kind.value for kind in ShardingType)]


def plan_for(
    config: TrainConfig, network: nn.Module, ranks: Communicator, device: torch.device
) -> ShardingPlan:
    """Collective."""
    ((path, tables),) = collections_of(network).items()
    with ranks.together("reading the plan"):
        written = _written_plan(config.sharding, [path])
        if written is not None:
            try:
                hosts = Hosts(ranks.size, written.local_world_size or ranks.per_host)
                grids_under(written, {path: tables.configs}, hosts)
            except InputError as error:
                raise InputError(
                    f"{config.sharding}: {error} Mend it, or pass --sharding auto."
                ) from None
    planner = EmbeddingShardingPlanner(
        batch_size=-(-(config.batch_size or 1) // ranks.size),
        constraints={t.name: ParameterConstraints(_kinds(config.sharding)) for t in tables.configs},
    )
    budget = bytes_in(config.memory_budget) if config.memory_budget else None
    return written or planner._plan_together(network, ranks, device, budget, config.offload_dir)


def plan_tables(
    source: Path | None, topology: Topology, batch_size: int, optimizer: str, sharding: str
) -> tuple[list[TableRequirements], ShardingPlan]:
    defaults = {"optimizer": optimizer, "sharding_types": _kinds(sharding)}
    demands = declared.demands_of(_tables_in(source), str(source or "MLPerf's DLRM"), defaults)
    configs: dict[str, list[Any]] = {}
    for demand in demands:
        configs.setdefault(demand.path, []).append(demand.table)
    written = _written_plan(sharding, configs)
    if written is None:
        return demands, make_plan(demands, topology, batch_size)
    if written.local_world_size not in (None, topology.local_world_size):
        raise InputError(f"{sharding} is for --local-world-size {written.local_world_size}.")
    grids_under(written, configs, topology._hosts())
    return demands, written


def _tables_in(source: Path | None) -> list[Any]:
    if source is not None and not source.is_dir():
        return declared.read_tables(source)
    shapes = [(f"cat_{i}", rows, 128) for i, rows in enumerate(declared.DLRM_ROWS)]
    if source is not None:
        (tables,) = collections_of(TabularModel.load(source).network).values()
        shapes = [(t.name, t.num_embeddings, t.embedding_dim) for t in tables.configs]
    return [{"name": n, "num_embeddings": rows, "embedding_dim": dim} for n, rows, dim in shapes]


def _kinds(sharding: str) -> list[str] | None:
    return [sharding] if sharding in _NAMES[1:] else None


def _written_plan(sharding: str, paths: Collection[str]) -> ShardingPlan | None:
    """For a model of one collection, the file may give that any path."""
    if sharding in _NAMES:
        return None
    if not Path(sharding).exists():
        hint = suggest(sharding, _NAMES)
        raise InputError(f"--sharding {sharding} is no strategy and no file. {hint}")
    plan = ShardingPlan.load(sharding)
    if len(plan.plan) == len(paths) == 1:
        plan.plan = dict(zip(paths, plan.plan.values(), strict=True))
    return plan

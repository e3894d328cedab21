"""The planner, taking sharders and a storage reservation."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from jagrec.compat.sharders import ModuleSharder, assign_sharders
from jagrec.distributed import planner
from jagrec.modules.collection import collections_of
from jagrec.planning.plan import ShardingPlan
from jagrec.planning.strategies import ShardingType
from jagrec.planning.topology import KERNELS, ParameterConstraints, Topology
from jagrec.tables.offload.config import CacheParams


class StorageReservation:
    """The share of each rank's memory that is not for tables."""

    def __init__(self, percentage: float) -> None:
        if not 0 <= percentage < 1:
            raise ValueError(f"percentage is {percentage!r}. Use a share from 0 to below 1.")
        self._percentage = percentage

    def subtracted_from(self, topology: Topology) -> Topology:
        left = copy.copy(topology)
        name = "ddr_cap" if topology.compute_device == "cpu" else "hbm_cap"
        setattr(left, name, int(topology.capacity * (1 - self._percentage)))
        return left


class EmbeddingShardingPlanner(planner.EmbeddingShardingPlanner):
    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        *,
        storage_reservation: StorageReservation | None = None,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        debug: bool = True,
    ) -> None:
        """`debug` chooses how much TorchRec logs. Print the plan instead."""
        super().__init__(topology, batch_size, constraints=constraints)
        self._reservation = storage_reservation or StorageReservation(0)
        self._given = self._constraints
        self._sharders: Sequence[Any] | None = None

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> ShardingPlan:
        self._sharders = sharders
        return super().plan(module)

    def collective_plan(
        self, module: nn.Module, sharders: Sequence[Any] | None = None, pg: Any = None
    ) -> ShardingPlan:
        self._sharders = sharders
        return super().collective_plan(module, None, pg)

    def _plan(self, module: nn.Module, topology: Topology) -> ShardingPlan:
        self._constraints = dict(self._given)
        collections, device = collections_of(module), topology.compute_device
        for path, sharder in assign_sharders(module, self._sharders).items():
            for name in (config.name for config in collections[path].configs):
                given = self._given.get(name) or ParameterConstraints()
                self._constraints[name] = _narrowed(name, given, sharder, device)
        return super()._plan(module, self._reservation.subtracted_from(topology))


def cache_params_of(sharder: ModuleSharder) -> CacheParams:
    params = sharder.fused_params or {}
    return CacheParams(params.get("cache_algorithm"), params.get("cache_load_factor"))


def _narrowed(
    table: str, given: ParameterConstraints, sharder: ModuleSharder, device: str
) -> ParameterConstraints:
    """A table's constraints, less the strategies and kernels that its sharder rules out."""

    def common(wanted: Sequence[Any] | None, allowed: list[str], count: int) -> Any:
        if len(set(allowed)) == count:
            return wanted
        if not (both := [x for x in dict.fromkeys(allowed) if wanted is None or x in wanted]):
            raise ValueError(f"table '{table}' wants {wanted}, and its sharder allows {allowed}.")
        return both

    kinds = sharder.sharding_types(device)
    kernels = [kernel for kind in kinds for kernel in sharder.compute_kernels(kind, device)]
    cache = cache_params_of(sharder)
    return replace(
        given,
        sharding_types=common(given.sharding_types, kinds, len(ShardingType)),
        compute_kernels=common(given.compute_kernels, kernels, len(KERNELS)),
        cache_params=given.cache_params or (None if cache == CacheParams() else cache),
    )

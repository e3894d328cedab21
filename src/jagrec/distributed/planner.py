"""Plan the sharding of a model, from its tables and the hardware that the job runs on."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from jagrec.comm.communicator import Communicator
from jagrec.engine.remapping import bytes_of_fullest
from jagrec.kernels.optimizers.sgd import SGD
from jagrec.machine.binding import memory_share
from jagrec.modules.collection import collections_of
from jagrec.modules.fused import storage_of, tables_of
from jagrec.modules.id_maps import id_maps_in
from jagrec.modules.managed import maps_by_collection
from jagrec.planning.costs import TableRequirements
from jagrec.planning.offloading import as_constrained
from jagrec.planning.plan import ShardingPlan
from jagrec.planning.planner import make_plan
from jagrec.planning.topology import ParameterConstraints, Topology
from jagrec.support.errors import InputError, PerformanceWarning, suggest, whole_number
from jagrec.tables.offload.scratch import free_bytes

_USABLE = 0.85  # Of the memory that is found. The rest is for activations and data.
_COPIES_OF_DENSE = 5  # Weights, gradients, their copy for averaging, and two moments.
_MOST_NAMED = 5

_NOT_REPLICATED = ["table_wise", "row_wise", "column_wise"]  # A growing table only starts small.


class EmbeddingShardingPlanner:
    """Finds the sharding plan under which the slowest rank is fastest, within its memory.

    Args:
        topology: The ranks and their memory. By default, those of the running job.
        batch_size: The samples of one rank in a step.
        constraints: What is allowed for some tables, by name.
        sharding_group_size: Shard within groups of so many ranks, each with a copy of the tables.
            By default, on several hosts, the planner does so if that is faster.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        *,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        sharding_group_size: int | None = None,
    ) -> None:
        if topology is not None and not isinstance(topology, Topology):
            raise TypeError(f"topology is {topology!r}. Use a Topology from jagrec.")
        self._topology, self._group_size = topology, sharding_group_size
        self._batch_size = 512 if batch_size is None else whole_number("batch_size", batch_size)
        self._constraints = dict(constraints or {})
        for name, wanted in self._constraints.items():
            if not isinstance(wanted, ParameterConstraints):
                raise TypeError(f"'{name}' has {wanted!r}. Use ParameterConstraints from jagrec.")

    def plan(self, module: nn.Module, sharders: None = None) -> ShardingPlan:
        """Return a plan, made in this process alone. Equal arguments give equal plans."""
        refuse_sharders(sharders)
        topology = self._topology
        if topology is None:
            is_connected = torch.distributed.is_available() and torch.distributed.is_initialized()
            size = torch.distributed.get_world_size() if is_connected else 1
            per_host = math.gcd(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
            topology = _topology_here(size, per_host, _likely_device())
        return self._plan(module, topology)

    def collective_plan(
        self, module: nn.Module, sharders: None = None, pg: Any = None
    ) -> ShardingPlan:
        """Return rank 0's plan. Every rank of the process group `pg` has to call it."""
        refuse_sharders(sharders)
        return self.plan_for_job(module, Communicator(pg), _likely_device())

    def plan_for_job(
        self,
        module: nn.Module,
        comm: Communicator,
        device: torch.device,
        memory_budget: int | None = None,
        offload_dir: str | None = None,
    ) -> ShardingPlan:
        """Like collective_plan, within `memory_budget` bytes for each host, or for each GPU."""
        plan = None
        with comm.fail_together("planning"):
            if comm.rank == 0:
                topology = self._topology or _topology_here(
                    comm.size, comm.per_host, device, memory_budget, offload_dir
                )
                plan = self._plan(module, topology)
        return comm.all_gather_object(plan)[0]

    def _plan(self, module: nn.Module, topology: Topology) -> ShardingPlan:
        requirements, tables = [], set()
        growing = {
            (id(collection), name)
            for collection, maps in maps_by_collection(module).items()
            for name, id_map in maps.by_table().items()
            if id_map.grows
        }
        for path, collection in collections_of(module).items():
            storage = storage_of(collection)
            for config, weight, optimizer in tables_of(collection):
                kind = optimizer.kind() if optimizer else SGD
                wanted = self._constraints.get(config.name) or ParameterConstraints()
                if (id(collection), config.name) in growing and not wanted.sharding_types:
                    wanted = replace(wanted, sharding_types=_NOT_REPLICATED)
                trained = kind if weight.requires_grad else None
                is_dense = wanted.is_dense() and optimizer is None
                needs = TableRequirements(path, config, trained, wanted, storage, is_dense=is_dense)
                requirements.append(needs)
                tables.add(id(weight))
        names = dict.fromkeys(needs.table.name for needs in requirements)
        for name in self._constraints:
            if name not in names:
                raise InputError(f"there is no table '{name}' to constrain. {suggest(name, names)}")
        dense = sum(p.nbytes for p in module.parameters() if id(p) not in tables)
        maps = [m for found in id_maps_in(module).values() for m in found.by_table().values()]
        reserved = _COPIES_OF_DENSE * dense + bytes_of_fullest(maps, topology.world_size)
        plan = make_plan(requirements, topology, self._batch_size, reserved, self._group_size)
        _warn_of_offloading(requirements, plan)
        return plan


def refuse_sharders(sharders: object) -> None:
    if sharders is not None:
        raise TypeError(
            "jagrec needs no sharders. Choose optimizers with apply_optimizer_in_backward, and "
            "pass a QCommsConfig to DistributedModelParallel as qcomms."
        )


def _likely_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _topology_here(
    size: int,
    per_host: int,
    device: torch.device,
    budget: int | None = None,
    folder: str | None = None,
) -> Topology:
    share = memory_share(per_host)
    host = share and int(share * _USABLE)
    if device.type == "cuda":
        memory = int(torch.cuda.get_device_properties(device).total_memory * _USABLE)
        return Topology(size, "cuda", budget or memory, host, local_world_size=per_host)
    sizes = max(budget // per_host, 1) if budget else host, free_bytes(folder) // per_host
    return Topology(size, "cpu", None, *sizes, local_world_size=per_host)


def _warn_of_offloading(requirements: list[TableRequirements], plan: ShardingPlan) -> None:
    """Warn of the tables that the plan offloads though nobody asked for it."""
    moved = [
        f"'{needs.table.name}' ({place.describe().rpartition(', ')[2]})"
        for needs in requirements
        if as_constrained(needs).storage.location == "device"
        and (place := plan.plan[needs.path][needs.table.name]).location
    ]
    if moved:
        listed = ", ".join(moved[:_MOST_NAMED]) + (", ..." if moved[_MOST_NAMED:] else "")
        message = f"memory is short, so the plan offloads {len(moved)} of the tables: {listed}."
        warnings.warn(message, PerformanceWarning, stacklevel=4)

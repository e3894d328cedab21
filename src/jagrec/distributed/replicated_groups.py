"""2D sharding: tables are sharded within groups of ranks, and replicated across the groups."""

from typing import Any

import torch
from torch import nn

from jagrec.comm.communicator import Communicator
from jagrec.distributed.model_parallel import DistributedModelParallel, average_groups
from jagrec.distributed.planner import EmbeddingShardingPlanner
from jagrec.modules.collection import Device
from jagrec.planning.plan import ShardingPlan
from jagrec.support.errors import InputError, whole_number


class DMPCollection(DistributedModelParallel):
    """A DistributedModelParallel in which each group of ranks has its own copy of the tables.

    Ids and vectors stay within a group. By default the groups add up their gradients in every
    step, so the result is that of one process.

    Args:
        plan: The plan of one group, or one that has groups. By default the planner chooses.
        world_size: The ranks of `global_pg`, as a check.
        sharding_group_size: The ranks of a group. By default the plan's.
        global_pg: A process group. By default, the whole job.
        node_group_size: For the plan of one group: the ranks of it that count as one host.
        use_inter_host_allreduce: For the plan of one group: whether a group's ranks are
            consecutive. Otherwise they join the groups in turn, so that a shard's copies are
            neighbours. Any other plan says both itself.
        average_every: If given, each group trains on its own batches alone, and weights and
            optimizer state are averaged after so many steps. The result then depends on the groups.
        options: Those of DistributedModelParallel.
    """

    def __init__(
        self,
        module: nn.Module,
        device: Device = None,
        plan: ShardingPlan | None = None,
        world_size: int | None = None,
        sharding_group_size: int | None = None,
        global_pg: Any = None,
        *,
        node_group_size: int | None = None,
        use_inter_host_allreduce: bool = False,
        average_every: int | None = None,
        **options: Any,
    ) -> None:
        comm = Communicator(global_pg, options.get("timeout"), options.get("shared_memory", True))
        if world_size not in (None, comm.size):
            raise InputError(f"world_size is {world_size}, and the job has {comm.size} ranks.")
        if average_every is not None:
            self._average_every = whole_number("average_every", average_every)
        if plan is None:
            planner = EmbeddingShardingPlanner(sharding_group_size=sharding_group_size)
            plan = planner.plan_for_job(module, comm, torch.device(device or "cpu"))
        elif not isinstance(plan, ShardingPlan):
            raise TypeError(f"plan is a {type(plan).__name__}, not a ShardingPlan.")
        elif plan.sharding_group_size is None:
            size = sharding_group_size or plan.world_size or comm.size
            if plan.world_size not in (None, size):
                raise InputError(
                    f"the plan is for {plan.world_size} ranks, and a group has {size}."
                )
            plan = plan.changed(
                world_size=comm.size,
                sharding_group_size=size,
                local_world_size=node_group_size or plan.local_world_size,
                interleaved=not use_inter_host_allreduce,
            )
        elif sharding_group_size not in (None, plan.sharding_group_size):
            raise InputError(f"the plan is for groups of {plan.sharding_group_size} ranks.")
        super().__init__(module, global_pg, device, plan, **options)

    def sync(self, include_optimizer_state: bool = True) -> None:
        """Average the groups' tables now. Without `average_every` they are equal already."""
        average_groups(self, include_optimizer_state)

"""A model whose tables are cut over the ranks, and whose dense part is copied to each."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from jagrec.comm.codecs import Codec, QCommsConfig
from jagrec.comm.communicator import Communicator
from jagrec.distributed import dense
from jagrec.distributed.batches import EvenBatches
from jagrec.distributed.planner import (
    EmbeddingShardingPlanner,
    collections_of,
    refuse_sharders,
)
from jagrec.distributed.sharding import describe, shard
from jagrec.engine.sharded.backward import Backward
from jagrec.engine.sharded.copies import copy_from_first_rank, unequal_copies
from jagrec.engine.sharded.dispatch import Codecs
from jagrec.engine.sharded.store import ShardedStore
from jagrec.modules.collection import Collection, Device
from jagrec.modules.fused import Fused, optimizers_of, residence_of
from jagrec.modules.fusing import check_replaceable, replace_collections
from jagrec.modules.id_maps import ManagedCollisionCollection, id_maps_in
from jagrec.optim.dcp import dcp_options
from jagrec.optim.fused import gather_sharded
from jagrec.optim.in_backward import postpone_steps
from jagrec.optim.keyed import CombinedOptimizer
from jagrec.planning.grids import Hosts
from jagrec.planning.plan import ShardingPlan, grids_under
from jagrec.support import torch_compat
from jagrec.support.torch_compat import buffers_of, children_of, parameters_of
from jagrec.tables.sharded import Sharded

Batch = TypeVar("Batch")


class DistributedModelParallel(torch_compat.Module):
    """Replaces the collections of `module` with sharded, fused ones. Every rank has to call it.

    Gradients are averaged over the ranks, so a step equals that of one process on the mean of the
    ranks' losses. Names in state_dict and named_parameters are those of `module`.

    `env` is a process group, by default the whole job. Without a `plan`, the planner makes one. A
    rank that keeps the others waiting for `timeout` seconds, by default the group's, ends the job.
    CPU ranks of one host exchange through `shared_memory`, or else through gloo. Offloaded tables
    have their files in `offload_dir`.
    """

    def __init__(
        self,
        module: nn.Module,
        env: Any = None,
        device: Device = None,
        plan: ShardingPlan | None = None,
        sharders: None = None,
        init_data_parallel: bool = True,
        init_parameters: bool = True,
        *,
        qcomms: QCommsConfig | None = None,
        timeout: float | None = None,
        shared_memory: bool = True,
        offload_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        refuse_sharders(sharders)
        for name, value, kind in (
            ("module", module, nn.Module),
            ("env", env, torch.distributed.ProcessGroup),
            ("plan", plan, ShardingPlan),
            ("qcomms", qcomms, QCommsConfig),
        ):
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"{name} is a {type(value).__name__}, not a {kind.__name__}.")
        ranks = self._ranks = Communicator(env, timeout, shared_memory)
        self._backward = Backward(ranks)
        collections, qcomms = collections_of(module), qcomms or QCommsConfig()
        self.device = _choose_device(device, module)
        with ranks.together("DistributedModelParallel()"):
            metadata = _check(module, collections, init_parameters)
        ranks.agree({**metadata, "qcomms": qcomms, "whether there is a plan": plan is not None})

        folder = None if offload_dir is None else os.path.abspath(offload_dir)
        planner = EmbeddingShardingPlanner()
        self._plan = plan or planner.plan_for_job(module, ranks, self.device, None, folder)
        hosts = Hosts(ranks.size, self._plan.local_world_size or ranks.per_host)
        with ranks.together("reading the plan"):
            grids = grids_under(self._plan, {p: c.configs for p, c in collections.items()}, hosts)
        ranks.agree({"the plan's hosts": hosts, **_places(collections, grids)})
        _warn_of_default_optimizers(collections.values())

        paths = {id(collection): path for path, collection in collections.items()}
        codecs = Codecs(
            Codec(qcomms.forward_precision, qcomms.forward_loss_scale),
            Codec(qcomms.backward_precision, qcomms.backward_loss_scale),
        )

        def convert(collection: Collection) -> Fused:
            path = paths[id(collection)]
            name = f"'{path}'" if path else "the collection"
            declared, places = residence_of(collection), self._plan.plan[path]
            declared = declared._replace(folder=folder or declared.folder)
            homes = [places[config.name].storage(declared) for config in collection.configs]
            surroundings = hosts, codecs, self._backward, self.device
            return shard(collection, name, grids[path], homes, *surroundings)

        self.module = replace_collections(module, list(collections.values()), convert)
        for id_maps in id_maps_in(self.module).values():
            id_maps._shard(ranks, self.device)
        self.training = self.module.training
        with ranks.together("initialising the dense layers"):
            dense.materialise(self.module, _table_ids(self.module), self.device)
        self._gather_optimizers()
        if init_data_parallel:
            self.init_data_parallel()

    @property
    def plan(self) -> ShardingPlan:
        return self._plan

    @property
    def fused_optimizer(self) -> CombinedOptimizer:
        """The optimizer of all tables, with their names as keys."""
        return self._optimizer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def init_data_parallel(self) -> None:
        """Copy rank 0's dense layers to all ranks, and average their gradients from now on.

        Call it again after adding, replacing or initialising a layer or a replicated table.
        """
        if self._ranks.size == 1:
            return
        self._ranks.meet("init_data_parallel()")
        modules = self._dense_modules()
        tensors = {id(t): t for module in modules for t in dense.own_tensors(module).values()}
        dense.copy_from_rank(self._ranks, 0, list(tensors.values()))
        self._copy_replicas()
        inexact = [t for t in tensors.values() if dense.is_inexact(t)]
        self._backward.average([t for t in inexact if isinstance(t, nn.Parameter)])
        self._backward.after_averaging = dense.AfterAveraging(self._ranks, modules)
        postpone_steps(self._backward.parameters)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Collective. Afterwards the ranks' copies are rank 0's, so their seeds may differ."""
        self.module.apply(fn)
        fn(self)
        self._ranks.meet("apply()")
        dense.copy_from_rank(self._ranks, 0, self._backward.parameters)
        self._copy_replicas()
        return self

    def even_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields `batches`, and then batches of no samples until every rank has run out."""
        return EvenBatches(iter(batches), self._ranks)

    def bytes_sent(self) -> dict[str, list[int]]:
        """How many bytes of ids, vectors and gradients this rank has sent to each rank so far."""
        return {
            stage: self._ranks.sent[stage].tolist() for stage in ("ids", "vectors", "gradients")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        postpone_steps(self._backward.parameters)

    # The rest keeps "module." out of every name.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """A table has its whole shape, and holds this rank's shards."""
        state, options = self.module.state_dict(*args, **kwargs), dcp_options()
        is_whole = options is not None and options.full_state_dict
        return gather_sharded(self._ranks, state) if is_whole else state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes whole tables, or the state_dict of a model under the same plan."""
        if assign:
            raise ValueError("a sharded model cannot take assign=True. It copies the values in.")
        return self.module.load_state_dict(state_dict, strict)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        if memo is None or self.module not in memo:
            yield prefix, self
            yield from self.module.named_modules(memo, prefix, remove_duplicate)

    def __getattr__(self, name: str) -> Any:
        if name != "module" and hasattr(self, "module"):
            for members_of in children_of, parameters_of, buffers_of:
                if name in (members := members_of(self.module)):
                    return members[name]
        return super().__getattr__(name)

    def get_submodule(self, target: str) -> nn.Module:
        return self.module.get_submodule(target)

    def _load_own_state(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            state_dict[f"{prefix}module.{key.removeprefix(prefix)}"] = state_dict.pop(key)

    def _unnamed_steps(self) -> dict[str, str]:
        return {"": "module"}

    def _copy_replicas(self) -> None:
        for table in unequal_copies(self._ranks, self._backward.replicas()):
            copy_from_first_rank(self._ranks, table)

    def _gather_optimizers(self) -> None:
        self._optimizer = CombinedOptimizer(
            (f"{path}{'.' * bool(path)}{fused._holder}", fused.fused_optimizer())
            for path, fused in collections_of(self.module).items()
            if isinstance(fused, Fused)
        )

    def _dense_modules(self) -> list[nn.Module]:
        tables = _table_ids(self.module)
        return [module for _, module in dense.dense_modules(self.module, tables)]


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Collective. Every rank gets whole, plain copies, and so needs room for the whole model."""
    ranks, state = ranks_of(model), model.state_dict()
    ranks.meet("full_state_dict()")
    for key, value in state.items():
        if isinstance(value, Tensor) and not isinstance(value, Sharded):
            state[key] = value.clone()
    return gather_sharded(ranks, state)


def ranks_of(model: nn.Module) -> Communicator:
    """Those that `model`, or a part of it, is sharded over."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, and got a {type(model).__name__}.")
    for module in model.modules():
        if isinstance(module, DistributedModelParallel):
            return module._ranks
        if isinstance(module, Fused) and isinstance(module.engine.store, ShardedStore):
            return module.engine.store.ranks
        if isinstance(module, ManagedCollisionCollection) and module._ranks.size > 1:
            return module._ranks
    return Communicator.alone()


def _check(
    module: nn.Module, collections: Mapping[str, Collection], may_initialise: bool
) -> dict[str, Any]:
    """Returns what the ranks have to agree on."""
    if ranks_of(module).size > 1:
        raise ValueError("the model is sharded already. To change its plan, unshard() it.")
    check_replaceable(module, list(collections.values()))
    metadata: dict[str, Any] = {"the paths of the collections": list(collections)}
    for path, collection in collections.items():
        where = f" of '{path}'" if path else ""
        metadata |= {f"{name}{where}": fact for name, fact in describe(collection).items()}
    for path, id_maps in id_maps_in(module).items():
        metadata |= {
            f"the id map of '{t}' in '{path}'": m._settings() for t, m in id_maps._maps().items()
        }
    for path, part in dense.dense_modules(module, _table_ids(module)):
        dense.check_dense(module, path, may_initialise)
        for key, tensor in dense.own_tensors(part).items():
            name = f"'{path}{'.' * bool(path)}{key}'"
            metadata[name] = (
                list(tensor.shape),
                tensor.dtype,
                f"requires_grad={tensor.requires_grad}",
            )
    return metadata


def _places(collections: Mapping[str, Collection], grids: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"the plan for table '{config.name}'" + f" of '{path}'" * bool(path): grid
        for path, collection in collections.items()
        for config, grid in zip(collection.configs, grids[path], strict=True)
    }


def _table_ids(module: nn.Module) -> set[int]:
    """Of the tensors that are sharded: the weights of tables, and the state of their id maps."""
    weights = (weight for c in collections_of(module).values() for weight in c.table_weights())
    state = (buffer for id_maps in id_maps_in(module).values() for buffer in id_maps.buffers())
    return {id(tensor) for tensor in (*weights, *state)}


def _choose_device(device: Device, module: nn.Module) -> torch.device:
    if device is None:
        return next((p.device for p in module.parameters() if not p.is_meta), torch.device("cpu"))
    if torch.device(device).type == "meta":
        raise ValueError("device is where the shards are allocated, so it cannot be 'meta'.")
    return torch.device(device)


def _warn_of_default_optimizers(collections: Iterable[Collection]) -> None:
    names = [
        config.name
        for c in collections
        for config, weight, chosen in zip(
            c.configs, c.table_weights(), optimizers_of(c), strict=True
        )
        if chosen is None and weight.requires_grad
    ]
    if names:
        more = f" and {len(names) - 1} more have" if names[1:] else " has"
        warnings.warn(
            f"table '{names[0]}'{more} no optimizer, so SGD at a rate of 0.01 is used. Choose one "
            "with apply_optimizer_in_backward() before sharding.",
            stacklevel=3,
        )

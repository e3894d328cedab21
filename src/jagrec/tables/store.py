"""The tables of one fused collection, with their optimizer state, bound to a back end."""

import threading
import weakref
from collections.abc import Container, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from jagrec.kernels import BackendName, bind_backend
from jagrec.kernels.interface import Backend, Route, Table, vector_dtype
from jagrec.kernels.memory import Shape
from jagrec.kernels.optimizers import Hyperparameters, OptimizerKind
from jagrec.kernels.rng import make_key
from jagrec.kernels.verdicts import Verdicts
from jagrec.support import torch_compat
from jagrec.support.devices import constant, is_gpu
from jagrec.tables.changes import ChangedRows
from jagrec.tables.configs import BITS, TORCH_DTYPES, TableConfig, pools_by_mean, stored_width
from jagrec.tables.offload.staging import bind_checker, over_any
from jagrec.tables.offload.tensor import Offloaded, store_of
from jagrec.tables.optimizers import OptimizerChoice
from jagrec.tables.sharded import Sharded, pieces_of
from jagrec.tables.weights import allocate

_stores: "weakref.WeakSet[TableStore]" = weakref.WeakSet()
_requires_grad = attrgetter("requires_grad")


class Shards(NamedTuple):
    """What this process holds of the tables. Unsharded, each table is one shard."""

    backend: Backend
    tables: list[Table]
    table_of: list[int]  # for each shard
    checker: Backend  # knows the sizes of the whole tables, and so can route a batch


class Binding(NamedTuple):
    """The tables as they were when the back end took their addresses."""

    shards: Shards
    trainable: Tensor  # 1 or 0 for each table
    frozen: frozenset[int]
    trains: bool
    offloads: bool
    verdicts: Verdicts | None  # If the back end can check batches by itself.


class TableStore:
    """Owns optimizer state, and follows weights that the modules own.

    Users move, replace and freeze weights without telling anyone, and kernels hold raw addresses.
    So every call starts with `bind`, which notices such changes.
    """

    dense: frozenset[int] = frozenset()  # The tables that are left to an ordinary optimizer.
    # If a plan has placed the tables, those that it does not replicate. On one rank they are whole.
    placed: frozenset[int] | None = None
    changes: ChangedRows | None = None  # While deltas are tracked.

    def __init__(
        self,
        configs: Sequence[TableConfig],
        modules: nn.ModuleDict,
        optimizer: OptimizerChoice,
        backend: BackendName,
    ) -> None:
        self.configs = configs
        self.optimizers = [optimizer]
        self.optimizer_of = [0] * len(configs)
        self.steps = torch.zeros(len(configs), dtype=torch.int64, device="cpu")
        self.deferred = self.is_read_only = False
        self.updates = 0
        self._holders = modules
        self.backend_name = backend
        self._state: list[dict[str, Tensor]] = [{} for _ in configs]
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        transient: tuple[str, ...] = (
            "lock",
            "_binding",
            "_weight_marks",
            "_state_marks",
            "_guards",
            "_verdicts",
        )
        transient += ("changes",)
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.lock = threading.RLock()
        self._binding: Binding | None = None
        self._weight_marks: tuple[list[int], list[bool]] = ([], [])
        self._state_marks: tuple[list[Tensor], list[int], list[OptimizerKind]] = ([], [], [])
        self._guards: list[Any] = []
        self._verdicts: Verdicts | None = None
        _stores.add(self)

    def weights(self) -> list[Tensor]:
        return torch_compat.weights_of_children(self._holders)

    def state(self) -> list[dict[str, Tensor]]:
        """Each table's optimizer state by name, brought to where its weights are."""
        with self.lock, torch.inference_mode(False):
            self._prepare_state()
        return self._state

    def set_optimizer(self, tables: Iterable[int], optimizer: OptimizerChoice) -> None:
        """Give these tables a new optimizer, which starts from scratch."""
        with self.lock:
            choices = [self.optimizers[i] for i in self.optimizer_of]
            for table in tables:
                choices[table], self._state[table], self.steps[table] = optimizer, {}, 0
                self.dense -= {table}
            self.optimizers = list({id(choice): choice for choice in choices}.values())
            position = {id(choice): i for i, choice in enumerate(self.optimizers)}
            self.optimizer_of = [position[id(choice)] for choice in choices]
            self._binding = None

    def leave_dense(self, tables: Iterable[int]) -> None:
        """From now on these tables get a dense `weight.grad`, and no update."""
        with self.lock:
            for table in tables:
                if any(store_of(piece) for piece, _ in pieces_of(self.weights()[table])):
                    name = self.configs[table].name
                    raise ValueError(f"table '{name}' is offloaded, and so cannot be dense.")
                self.dense, self._state[table], self._binding = self.dense | {table}, {}, None

    def replace_state(self, table: int, state: dict[str, Tensor]) -> None:
        """Take the state of a table that has been resized."""
        self._state[table], self._binding = state, None

    def fused_weights(self) -> dict[int, Tensor]:
        """The weights of the tables that are not dense, by position."""
        return {t: weight for t, weight in enumerate(self.weights()) if t not in self.dense}

    def bind(self) -> Binding:
        """The back end over the tables, bound anew if a weight has changed."""
        weights, binding = self.weights(), self._binding
        try:
            is_stale = binding is None or self._marks(weights) != self._weight_marks
        except (TypeError, AttributeError):  # Pruning has taken a weight away. _rebind says so.
            is_stale = True
        if is_stale or binding is None:
            with self.lock, torch.inference_mode(False):
                binding = self._binding = self._rebind(weights)
        return binding

    def update(self, route: Route, gradients: Tensor, tables: Sequence[int] | None = None) -> None:
        """One optimizer step for `tables`; by default, for all that are not frozen."""
        with self.lock:
            state, addresses, kinds = self._state_marks
            if (state and self._addresses(state) != addresses) or self._kinds() != kinds:
                self._binding = None
            binding = self.bind()
            hyperparameters = [optimizer.hyperparameters() for optimizer in self.optimizers]
            steps = binding.trainable
            if tables is not None:
                steps = steps * torch.from_numpy(np.isin(np.arange(len(steps)), tables))
            if not self.steps.is_cpu:
                steps = constant(steps.numpy(), self.steps.device)
            if route.is_good is None:
                self.steps.add_(steps)
            else:
                self.steps.addcmul_(steps, route.is_good)
            self.updates += 1
            self._run_update(binding, route, gradients, hyperparameters)
            if self.changes is not None:
                self.changes.mark_route(route, binding.shards.tables, binding.shards.table_of)

    def is_training(self) -> bool:
        return self._holders.training and not self.is_read_only

    def raise_if_bad(self, among: Container[int] | None = None) -> None:
        """Raise the error of a batch that a GPU has refused, if that is known by now."""
        if self._verdicts is not None:
            self._verdicts.raise_if_bad(among)

    def warn_if_bad(self) -> None:
        """Wait for a GPU's verdicts, and warn of a refused batch that has raised no error yet."""
        if self._verdicts is not None:
            self._verdicts.warn_if_bad()

    def settings(self) -> dict[str, Any]:
        """What decides an update beside the gradients and the state."""
        return {
            "defer_updates": self.deferred,
            "the frozen tables": [self.configs[t].name for t in sorted(self.bind().frozen)],
            "the dense tables": sorted(self.dense),
            "the optimizers": [kind.name for kind in self._kinds()],
            "the options": [optimizer.hyperparameters() for optimizer in self.optimizers],
            "each table's optimizer": self.optimizer_of,
        }

    # A sharded store overrides the methods from here to _bind_shards.

    def share_overflow(self) -> None:
        """Give every rank a deferred gradient that is not finite, if any rank has one."""

    def _run_update(
        self,
        binding: Binding,
        route: Route,
        gradients: Tensor,
        hyperparameters: list[Hyperparameters],
    ) -> None:
        binding.shards.backend.update(route, gradients, hyperparameters, self.steps)

    def _addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        addresses = list(map(Tensor.data_ptr, tensors))
        return addresses if all(addresses) else list(map(address_of, tensors))

    def _marks(self, weights: list[Tensor]) -> tuple[list[int], list[bool]]:
        return self._addresses(weights), list(map(_requires_grad, weights))

    def _allocate(self, tables: Sequence[int], shapes: Sequence[Shape]) -> list[Tensor]:
        weights = self.weights()
        return allocate(shapes, weights[0].device, [store_of(weights[t]) for t in tables])

    def _bind_shards(self, tables: list[Table]) -> Shards:
        if any(store_of(table.weight) for table in tables):
            checker = bind_checker(self.backend_name, tables)
            checker.copies_rows = True  # The directories are on the host.
            return Shards(over_any(checker, tables), tables, list(range(len(tables))), checker)
        backend = bind_backend(self.backend_name, tables)
        return Shards(backend, tables, list(range(len(tables))), checker=backend)

    def _kinds(self) -> list[OptimizerKind]:
        return [optimizer.kind() for optimizer in self.optimizers]

    def _rebind(self, weights: list[Tensor]) -> Binding:
        for config, weight in zip(self.configs, weights, strict=True):
            _check_own_weight(config, torch_compat.children_of(self._holders)[config.name], weight)
            _check_weight(config, weight, weights[0].device)
            if self.is_read_only and weight.requires_grad:
                raise ValueError(f"quantized table '{config.name}' cannot be trained. Freeze it.")
            if not weight.is_contiguous():
                weight.data = weight.data.contiguous()
        addresses = self._addresses(weights)
        if len(set(addresses)) < len(addresses):
            raise ValueError(
                "two fused tables share their weights, so rows would be updated twice. To share a "
                "table among features, list them in its feature_names."
            )
        self._prepare_state()
        kinds, tables = self._kinds(), []
        for t, (config, weight) in enumerate(zip(self.configs, weights, strict=True)):
            group = self.optimizer_of[t]
            kind = kinds[group] if weight.requires_grad and t not in self.dense else None
            state = tuple(self._state[t][s.name] for s in kind.state) if kind else ()
            mean, key = pools_by_mean(config), make_key("rounding", config.name)
            table = Table(weight.detach(), mean, kind, state, group, key)
            bits = BITS.get(config.data_type, 0)
            tables.append(table._replace(whole_dim=config.embedding_dim, bits=bits))
        shards = self._bind_shards(tables)
        self._guard(weights)
        all_state = [tensor for table in tables for tensor in table.state]
        self._state_marks = (all_state, self._addresses(all_state), kinds)
        self._weight_marks = self._marks(weights)
        trainable = torch.tensor(self._weight_marks[1], dtype=torch.int64, device="cpu")
        trainable[sorted(self.dense)] = 0
        frozen = frozenset(t for t, weight in enumerate(weights) if not weight.requires_grad)
        for t, shard in zip(shards.table_of, shards.tables, strict=True):
            if any(store_of(tensor) is not store_of(shard.weight) for tensor in shard.state):
                self._binding = None
                raise ValueError(
                    f"the weights of table '{self.configs[t].name}' were replaced, and no longer "
                    "live with their state. Set them with load_state_dict, without assign=True."
                )
        offloads = any(store_of(shard.weight) for shard in shards.tables)
        device = weights[0].device
        if shards.checker.name != "triton":
            self._verdicts = None
        elif self._verdicts is None or self._verdicts.status.device != device:
            self._verdicts = Verdicts(device, f"the collection of table '{self.configs[0].name}'")
        trains = len(frozen) < len(tables)
        return Binding(shards, trainable, frozen, trains, offloads, self._verdicts)

    def _prepare_state(self) -> None:
        kinds, missing, shapes = self._kinds(), [], []
        weights = self.weights()
        # A GPU counts the steps itself, since the host does not know which batches it refuses.
        self.steps = self.steps.to(weights[0].device if is_gpu(weights[0].device) else "cpu")
        for t, (weight, state) in enumerate(zip(weights, self._state, strict=True)):
            if weight.is_meta:
                state.clear()
                self.steps[t] = 0
                continue
            for name, tensor in state.items():
                state[name] = tensor.to(weight.device, vector_dtype(weight))
            for slot in kinds[self.optimizer_of[t]].state:
                if slot.name not in state and weight.requires_grad and t not in self.dense:
                    missing.append((t, slot.name))
                    shape = weight.shape[:1] if slot.per_row else weight.shape
                    shapes.append((tuple(shape), vector_dtype(weight)))
        if missing:
            fresh = self._allocate([t for t, _ in missing], shapes)
            for (t, name), tensor in zip(missing, fresh, strict=True):
                options = self.optimizers[self.optimizer_of[t]].options
                # Zeros are written too, so that steps take no page faults and no new memory.
                self._state[t][name] = tensor.fill_(options.get("initial_accumulator_value", 0))

    def _guard(self, weights: list[Tensor]) -> None:
        for handle in self._guards:
            handle.remove()
        self._guards = [
            weight.register_hook(_refuse_gradient(self.configs[t].name))
            for t, weight in enumerate(weights)
            if weight.requires_grad and (t not in self.dense or isinstance(weight, Sharded))
        ]


def address_of(tensor: Tensor) -> int:
    """Its address; or for an offloaded tensor, which has none, its identity."""
    return tensor.data_ptr() or id(getattr(tensor, "array", tensor))


def fused_tables(dense_too: bool = False) -> dict[int, tuple[TableStore, int]]:
    """By id(weight), the store and the position of every fused table of this process."""
    return {
        id(weight): (store, t)
        for store in list(_stores)
        for t, weight in enumerate(store.weights())
        if dense_too or t not in store.dense
    }


def _check_own_weight(config: TableConfig, module: nn.Module | None, weight: Tensor) -> None:
    is_usable = type(weight) in (Tensor, nn.Parameter, Sharded, Offloaded)
    if torch_compat.is_under_fsdp(module) and (not is_usable or weight.requires_grad):
        raise ValueError(
            f"fully_shard has replaced the weights of fused table '{config.name}'. Shard tables "
            "with DistributedModelParallel, and give them to fully_shard as ignored_params."
        )
    if not is_usable or (weight.requires_grad and not isinstance(weight, nn.Parameter)):
        raise ValueError(
            f"the weights of fused table '{config.name}' are no ordinary parameter, as after "
            "pruning or within functional_call. Use a plain collection for that."
        )


def _check_weight(config: TableConfig, weight: Tensor, device: torch.device) -> None:
    shape = [config.num_embeddings, stored_width(config)]
    fault = None
    if weight.is_meta:
        fault = "is on the meta device. Call to_empty(), then load or reset the parameters"
    elif list(weight.shape) != shape:
        fault = f"has weights of shape {list(weight.shape)}, but was declared as {shape}"
    elif weight.dtype not in (*TORCH_DTYPES.values(), torch.float64) or (
        weight.is_floating_point() == (config.data_type in BITS)
    ):
        fault = f"is {config.data_type.value}, and has weights of dtype {weight.dtype}"
    elif weight.device != device:
        fault = f"is on {weight.device}, and others of its collection are on {device}"
    elif any(
        p.is_contiguous() and p.untyped_storage().nbytes() < p.nbytes for p, _ in pieces_of(weight)
    ):
        fault = "has had its memory freed"
    if fault:
        raise ValueError(f"table '{config.name}' {fault}.")


def _refuse_gradient(table: str) -> Any:
    @unserializable_hook
    def refuse(_: Tensor) -> None:
        raise ValueError(
            f"the loss uses the weights of fused table '{table}' directly, and the fused optimizer "
            "would not see that gradient. Look the rows up through the collection, use "
            "weight_decay for a penalty, or detach the weights."
        )

    return refuse

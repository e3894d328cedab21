"""Collections that run on the engine, and update their tables within the backward pass."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from jagrec.engine import Engine
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagrec.kernels import BackendName
from jagrec.modules.collection import (
    Collection,
    Device,
    OutOfRange,
    PooledCollection,
    SequenceCollection,
    resolve_device,
)
from jagrec.modules.plain import EmbeddingBagCollection, EmbeddingCollection
from jagrec.optim.fused import FusedOptimizer
from jagrec.optim.in_backward import optimizer_applied_to
from jagrec.planning import unsharded
from jagrec.tables import weights
from jagrec.tables.configs import EmbeddingBagConfig, EmbeddingConfig, EmbeddingLocation
from jagrec.tables.optimizers import OptimizerChoice, choose_optimizer
from jagrec.tables.store import TableStore

OptimizerType = type[torch.optim.Optimizer]
Model = TypeVar("Model", bound=nn.Module)


class _Fused(Collection):
    def fused_optimizer(self) -> FusedOptimizer:
        """The tables' optimizer, for schedulers, checkpoints and deferred updates."""
        return self._optimizer

    def optimizer_type(self) -> OptimizerType:
        return self._optimizer_type

    def optimizer_kwargs(self) -> dict[str, Any]:
        return dict(self._optimizer_kwargs)

    def kernel_backend(self) -> str:
        """The back end in use: "numba" or "reference"."""
        return self._engine.store.bind().backend.name

    def __prepare_scriptable__(self) -> Collection:
        raise TypeError("a fused collection cannot be scripted. Load its weights into a plain one.")

    def _start(
        self,
        optimizer_type: OptimizerType,
        optimizer_kwargs: Mapping[str, Any],
        device: Device,
        location: EmbeddingLocation | None,
        backend: BackendName,
        weighted: bool,
        plain: Collection | None = None,
    ) -> None:
        """Allocate the tables, as copies of those of `plain` or with initial values."""
        optimizer = choose_optimizer(optimizer_type, optimizer_kwargs)
        place = resolve_device(device)
        if location is not None and not isinstance(location, EmbeddingLocation):
            raise TypeError(f"location is {location!r}. Use an EmbeddingLocation from jagrec.")
        if location is EmbeddingLocation.HOST and place.type not in ("cpu", "meta"):
            raise ValueError(f"tables that compute on {place} cannot live in host memory.")
        if plain is None:
            self._hold(weights.allocate(weights.weight_shapes(self._configs), place))
            self.reset_parameters()
        else:
            self._copy_tables(plain, place)
        store = TableStore(self._configs, self._tables(), optimizer, backend)
        if plain is not None:
            _take_over_optimizers(plain, store)
        self._engine = Engine(store, unsharded(self._configs), weighted, self._skips)
        self._optimizer = FusedOptimizer(store)
        self._optimizer_type, self._optimizer_kwargs = optimizer_type, dict(optimizer_kwargs)
        if place.type != "meta":
            store.bind()

    def _copy_tables(self, plain: Collection, device: torch.device) -> None:
        sources = plain._weights()
        self._hold(weights.allocate([(tuple(w.shape), w.dtype) for w in sources], device))
        self._seed = plain._seed
        for config, source, weight in zip(self._configs, sources, self._weights(), strict=True):
            if source.is_meta:
                weights.initialise(config, weight, self._seed)
            else:
                weight.detach().copy_(source.detach())
            weight.requires_grad_(source.requires_grad)
        self.train(plain.training)

    def _run(self, stage: Any, features: KeyedJaggedTensor) -> Any:
        if torch.compiler.is_compiling():
            stage = torch.compiler.disable(stage)
        elif torch.jit.is_tracing():
            raise TypeError("a fused collection cannot be traced. Script a plain one instead.")
        output, skipped = stage(features)
        self._count_skipped(skipped)
        return output


class FusedEmbeddingBagCollection(PooledCollection, _Fused):
    """An EmbeddingBagCollection whose tables `optimizer_type` updates when backward() ends.

    Only the rows of the batch are touched, and no gradient of a table's size is made.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        optimizer_type: OptimizerType,
        optimizer_kwargs: Mapping[str, Any],
        is_weighted: bool = False,
        device: Device = None,
        location: EmbeddingLocation | None = None,
        *,
        out_of_range: OutOfRange = "raise",
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(tables, is_weighted, out_of_range)
        self._start(optimizer_type, optimizer_kwargs, device, location, backend, self._is_weighted)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """A [batch, sum of dims] tensor with a key for each feature, in declared order."""
        pooled = self._run(self._engine.pool, features)
        return KeyedTensor(list(self._names), list(self._dims), pooled)


class FusedEmbeddingCollection(SequenceCollection, _Fused):
    """An EmbeddingCollection whose tables `optimizer_type` updates when backward() ends."""

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        optimizer_type: OptimizerType,
        optimizer_kwargs: Mapping[str, Any],
        device: Device = None,
        need_indices: bool = False,
        location: EmbeddingLocation | None = None,
        *,
        out_of_range: OutOfRange = "raise",
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(tables, need_indices, out_of_range)
        self._start(optimizer_type, optimizer_kwargs, device, location, backend, weighted=False)

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """For each feature, a jagged tensor of its lengths with [ids, dim] values."""
        return self._by_name(features, self._run(self._engine.gather, features))


def fuse_embedding_optimizer(
    model: Model,
    optimizer_type: OptimizerType,
    optimizer_kwargs: Mapping[str, Any],
    device: Device = None,
    location: EmbeddingLocation | None = None,
) -> Model:
    """Replace the model's plain collections with fused ones, and return the model.

    A model that is itself a collection is left as it is, and its fused copy is returned. Weights
    and frozen tables stay so, and tables on the meta device get their initial values. A table
    keeps the optimizer that apply_optimizer_in_backward gave it. `device` defaults to each
    collection's own.
    """
    places = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, EmbeddingBagCollection | EmbeddingCollection)
    ]
    if not places:
        raise ValueError(f"the {type(model).__name__} has no plain collection to fuse.")
    plains = {id(module): module for _, module in places}
    _refuse_tied_tables(model, list(plains.values()))
    fused: dict[int, Any] = {
        key: _fuse(plain, optimizer_type, optimizer_kwargs, device, location)
        for key, plain in plains.items()
    }
    if id(model) in fused:
        return fused[id(model)]
    for name, plain in places:
        model.set_submodule(name, fused[id(plain)])
    return model


def _fuse(
    plain: EmbeddingBagCollection | EmbeddingCollection,
    optimizer_type: OptimizerType,
    optimizer_kwargs: Mapping[str, Any],
    device: Device,
    location: EmbeddingLocation | None,
) -> _Fused:
    if type(plain).forward not in (EmbeddingBagCollection.forward, EmbeddingCollection.forward):
        raise TypeError(f"{type(plain).__name__} has its own forward, which fusing would lose.")
    if plain._forward_hooks or plain._forward_pre_hooks:
        raise ValueError("the collection has forward hooks, which fusing would lose. Fuse first.")
    if device is None and plain.device.type != "meta":
        device = plain.device
    shell: dict[str, Any] = {
        "optimizer_type": optimizer_type,
        "optimizer_kwargs": optimizer_kwargs,
        "device": "meta",
        "out_of_range": "skip" if plain._skips else "raise",
    }
    fused: _Fused
    # The shell draws a seed that it will not use, which must not shift the user's random numbers.
    with torch.random.fork_rng(devices=[]):
        if isinstance(plain, EmbeddingBagCollection):
            weighted = plain.is_weighted()
            fused = FusedEmbeddingBagCollection(plain._configs, is_weighted=weighted, **shell)
        else:
            weighted, indices = False, plain.need_indices()
            fused = FusedEmbeddingCollection(plain._configs, need_indices=indices, **shell)
    fused._start(optimizer_type, optimizer_kwargs, device, location, "auto", weighted, plain)
    return fused


def _take_over_optimizers(plain: Collection, store: TableStore) -> None:
    chosen: dict[int, tuple[OptimizerChoice, list[int]]] = {}
    for table, weight in enumerate(plain._weights()):
        if (applied := optimizer_applied_to(weight)) is not None:
            chosen.setdefault(id(applied), (choose_optimizer(*applied), []))[1].append(table)
    for optimizer, tables in chosen.values():
        store.set_optimizer(tables, optimizer)


def _refuse_tied_tables(model: nn.Module, plains: Sequence[Collection]) -> None:
    """Fusing copies a table, which would quietly untie it from its other owner."""
    tables = {id(w): c.name for p in plains for c, w in zip(p._configs, p._weights(), strict=True)}
    seen: set[int] = set()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if id(parameter) in tables and id(parameter) in seen:
                raise ValueError(
                    f"table '{tables[id(parameter)]}' shares its weights with another module, and "
                    "cannot be fused. To share a table among features, list them in feature_names."
                )
            seen.add(id(parameter))

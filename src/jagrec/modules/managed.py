"""Collections that take raw ids: TorchRec's wrappers, and maps put into a model's own."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, NoReturn

from torch import nn

from jagrec.idmaps.base import IdMap
from jagrec.idmaps.growing import GrowingIdMap
from jagrec.idmaps.multi_probe import (
    Hashing,
    HashZchEvictionConfig,
    HashZchEvictionPolicyName,
    HashZchManagedCollisionModule,
)
from jagrec.idmaps.policies import DistanceLFU_EvictionPolicy
from jagrec.idmaps.sorted import MCHManagedCollisionModule
from jagrec.jagged import KeyedJaggedTensor
from jagrec.modules.collection import Collection, PooledCollection, SequenceCollection
from jagrec.modules.fused import Fused
from jagrec.modules.id_maps import ManagedCollisionCollection
from jagrec.modules.resizing import resize_table
from jagrec.optim.fused import Model
from jagrec.support import torch_compat
from jagrec.support.errors import suggest, whole_number
from jagrec.tables.configs import TableConfig
from jagrec.tables.weights import initialise


class Managed(torch_compat.Module):
    """A collection and its id maps, as TorchRec pairs them."""

    _embedding_module: Collection
    _wraps: type[Collection[Any]] = Collection

    def __init__(
        self,
        embedding_module: Collection,
        managed_collision_collection: ManagedCollisionCollection,
        return_remapped_features: bool = False,
        allow_in_place_embed_weight_update: bool = False,
    ) -> None:
        super().__init__()
        collection, maps = embedding_module, managed_collision_collection
        if not isinstance(collection, self._wraps) or not isinstance(
            maps, ManagedCollisionCollection
        ):
            raise TypeError(
                f"{type(self).__name__} cannot wrap a {type(collection).__name__} and a "
                f"{type(maps).__name__}."
            )
        _check_unmanaged(collection)
        tables = {c.name: (c.num_embeddings, c.feature_names) for c in collection.configs}
        for config in maps.mapped_configs:
            if tables.get(config.name) != (config.num_embeddings, config.feature_names):
                raise ValueError(
                    f"the id maps and the collection disagree on table '{config.name}'. Build "
                    "both from the same configs."
                )
        ManagedCollisionCollection(maps.by_table(), collection.configs)  # Checks shared features.
        self._managed_collision_collection, self._embedding_module = maps, collection
        self._returns_remapped = bool(return_remapped_features)

    @property
    def id_maps(self) -> ManagedCollisionCollection:
        return self._managed_collision_collection

    def embedding_bag_configs(self) -> NoReturn:
        raise TypeError(
            "this wrapper returns a pair, so it cannot stand in for its collection. Build the "
            "model on the collection, and call manage_collisions(model)."
        )

    def forward(
        self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True
    ) -> tuple[Any, KeyedJaggedTensor | None]:
        """Return the collection's output, and the remapped batch if it was asked for."""
        self.id_maps.check_lengths_may_change(mutate_miss_lengths)
        output, remapped = self._look_up(features)
        return output, remapped if self._returns_remapped else None

    def _load_own_state(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        self.id_maps.fit_to_state(self._embedding_module, state_dict, f"{prefix}_embedding_module.")
        super()._load_own_state(state_dict, prefix, *arguments)

    def _look_up(self, features: KeyedJaggedTensor) -> tuple[Any, KeyedJaggedTensor]:
        collection = self._embedding_module
        return self.id_maps.look_up(collection, collection, features)


class ManagedCollisionEmbeddingBagCollection(Managed):
    """A plain or fused collection behind id maps. A row that changes owner starts afresh.

    Resets never disturb autograd, so `allow_in_place_embed_weight_update` is always in effect.
    """

    _wraps = PooledCollection

    def __init__(
        self,
        embedding_bag_collection: PooledCollection,
        managed_collision_collection: ManagedCollisionCollection,
        return_remapped_features: bool = False,
        allow_in_place_embed_weight_update: bool = False,
    ) -> None:
        maps = managed_collision_collection
        super().__init__(embedding_bag_collection, maps, return_remapped_features)


class ManagedCollisionEmbeddingCollection(Managed):
    """An EmbeddingCollection behind id maps, like ManagedCollisionEmbeddingBagCollection."""

    _wraps = SequenceCollection

    def __init__(
        self,
        embedding_collection: SequenceCollection,
        managed_collision_collection: ManagedCollisionCollection,
        return_remapped_features: bool = False,
        allow_in_place_embed_weight_update: bool = False,
    ) -> None:
        maps = managed_collision_collection
        super().__init__(embedding_collection, maps, return_remapped_features)


def manage_collisions(
    model: Model,
    id_map: Literal["mpzch", "mch", "growing", "hash"] = "mpzch",
    *,
    tables: Iterable[str] | None = None,
    **options: Any,
) -> Model:
    """Let a model's collections take raw 64-bit ids, and return the model.

    Each collection gets the attribute `id_maps`, a ManagedCollisionCollection.

    Args:
        id_map: HashZchManagedCollisionModule, MCHManagedCollisionModule, GrowingIdMap, or a
            plain hash. A growing table starts with its `num_embeddings`, and at least 1,024.
        tables: The names of the tables to map. By default, all.
        options: The arguments of that class. For "mpzch", `ttl` is short for LRU eviction.
    """
    if id_map not in _MAKERS:
        raise ValueError(f"there is no id map {id_map!r}. {suggest(str(id_map), _MAKERS)}")
    collections = [part for part in model.modules() if isinstance(part, Collection)]
    known = dict.fromkeys(config.name for c in collections for config in c.configs)
    if not known:
        raise ValueError(f"the {type(model).__name__} has no embedding collection.")
    wanted = known if tables is None else [tables] if isinstance(tables, str) else list(tables)
    for name in wanted:
        if name not in known:
            raise ValueError(f"there is no table '{name}'. {suggest(name, known)}")
    wrapped = [part._embedding_module for part in model.modules() if isinstance(part, Managed)]
    made = {}
    for collection in collections:
        if configs := [config for config in collection.configs if config.name in wanted]:
            _check_unmanaged(collection, collection in wrapped)
            maps = {c.name: _make(id_map, c, collection.device, options) for c in configs}
            sizes = {name: id_map.output_size() for name, id_map in maps.items()}
            sized = [
                replace(c, num_embeddings=sizes.get(c.name, c.num_embeddings))
                for c in collection.configs
            ]
            made[collection] = ManagedCollisionCollection(maps, sized)
    for collection, id_maps in made.items():
        for t, (config, wanted_config) in enumerate(
            zip(collection.configs, id_maps.configs, strict=True)
        ):
            if config.num_embeddings != wanted_config.num_embeddings:
                resize_table(collection, t, wanted_config.num_embeddings)
                initialise(config, collection.table_weights()[t], collection.seed)
        collection.id_maps = id_maps.train(collection.training)
    return model


def maps_by_collection(model: nn.Module) -> dict[Collection, ManagedCollisionCollection]:
    """Return the id maps of the model's collections, whichever way they were paired."""
    found = {}
    for part in model.modules():
        collection = part._embedding_module if isinstance(part, Managed) else part
        if isinstance(collection, Collection) and (maps := getattr(part, "id_maps", None)):
            found[collection] = maps
    return found


def move_id_maps(model: nn.Module) -> None:
    """Move the model's id maps to where their tables are."""
    for collection, maps in maps_by_collection(model).items():
        for id_map in maps.by_table().values():
            if id_map.device.type == "meta":
                id_map.reallocate(collection.device)
            id_map.to(collection.device)


def _check_unmanaged(collection: Collection, is_wrapped: bool = False) -> None:
    if is_wrapped or hasattr(collection, "id_maps"):
        raise ValueError(f"the collection of '{collection.configs[0].name}' has id maps already.")
    if isinstance(collection, Fused) and collection.sharding is not None:
        raise ValueError("the model is sharded already. Give it its id maps first.")


def _make(kind: str, table: TableConfig, device: Any, options: Mapping[str, Any]) -> IdMap:
    module, make = _MAKERS[kind]
    names = list(inspect.signature(module).parameters)[1:]
    if kind == "mpzch":
        names.append("ttl")
    for name in options:
        if name not in names or name == "device":
            raise TypeError(f"'{kind}' has no option '{name}'. {suggest(name, names)}")
    try:
        return make(table, device, **options)
    except ValueError as error:
        raise ValueError(f"table '{table.name}': {error} `tables` can leave it out.") from None


def _multi_probe(table: TableConfig, device: Any, ttl: int | None = None, **options: Any) -> IdMap:
    if ttl is not None:
        if "eviction_config" in options:
            raise ValueError("ttl stands for an eviction_config. Give only one of them.")
        options.setdefault("eviction_policy_name", HashZchEvictionPolicyName.LRU_EVICTION)
        options["eviction_config"] = HashZchEvictionConfig(table.feature_names, ttl)
    return HashZchManagedCollisionModule(table.num_embeddings, device, **options)


def _sorted(table: TableConfig, device: Any, **options: Any) -> IdMap:
    defaults: Any = {"eviction_policy": DistanceLFU_EvictionPolicy(), "eviction_interval": 1}
    return MCHManagedCollisionModule(table.num_embeddings, device, **(defaults | options))


def _growing(table: TableConfig, _: Any, **options: Any) -> IdMap:
    buckets = whole_number("buckets", options.get("buckets", 1))
    rows = min(max(table.num_embeddings, _LEAST_GROWING), options.get("max_rows") or 2**63)
    return GrowingIdMap(max(rows // buckets, 2) * buckets, **options)


_LEAST_GROWING = 1024  # So that any plan can cut it.
_MAKERS: dict[str, tuple[Callable[..., IdMap], Callable[..., IdMap]]] = {
    "mpzch": (HashZchManagedCollisionModule, _multi_probe),
    "mch": (MCHManagedCollisionModule, _sorted),
    "growing": (GrowingIdMap, _growing),
    "hash": (Hashing, lambda table, _, **options: Hashing(table.num_embeddings, **options)),
}

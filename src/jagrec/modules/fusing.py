"""Replace a model's collections with fused ones."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from jagrec.modules.collection import Collection, Device, PooledCollection, SequenceCollection
from jagrec.modules.fused import (
    Fused,
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
    OptimizerType,
)
from jagrec.modules.managed import move_id_maps
from jagrec.modules.plain import EmbeddingBagCollection, EmbeddingCollection
from jagrec.modules.quantized import (
    QuantEmbeddingBagCollection,
    QuantEmbeddingCollection,
    Quantized,
)
from jagrec.support import torch_compat
from jagrec.tables.offload.config import CacheParams, EmbeddingLocation, StorageConfig

Model = TypeVar("Model", bound=nn.Module)
_PLAIN = (EmbeddingBagCollection, EmbeddingCollection)
_KNOWN = (*_PLAIN, FusedEmbeddingBagCollection, FusedEmbeddingCollection)


def fuse_embedding_optimizer(
    model: Model,
    optimizer_type: OptimizerType,
    optimizer_kwargs: Mapping[str, Any],
    device: Device = None,
    location: EmbeddingLocation | None = None,
    *,
    cache_params: CacheParams | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
) -> Model:
    """Replace the model's plain collections with fused ones, and return the model.

    A model that is itself a collection is left as it is, and its fused copy is returned. Weights
    and frozen tables stay so, and tables on the meta device get their initial values. A table
    keeps the optimizer that apply_optimizer_in_backward gave it. `device` defaults to each
    collection's own.
    """
    plains = [module for module in model.modules() if isinstance(module, _PLAIN)]
    if not plains:
        raise ValueError(f"the {type(model).__name__} has no plain collection to fuse.")
    check_replaceable(model, plains)
    storage = StorageConfig.of(location, cache_params, offload_dir)

    def fuse(plain: Collection) -> Fused:
        place = plain.device if device is None and plain.device.type != "meta" else device
        fused = shell_of(plain, optimizer_type, optimizer_kwargs)
        fused._start(optimizer_type, optimizer_kwargs, place, storage, "auto", plain)
        return fused

    # A collection that is itself the model stays as it is, and so do its maps.
    is_copied = isinstance(model, Collection) and hasattr(model, "id_maps")
    model = replace_collections(model, plains, fuse)
    if is_copied:
        model.id_maps = copy.deepcopy(model.id_maps)
    move_id_maps(model)
    return model


def replace_collections(
    model: Model, collections: Sequence[Collection], convert: Callable[[Any], Any]
) -> Model:
    """All are converted first, so that a failure leaves the model as it was."""
    converted = {id(collection): convert(collection) for collection in collections}
    for collection in collections:
        if hasattr(collection, "id_maps"):
            converted[id(collection)].id_maps = collection.id_maps
    if id(model) in converted:
        return converted[id(model)]
    for parent in list(model.modules()):
        children = torch_compat.children_of(parent)
        for name, child in list(children.items()):
            children[name] = converted.get(id(child), child)
    return model


def shell_of(
    collection: Collection, optimizer_type: OptimizerType, optimizer_kwargs: Mapping[str, Any]
) -> Fused:
    """A fused collection of the same tables, on the meta device."""
    if isinstance(collection, Quantized):
        return quantized_shell_of(collection, collection.configs, collection.output_dtype())
    options: dict[str, Any] = {
        "optimizer_type": optimizer_type,
        "optimizer_kwargs": optimizer_kwargs,
        "device": "meta",
        "out_of_range": "skip" if collection._skips else "raise",
    }
    shell: Fused
    # The shell draws a seed that it will not use, which must not shift the user's random numbers.
    with torch.random.fork_rng(devices=[]):
        if isinstance(collection, PooledCollection):
            weighted = collection.is_weighted()
            shell = FusedEmbeddingBagCollection(collection.configs, is_weighted=weighted, **options)
        else:
            assert isinstance(collection, SequenceCollection)
            indices = collection.need_indices()
            shell = FusedEmbeddingCollection(collection.configs, need_indices=indices, **options)
    shell._output_dtype = collection._output_dtype
    return shell


def quantized_shell_of(
    collection: Collection, configs: Sequence[Any], output_dtype: torch.dtype
) -> Quantized:
    options: dict[str, Any] = {"device": "meta", "output_dtype": output_dtype}
    options["out_of_range"] = "skip" if collection._skips else "raise"
    if isinstance(collection, PooledCollection):
        return QuantEmbeddingBagCollection(configs, collection.is_weighted(), **options)
    assert isinstance(collection, SequenceCollection)
    return QuantEmbeddingCollection(configs, need_indices=collection.need_indices(), **options)


def check_replaceable(model: nn.Module, collections: Sequence[Collection]) -> None:
    """Refuse what a replacement would quietly lose."""
    for collection in collections:
        if type(collection).forward not in [kind.forward for kind in _KNOWN]:
            name = type(collection).__name__
            raise TypeError(f"{name} has its own forward, which its replacement would lack.")
        if torch_compat.has_forward_hooks(collection):
            raise ValueError(
                "the collection has forward hooks, which its replacement would lack. Add them "
                "after fusing, sharding or quantizing."
            )
    tables = {
        id(weight): config.name
        for collection in collections
        for config, weight in zip(collection.configs, collection.table_weights(), strict=True)
    }
    seen: set[int] = set()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if id(parameter) in tables and id(parameter) in seen:
                raise ValueError(
                    f"table '{tables[id(parameter)]}' shares its weights with another module, and "
                    "cannot be replaced. To share a table, list its features in feature_names."
                )
            seen.add(id(parameter))

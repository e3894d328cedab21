"""Build a retrieval model's network, and run it outside of training."""

import numpy as np
import torch
from torch import Tensor

from jagrec.data.events.catalogue import Catalogue
from jagrec.models.config import ModelConfig
from jagrec.models.retriever import Retriever, build_encoder
from jagrec.modules.managed import manage_collisions
from jagrec.support.errors import InputError
from jagrec.tasks.ranking.network import multi_probe_options

_ITEMS_AT_ONCE = 1 << 16


def build_network(
    config: ModelConfig, catalogue: Catalogue, id_map: str | None, table_rows: int | None
) -> Retriever:
    """An id map takes the items' numbers as its raw ids."""
    rows = table_rows or len(catalogue.items)
    bags = torch.tensor(catalogue.feature_bounds), torch.tensor(catalogue.feature_tokens)
    try:
        network = Retriever(config, build_encoder(config), rows, *bags, catalogue.num_tokens)
    except ValueError as error:
        raise InputError(f"{error} Make --embedding-dim a multiple of --heads.") from None
    if id_map == "hash":
        manage_collisions(network.items, "hash")
    elif id_map == "mch":
        manage_collisions(network.items, "mch", eviction_interval=config.eviction_interval)
    elif id_map == "mpzch":
        manage_collisions(network.items, "mpzch", **multi_probe_options(rows, config.ttl))
    return network


@torch.no_grad()
def all_item_vectors(network: Retriever, is_trained: np.ndarray) -> Tensor:
    """Return [items, dim] on the CPU. An item that was not trained has only its features."""
    device, uses_id = network.bounds.device, torch.tensor(is_trained)
    vectors = torch.empty(len(is_trained), network.items.embedding_dim(), dtype=torch.float32)
    for items in torch.arange(len(vectors)).split(_ITEMS_AT_ONCE):
        found = network.item_vectors(items.to(device), uses_id[items].to(device)).cpu()
        has_features = (network.bounds[items + 1] > network.bounds[items]).cpu()
        vectors[items] = found * (uses_id[items] | has_features).unsqueeze(1)
    return vectors

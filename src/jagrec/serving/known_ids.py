"""Which id has which row of a saved model's table, whether a vocabulary or an id map knows it."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagrec.data.columns.speller import Speller
from jagrec.idmaps.multi_probe import HashZchManagedCollisionModule
from jagrec.kernels.slots import EMPTY
from jagrec.serving.tabular_model import TabularModel


class KnownIds(NamedTuple):
    ids: pa.Array  # Text; or under an id map, the 64-bit ids.
    rows: np.ndarray
    shared_rows: range  # Any other id has one of these, by its hash.


def speller_for(model: TabularModel) -> Speller:
    """One that knows the model's ids."""
    features = model.features
    if not features.keeps_ids:
        return features.speller

    def mapped_ids() -> np.ndarray:
        tables = range(len(features.vocabularies))
        return np.concatenate([known_ids(model, table).ids.to_numpy() for table in tables])

    return Speller(features.schema, mapped_ids=mapped_ids)


def known_ids(model: TabularModel, table: int) -> KnownIds:
    vocabulary = model.features.vocabularies[table]
    if not vocabulary.keeps_ids:
        rows = np.arange(vocabulary.unknown_rows, len(vocabulary))
        return KnownIds(vocabulary.values.to_arrow(), rows, range(vocabulary.unknown_rows))
    collection: Any = model.network.sparse_arch.embedding_bag_collection
    id_map, size = collection.id_maps._maps()[model.batcher.keys[table]], len(vocabulary)
    assert id_map.buckets() == 1
    owners, *state = (id_map._local(name).numpy() for name in id_map._STATE)
    if isinstance(id_map, HashZchManagedCollisionModule):
        rows = np.flatnonzero(state[0] != EMPTY)
        first_shared = size - (id_map.get_reserved_slots_per_bucket() or size)
        return KnownIds(pa.array(owners[rows]), rows, range(first_shared, size))
    rows, is_owned = state[0], state[1] > 0
    shared = int(rows[-1])
    return KnownIds(pa.array(owners[is_owned]), rows[is_owned], range(shared, shared + 1))

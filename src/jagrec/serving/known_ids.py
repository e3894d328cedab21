"""Which id has which row of a saved model's table, whether a vocabulary or an id map knows it."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagrec.data.columns.speller import Speller
from jagrec.support.errors import InputError
from jagrec.tasks.ranking.model import RankingModel


class KnownIds(NamedTuple):
    ids: pa.Array  # Text; or under an id map, the 64-bit ids.
    rows: np.ndarray
    shared_rows: range  # Any other id has one of these, by its hash.


def speller_for(model: RankingModel) -> Speller:
    """Return a speller that knows the model's ids."""
    features = model.features
    if not features.keeps_ids:
        return features.speller

    def mapped_ids() -> np.ndarray:
        columns = range(len(features.vocabularies))
        return np.concatenate([known_ids(model, column).ids.to_numpy() for column in columns])

    return Speller(features.schema, mapped_ids=mapped_ids)


def known_ids(model: RankingModel, column: int) -> KnownIds:
    vocabulary = model.features.vocabularies[column]
    if not vocabulary.keeps_ids:
        rows = np.arange(vocabulary.unknown_rows, len(vocabulary))
        return KnownIds(vocabulary.values.to_arrow(), rows, range(vocabulary.unknown_rows))
    collection: Any
    try:
        collection, table = model.table_of(model.batcher.keys[column])
    except InputError:  # A user's model need not use every column.
        return KnownIds(pa.array([], pa.int64()), np.zeros(0, np.int64), range(len(vocabulary)))
    id_map = collection.id_maps.by_table()[collection.configs[table].name]
    ids, rows = (tensor.cpu().numpy() for tensor in id_map.resident_ids())
    return KnownIds(pa.array(ids), rows, id_map.shared_rows())

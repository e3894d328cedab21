"""Which id has which row of a trained model's table, whether a vocabulary or an id map knows it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch import nn

from jagrec.data.arrays import Arrays
from jagrec.data.vocabulary import Vocabulary, are_vacant
from jagrec.distributed.planner import collections_of
from jagrec.modules.collection import Collection
from jagrec.support.sets import are_in


class KnownIds(NamedTuple):
    ids: pa.Array  # Text; or under an id map, the 64-bit ids.
    rows: np.ndarray
    shared_rows: range  # Any other id has one of these, by its hash.


class UnknownShares:
    """Counts, for each column of a model with an id map, the ids that the map has no row for."""

    def __init__(self, known: Mapping[str, KnownIds]) -> None:
        self._known = {name: np.sort(one.ids.to_numpy()) for name, one in known.items()}
        self._unknown, self.totals = Counter[str](), Counter[str]()

    def add(self, rows: Arrays) -> None:
        """Count encoded rows. The columns with one id come first, and then the lists."""
        singles = rows["ids"].shape[1]
        for i, (name, known) in enumerate(self._known.items()):
            ids = rows["ids"][:, i] if i < singles else rows[f"items-{i - singles}"]
            self._unknown[name] += len(ids) - int(are_in(ids, known).sum())
            self.totals[name] += len(ids)

    def shares(self) -> dict[str, float]:
        return {name: self._unknown[name] / max(self.totals[name], 1) for name in self._known}


def tables_of(network: nn.Module, key: str) -> list[tuple[str, Collection, int]]:
    """Return each table of a sparse key, as a collection's path, the collection and a position."""
    return [
        (path, collection, position)
        for path, collection in collections_of(network).items()
        for position, table in enumerate(collection.configs)
        if key in table.feature_names
    ]


def known_ids(network: nn.Module, key: str, vocabulary: Vocabulary) -> KnownIds:
    if not vocabulary.keeps_ids:
        places, shared = np.flatnonzero(~are_vacant(vocabulary.values)), vocabulary.unknown_rows
        return KnownIds(vocabulary.values[places].to_arrow(), places + shared, range(shared))
    if not (tables := tables_of(network, key)):  # A user's model need not use every column.
        return KnownIds(pa.array([], pa.int64()), np.zeros(0, np.int64), range(len(vocabulary)))
    collection: Any
    _, collection, position = tables[0]  # All of them map the key alike.
    id_map = collection.id_maps.by_table()[collection.configs[position].name]
    ids, rows = (tensor.cpu().numpy() for tensor in id_map.resident_ids())
    return KnownIds(pa.array(ids), rows, id_map.shared_rows())

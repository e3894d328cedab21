"""Cut encoded rows into batches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from jagrec.data.batch import Batch
from jagrec.data.columns.schema import CATEGORICAL
from jagrec.data.features import Arrays, Features
from jagrec.data.reading.block import key_of
from jagrec.data.values.hashing import mixed
from jagrec.jagged import KeyedJaggedTensor
from jagrec.support.errors import InputError

MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


class Batcher:
    """Sparse features are the categorical columns, then the multi-valued ones.

    With none, there is a constant one, since a DLRM needs a table.
    """

    def __init__(self, features: Features, multi_hot: str | Sequence[int] | None = None) -> None:
        self.dense = features.dense
        self.keys = _keys_for(features.id_columns) or ["constant"]
        self.table_rows = [len(vocabulary) for vocabulary in features.vocabularies] or [1]
        self.singles = len(features.schema.of_kind(CATEGORICAL))
        self.lists = len(features.vocabularies) - self.singles
        if multi_hot is not None and features.keeps_ids:
            raise InputError("--multi-hot draws rows, so it needs --id-map vocabulary or hash.")
        self.bag_sizes = _bag_sizes(multi_hot, self.singles)

    def batch(self, arrays: Arrays, rows: np.ndarray | None = None) -> Batch:
        rows = np.arange(len(arrays["ids"])) if rows is None else rows
        singles = arrays["ids"].take(rows, axis=0)
        lengths = np.ones((len(self.keys), len(rows)), np.int32)
        ids = [singles.T.ravel() if self.singles + self.lists else np.zeros(len(rows), np.int32)]
        if self.bag_sizes is not None:
            lengths[: self.singles] = np.array(self.bag_sizes)[:, None]
            ids = list(map(_expanded, singles.T, self.bag_sizes, self.table_rows))
        for i in range(self.lists):
            starts, ends = arrays[f"bounds-{i}"][rows], arrays[f"bounds-{i}"][rows + 1]
            sizes = lengths[self.singles + i] = ends - starts
            places = np.repeat(ends - np.cumsum(sizes), sizes)
            ids.append(arrays[f"items-{i}"][places + np.arange(len(places))])
        values = torch.from_numpy(ids[0] if len(ids) == 1 else np.concatenate(ids))
        labels, weights = (arrays.get(name) for name in ("labels", "weights"))
        return Batch(
            torch.from_numpy(self.dense.of(arrays["numbers"].take(rows, axis=0), singles)),
            KeyedJaggedTensor(self.keys, values, lengths=torch.from_numpy(lengths.ravel())),
            torch.zeros(len(rows)) if labels is None else torch.from_numpy(labels[rows]),
            None if weights is None else torch.from_numpy(weights[rows]),
        )


def _expanded(ids: np.ndarray, size: int, table_rows: int) -> np.ndarray:
    """As in MLPerf: each id, and then uniform ones that are the same wherever it occurs."""
    counters = ids.astype(np.uint64)[:, None] << np.uint64(32) | np.arange(size, dtype=np.uint64)
    # The high half, scaled to the table, needs no division.
    bags = (mixed(counters) >> np.uint64(32)) * np.uint64(table_rows) >> np.uint64(32)
    bags[:, 0] = ids
    return bags.astype(np.int32).ravel()


def _bag_sizes(multi_hot: str | Sequence[int] | None, columns: int) -> list[int] | None:
    if multi_hot is None:
        return None
    sizes = list(MLPERF_BAGS if isinstance(multi_hot, str) else multi_hot)
    if not columns or len(sizes) not in (1, columns):
        raise InputError(
            f"--multi-hot has {len(sizes)} sizes, and the data has {columns} categorical columns. "
            "Give one size for all, or one for each."
        )
    return sizes * (columns // len(sizes))


def _keys_for(columns: Sequence[str]) -> list[str]:
    """Names that tables can have. Initial values follow them, so letter case must not."""
    keys: list[str] = []
    holder = nn.ModuleDict()
    for name in columns:
        key = key_of(name).replace(".", "_") or "_"
        while key in keys or hasattr(holder, key):
            key += "_"
        keys.append(key)
    return keys

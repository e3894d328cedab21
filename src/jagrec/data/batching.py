"""Cut encoded rows into batches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from jagrec.data import history
from jagrec.data.arrays import Arrays, take_rows
from jagrec.data.batch import Batch
from jagrec.data.columns.schema import CATEGORICAL
from jagrec.data.features import Features
from jagrec.data.reading.block import key_of
from jagrec.data.values.hashing import mixed
from jagrec.jagged import KeyedJaggedTensor
from jagrec.support.errors import InputError

MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


class Batcher:
    """Makes batches of encoded rows.

    Sparse features are the categorical columns, then the multi-valued ones, then the lists of
    earlier events. With none, there is a constant one, since a DLRM needs a table.
    """

    def __init__(self, features: Features, multi_hot: str | Sequence[int] | None = None) -> None:
        self.dense, self.history = features.dense, features.history
        self.num_dense, self.vocabularies = self.dense.width, list(features.vocabularies)
        self.num_labels, self.columns = len(features.label_means), features.id_columns
        ordered = [column.name for column in features.schema.histories]
        if self.history is not None:
            self.num_dense += len(self.history.inputs)
            self.vocabularies += [self.vocabularies[self.history.item]] * len(history.LISTS)
            self.columns += history.LISTS
        self.keys = _keys_for(self.columns) or ["constant"]
        self.table_rows = [len(vocabulary) for vocabulary in self.vocabularies] or [1]
        self.histories = [
            key
            for i, (key, name) in enumerate(zip(self.keys, self.columns, strict=False))
            if name in ordered or i >= len(features.vocabularies)
        ]
        self.singles = len(features.schema.of_kind(CATEGORICAL))
        self.lists = len(features.vocabularies) - self.singles
        if multi_hot is not None and features.keeps_ids:
            raise InputError("--multi-hot draws rows, so it needs --id-map vocabulary or hash.")
        self.bag_sizes = _bag_sizes(multi_hot, self.singles)

    def batch(
        self, arrays: Arrays, rows: np.ndarray | None = None, lags: np.ndarray | None = None
    ) -> Batch:
        """Make a batch of these rows, or of all. One of all may share memory with `arrays`.

        Args:
            lags: How many of the latest events each row does not see.
        """
        if rows is not None:
            arrays = take_rows(arrays, rows)
        singles, count = arrays["ids"], len(arrays["ids"])
        lengths = np.empty((len(self.keys), count), np.int32)
        lengths.fill(1)
        ids = [singles.T.ravel() if self.singles + self.lists else np.zeros(count, np.int32)]
        if self.bag_sizes is not None:
            lengths[: self.singles] = np.array(self.bag_sizes)[:, None]
            ids = list(map(_expanded, singles.T, self.bag_sizes, self.table_rows))
        for i in range(self.lists):
            bounds = arrays[f"bounds-{i}"]
            lengths[self.singles + i] = bounds[1:] - bounds[:-1]
            ids.append(arrays[f"items-{i}"])
        dense = self.dense.of(arrays["numbers"], singles)
        if self.history is not None:
            earlier, lists = self.history.features(arrays, lags)
            dense = np.concatenate([dense, earlier], axis=1)
            lengths[-len(lists) :] = [sizes for sizes, _ in lists]
            ids += [items for _, items in lists]
        values = torch.from_numpy(ids[0] if len(ids) == 1 else np.concatenate(ids))
        labels, weights = arrays.get("labels"), arrays.get("weights")
        return Batch(
            torch.from_numpy(dense),
            KeyedJaggedTensor(self.keys, values, None, torch.from_numpy(lengths.ravel())),
            torch.from_numpy(np.zeros(count, np.float32) if labels is None else labels),
            None if weights is None else torch.from_numpy(weights),
        )


def _expanded(ids: np.ndarray, size: int, table_rows: int) -> np.ndarray:
    """Make MLPerf's bags: each id, and then uniform ones that are the same wherever it occurs."""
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
    """Return names that tables can have. Initial values follow them, so letter case must not."""
    keys: list[str] = []
    holder = nn.ModuleDict()
    for name in columns:
        key = key_of(name).replace(".", "_") or "_"
        while key in keys or hasattr(holder, key):
            key += "_"
        keys.append(key)
    return keys

"""Turn raw rows into model inputs, the same way in training and in prediction."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jagrec.data.batch import Batch
from jagrec.data.click_log import CATEGORICAL_COLUMNS, ClickLog
from jagrec.jagged import KeyedJaggedTensor


@dataclass(frozen=True)
class Vocabulary:
    """Each known value has a row of its own. All others share the rows that come before those."""

    values: np.ndarray  # int64, ascending
    unknown_rows: int = 1

    @staticmethod
    def fit(column: np.ndarray, min_count: int, unknown_rows: int = 1) -> "Vocabulary":
        """Rare values stay unknown, so the rows that unseen values will use get trained."""
        values, counts = np.unique(column, return_counts=True)
        return Vocabulary(values[counts >= min_count], unknown_rows)

    def __len__(self) -> int:
        return self.unknown_rows + len(self.values)

    def rows(self, column: np.ndarray) -> np.ndarray:
        unknown = column % self.unknown_rows
        if not len(self.values):
            return unknown
        position = np.searchsorted(self.values, column).clip(max=len(self.values) - 1)
        return np.where(self.values[position] == column, self.unknown_rows + position, unknown)


@dataclass(frozen=True)
class Examples:
    """Encoded rows, ready to be cut into batches."""

    dense: Tensor  # [n, dense features] float32
    rows: Tensor  # [n, 26] int32
    labels: Tensor  # [n] int8

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, chosen: slice | Tensor) -> Batch:
        ids = self.rows[chosen].T.flatten()
        sparse = KeyedJaggedTensor(list(CATEGORICAL_COLUMNS), ids, lengths=torch.ones_like(ids))
        return Batch(self.dense[chosen], sparse, self.labels[chosen])


@dataclass(frozen=True)
class FeatureEncoder:
    """A number x becomes sign(x) log(1 + |x|), standardised, and a flag that says it was missing.

    A missing category is a value like any other.
    """

    mean: np.ndarray
    scale: np.ndarray
    vocabularies: Mapping[str, Vocabulary]

    @staticmethod
    def fit(log: ClickLog, min_count: int) -> "FeatureEncoder":
        means, scales = [], []
        for column in log.numbers.T:
            present = _compress(column[~np.isnan(column)]).astype(np.float64)
            means.append(present.mean() if len(present) else 0.0)
            scales.append(present.std() if len(present) and np.ptp(present) else 1.0)
        vocabularies = {
            name: Vocabulary.fit(column, min_count)
            for name, column in zip(CATEGORICAL_COLUMNS, log.categories.T, strict=True)
        }
        return FeatureEncoder(
            np.array(means, np.float32), np.array(scales, np.float32), vocabularies
        )

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "FeatureEncoder":
        vocabularies = {
            name: Vocabulary(
                tensors[f"{name}.values"].numpy(), int(tensors[f"{name}.unknown_rows"])
            )
            for name in CATEGORICAL_COLUMNS
        }
        return FeatureEncoder(tensors["mean"].numpy(), tensors["scale"].numpy(), vocabularies)

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {"mean": torch.from_numpy(self.mean), "scale": torch.from_numpy(self.scale)}
        for name, vocabulary in self.vocabularies.items():
            tensors[f"{name}.values"] = torch.from_numpy(vocabulary.values)
            tensors[f"{name}.unknown_rows"] = torch.tensor(vocabulary.unknown_rows)
        return tensors

    @property
    def dense_features(self) -> int:
        return 2 * len(self.mean)

    def encode(self, log: ClickLog) -> Examples:
        missing = np.isnan(log.numbers)
        standard = np.where(missing, 0, (_compress(log.numbers) - self.mean) / self.scale)
        rows = np.empty(log.categories.shape, np.int32)
        for i, vocabulary in enumerate(self.vocabularies.values()):
            rows[:, i] = vocabulary.rows(log.categories[:, i])
        dense = np.concatenate([standard, missing], axis=1, dtype=np.float32)
        return Examples(torch.from_numpy(dense), torch.from_numpy(rows), torch.tensor(log.labels))


def _compress(numbers: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(numbers)), numbers)

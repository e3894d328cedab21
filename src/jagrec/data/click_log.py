"""Raw rows in Criteo's layout, as arrays."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LABEL = "label"
NUMERIC_COLUMNS = tuple(f"int_{i}" for i in range(13))
CATEGORICAL_COLUMNS = tuple(f"cat_{i}" for i in range(26))
COLUMNS = (LABEL, *NUMERIC_COLUMNS, *CATEGORICAL_COLUMNS)
MISSING = -1


@dataclass(frozen=True)
class ClickLog:
    labels: np.ndarray  # [n] int8: 0, 1, or MISSING where labels were not read
    numbers: np.ndarray  # [n, 13] float32, NaN where missing
    categories: np.ndarray  # [n, 26] int64, MISSING where missing

    @staticmethod
    def join(parts: Sequence["ClickLog"]) -> "ClickLog":
        return ClickLog(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.categories for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> "ClickLog":
        return ClickLog(self.labels[rows], self.numbers[rows], self.categories[rows])

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for array in self.labels, self.numbers, self.categories:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

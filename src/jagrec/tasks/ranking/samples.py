"""A ranking task's batches: for training, for validation, and for learning the held-out rows."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.data.batch import Batch
from jagrec.data.batching import Batcher
from jagrec.data.config import BagSizes
from jagrec.data.features import Features
from jagrec.data.preparing.newcomers import features_for_refit, rows_for_refit
from jagrec.data.preparing.prepared import Prepared
from jagrec.data.values.hashing import mixed

Use = Literal["train", "valid", "refit"]
_LAGGING_SHARE, _LONGEST_LAG = 0.75, 0.25  # Of the rows; and of the events.


class Samples(NamedTuple):
    batch: Batch
    rows: Tensor  # Their numbers in their part.


class Sampling:
    """Cuts prepared data into batches. `features` are those of the model that will be saved."""

    def __init__(
        self,
        prepared: Prepared,
        refit: bool,
        multi_hot: BagSizes | None,
        final: Features | None = None,
    ) -> None:
        """An update gives `final`: the features with the ids of the held-out rows."""
        train, valid = prepared.parts["train"], prepared.parts["valid"]
        self.features = final or prepared.features
        self.features = features_for_refit(self.features, valid) if refit else self.features
        self.batcher = Batcher(self.features, multi_hot)
        # Until the refit, the held-out rows are no events.
        known = prepared.features if final else self.features
        before = Batcher(replace(known, history=prepared.features.history), multi_hot)
        self.batchers = {"train": before, "valid": before, "refit": self.batcher}
        self.arrays = {"train": train, "valid": valid, "refit": rows_for_refit(valid)}
        self._events = prepared.rows("train") if self.features.history else 0
        if (history := prepared.features.history) and history.time is None:
            clock = len(history.clock) + np.arange(prepared.rows("valid"), dtype=np.float64)
            self.arrays["refit"]["clock"] = clock

    def count(self, use: Use) -> int:
        return len(self.arrays[use]["ids"])

    def of(self, use: Use, rows: np.ndarray) -> Samples:
        lags = self._lags(rows) if self._events and use != "valid" else None
        batch = self.batchers[use].batch(self.arrays[use], rows, lags)
        return Samples(batch, torch.from_numpy(rows))

    def every(self, use: Use, stride: int) -> Batch:
        """Return one batch of evenly spaced rows."""
        return self.of(use, np.arange(0, self.count(use), stride)).batch

    def _lags(self, rows: np.ndarray) -> np.ndarray:
        """A saved model's events end before the rows that it scores, so training mimics that."""
        chances = mixed(rows.astype(np.uint64) + np.uint64(1)) / 2.0**64
        shares = np.maximum(1 - chances / _LAGGING_SHARE, 0)
        return (shares * _LONGEST_LAG * self._events).astype(np.int64)

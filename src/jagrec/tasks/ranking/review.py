"""Examine the kept model on the validation rows: baselines, intervals, slices and importance."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.data import order
from jagrec.data.batch import Batch
from jagrec.data.columns.schema import CATEGORICAL
from jagrec.data.preparing.prepared import Prepared
from jagrec.tasks.ranking.findings import findings
from jagrec.tasks.ranking.importance import importances
from jagrec.tasks.ranking.linear_model import PENALTIES, LinearModel
from jagrec.tasks.ranking.samples import Sampling
from jagrec.tasks.ranking.validated import Validated, interval
from jagrec.tasks.task import Results

_BATCH, _FITTED_ROWS, _FITTED_VALUES = 4096, 1 << 18, 1 << 24
_PERIODS, _FEWEST_ROWS = 5, 30
KNOWN, NEW = "all ids known", "some id new"


class Review:
    """Every rank makes one, with the same calls of `score`."""

    def __init__(
        self,
        prepared: Prepared,
        sampling: Sampling,
        kept: Validated,
        score: Callable[[Batch], Tensor],
    ) -> None:
        self._prepared, self._sampling, self.kept = prepared, sampling, kept
        self._valid, schema = sampling.arrays["valid"], prepared.features.schema
        self.baselines = self._baselines()
        self.intervals = {name: interval(values) for name, values in kept.resampled.items()}
        self.importance = importances(schema, sampling.batchers["valid"], self._valid, kept, score)
        self.by_novelty = self._slices(dict(self._novelty()))
        self.over_time = self._slices(dict(self._periods()))
        self.with_fresh_events = self._with_fresh_events(score)
        self.findings = findings(prepared, kept, self.baselines, self.importance)

    def as_json(self) -> Results:
        names = (
            "intervals",
            "importance",
            "by_novelty",
            "over_time",
            "with_fresh_events",
            "findings",
        )
        return {name: found for name in names if (found := getattr(self, name)) is not None}

    def _batches(self, size: int = _BATCH) -> Iterator[np.ndarray]:
        return order.batches_of(self._sampling.count("valid"), size, None)

    def _baselines(self) -> dict[str, Validated]:
        sampling, objective = self._sampling, self.kept.objective
        means = torch.tensor([target.mean for target in objective.targets])
        constant = ((rows, means.repeat(len(rows), 1)) for rows in self._batches())
        first = sampling.of("train", np.arange(min(sampling.count("train"), _BATCH))).batch
        values = first.dense_features.numel() + len(first.sparse_features.values())
        most = min(_FITTED_ROWS, max(_FITTED_VALUES * len(first.labels) // values, 1))
        fitted = np.arange(0, sampling.count("train"), math.ceil(sampling.count("train") / most))
        model = LinearModel(sampling.of("train", fitted).batch, objective.targets)
        scores = [
            (rows, model.predict(sampling.of("valid", rows).batch))
            for rows in self._batches(4 * _BATCH)
        ]
        tried = (
            Validated(objective, self._valid, [(rows, found[i]) for rows, found in scores])
            for i in range(len(PENALTIES))
        )
        kind = "logistic" if any(target.is_binary for target in objective.targets) else "linear"
        return {
            "mean_label": Validated(objective, self._valid, constant),
            f"{kind}_regression": min(tried, key=lambda one: one.results[objective.loss_metric]),
        }

    def _novelty(self) -> Iterator[tuple[str, np.ndarray]]:
        """Only a vocabulary tells which ids training has given a row."""
        features = self._prepared.features
        if self._prepared.settings.id_map != "vocabulary" or not self._valid["ids"].shape[1]:
            return
        names = features.schema.names(CATEGORICAL)
        is_new = self._valid["ids"][self.kept.rows] < [
            one.unknown_rows for one in features.vocabularies[: len(names)]
        ]
        has_new = is_new.sum(axis=1) > 0
        yield from {KNOWN: ~has_new, NEW: has_new}.items()
        for name, chosen in zip(names, is_new.T, strict=True):
            if _FEWEST_ROWS <= chosen.sum() <= len(chosen) - _FEWEST_ROWS:
                yield f"{name} known", ~chosen
                yield f"{name} new", chosen

    def _periods(self) -> Iterator[tuple[str, np.ndarray]]:
        """Equal parts in order of time, or of the rows."""
        places, time = np.arange(len(self.kept.rows)), self._prepared.metadata.get("event_time")
        if time:
            columns = [name for name, _ in self._prepared.features.schema.number_inputs]
            places = self._valid["numbers"][self.kept.rows, columns.index(time)].argsort(
                kind="stable"
            )
        count = min(_PERIODS, len(places) // _FEWEST_ROWS)
        for number, part in enumerate(np.array_split(places, count) if count > 1 else (), 1):
            yield f"{number} of {count}", np.bincount(part, minlength=len(places)) > 0

    def _slices(self, masks: dict[str, np.ndarray]) -> dict[str, Results]:
        masks = {name: mask for name, mask in masks.items() if mask.any()}
        figures = self.kept.figures(np.array(list(masks.values()), float)) if masks else {}
        return {
            name: {"share": float(mask.mean())}
            | {key: figures[key][i].item() for key in self.kept.results}
            for i, (name, mask) in enumerate(masks.items())
        }

    def _with_fresh_events(self, score: Callable[[Batch], Tensor]) -> dict[str, Any] | None:
        """The metrics if each validation row also sees the validation rows before it."""
        batcher = copy.copy(self._sampling.batchers["valid"])
        if batcher.history is None:
            return None
        batcher.history = batcher.history.with_rows(self._valid)
        arrays = self._valid | {"clock": self._sampling.arrays["refit"]["clock"]}
        scores = ((rows, score(batcher.batch(arrays, rows))) for rows in self._batches())
        return Validated(self.kept.objective, self._valid, scores).results

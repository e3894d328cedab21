"""The ranking task, as the Trainer sees it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.data import order
from jagrec.data.batch import Batch
from jagrec.data.batching import Batcher
from jagrec.data.columns.survey import Report
from jagrec.data.config import LEARNED_MAPS
from jagrec.data.preparing.newcomers import features_for_refit, rows_for_refit
from jagrec.data.preparing.prepared import Prepared
from jagrec.metrics import Metrics
from jagrec.models.config import MODELS, RETRIEVAL_MODELS, ModelConfig
from jagrec.models.dlrm import DLRM
from jagrec.models.factories import import_factory
from jagrec.models.features import Factory
from jagrec.support.errors import InputError
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.interfaces import BuiltInTask
from jagrec.tasks.ranking import reporting
from jagrec.tasks.ranking.additive_start import start_additive
from jagrec.tasks.ranking.checks import check_loads, check_not_probabilities
from jagrec.tasks.ranking.dataset import Dataset, load_dataset
from jagrec.tasks.ranking.model import RankingModel, answers_in
from jagrec.tasks.ranking.network import build_network, outputs_of
from jagrec.tasks.ranking.objective import TITLES, objective_for
from jagrec.tasks.task import Part, Predictions, Results, Section

_BASELINE_BATCH = 1 << 20


class RankingTask(BuiltInTask):
    titles, saved_model, has_quick_batches = TITLES, RankingModel, True

    def __init__(self, dataset: Dataset, factory: Factory | None = None) -> None:
        """With no `factory`, the model is the one that the config names."""
        self._dataset, self._parts, self._factory = dataset, dataset.prepared.parts, factory
        self._objective = objective = objective_for(dataset.prepared.features)
        self.loss_metric, self.quality_metric = objective.loss_metric, objective.quality_metric
        self.loss_unit = objective.loss_unit
        self._has_checked_outputs = False

    @classmethod
    def applies_to(cls, config: TaskConfig) -> bool:
        return True

    @classmethod
    def from_files(
        cls, config: TaskConfig, report: Report, factory: Factory | None, fingerprint: str | None
    ) -> Self:
        return cls(load_dataset(config, report, fingerprint), factory)

    @classmethod
    def from_prepared(
        cls, folder: Path, names: Sequence[str], config: TaskConfig, factory: Factory | None
    ) -> Self:
        return cls(Dataset(Prepared.open(folder, verify=False), list(names)), factory)

    def settings(self) -> dict[str, Any]:
        return asdict(self._dataset.prepared.settings)

    def build_model(self, config: TaskConfig) -> nn.Module:
        if config.model in RETRIEVAL_MODELS or config.negatives or config.seen:
            given = "--seen" if config.seen else "--negatives" if config.negatives else config.model
            raise InputError(f"{given} is for retrieval. Name the columns with --user and --item.")
        prepared = self._dataset.prepared
        features = prepared.features
        if config.refit:
            features = features_for_refit(features, self._parts["valid"])
        if config.id_map in LEARNED_MAPS and not features.keeps_ids:
            raise InputError(f"the data has no column of ids for --id-map {config.id_map} to map.")
        id_map = config.id_map if features.keeps_ids else None
        settings, self._batcher = ModelConfig.within(config), Batcher(features, config.multi_hot)
        factory = self._factory or import_factory(str(config.model))
        self._build = functools.partial(build_network, factory, self._batcher, settings, id_map)
        network = self._build()
        if config.start == "additive" and isinstance(network, DLRM):
            start_additive(network, prepared)
        is_generated = not self._dataset.names
        self._model = RankingModel(
            settings, features, network, id_map, config.table_dtype, is_generated
        )
        return network

    def check_model(self, model: nn.Module) -> None:
        if self._model.config.model in MODELS:
            return
        inputs = self._model.random_inputs(16, 3)

        def run(network: nn.Module) -> Tensor:
            return replace(self._model, network=network).score_tensors(*inputs)

        check_loads(model, self._rebuilt, run)

    @functools.cached_property
    def _rebuilt(self) -> nn.Module:
        return self._build()

    def num_samples(self, part: Part) -> int:
        return self._dataset.prepared.rows(part)

    def batch(self, part: Part, indices: np.ndarray) -> Batch:
        return self._batcher.batch(self._parts[part], indices)

    def refit_batch(self, indices: np.ndarray) -> Batch:
        return self._batcher.batch(rows_for_refit(self._parts["valid"]), indices)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs = outputs_of(model, batch.dense_features, batch.sparse_features)
        if not self._has_checked_outputs:
            check_not_probabilities(outputs)
            self._has_checked_outputs = True
        return self._objective.losses(outputs, batch.labels)

    def weights(self, batch: Batch) -> Tensor | None:
        return None if batch.weights is None else batch.weights / self._model.features.weight_mean

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs = outputs_of(model, batch.dense_features, batch.sparse_features)
        if not (predictions := self._objective.predictions(outputs)).isfinite().all():
            return torch.full_like(predictions, math.nan)  # The trainer reports a divergence.
        return predictions

    def metrics(self, predictions: Predictions) -> Results:
        self._latest = self._measured(predictions)
        return self._latest.compute()

    def baselines(self) -> dict[str, Results]:
        mean = self._model.features.label_mean
        batches = order.batches_of(self.num_samples("valid"), _BASELINE_BATCH, None)
        constant = ((rows, torch.full([len(rows)], mean)) for rows in batches)
        return {"mean_label": self._measured(constant).compute()}

    def fingerprint(self) -> str:
        return self._dataset.prepared.fingerprint

    def introduction(self) -> list[str]:
        return list(reporting.introduction(self._dataset))

    def metadata(self) -> Results:
        prepared = self._dataset.prepared
        return {
            "data": self._dataset.names or "generated",
            "best_reachable_auc": self._dataset.best_reachable_auc,
            "skipped_rows": prepared.metadata["skipped_rows"],
            "giveaways": prepared.metadata.get("giveaways", []),
        }

    def summary(self) -> dict[str, str]:
        return reporting.summary(self.metadata())

    def report_sections(self) -> list[Section]:
        return reporting.sections(self._dataset, self._latest.calibration_curve())

    def to_stored(self, model: nn.Module) -> tuple[Results, dict[str, Tensor]]:
        return replace(self._model, network=model).to_stored()

    def _measured(self, predictions: Predictions) -> Metrics:
        metrics = self._model.new_metrics()
        for rows, scores in predictions:
            metrics.update(scores, *answers_in(self._parts["valid"], rows))
        return metrics

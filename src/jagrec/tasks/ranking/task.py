"""The ranking task, as the Trainer sees it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.data.batch import Batch
from jagrec.data.columns.survey import Report
from jagrec.data.config import LEARNED_MAPS
from jagrec.data.preparing.prepared import Prepared
from jagrec.data.updating.update import State
from jagrec.distributed.batches import move_batch
from jagrec.models.config import DEFAULT_MODEL, MODELS, RETRIEVAL_MODELS, ModelConfig
from jagrec.models.cross_stats.network import CrossStats, Training
from jagrec.models.dlrm import DLRM
from jagrec.models.factories import import_factory
from jagrec.models.features import Factory
from jagrec.support.errors import InputError
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.interfaces import BuiltInTask
from jagrec.tasks.ranking import reporting
from jagrec.tasks.ranking.additive_start import start_additive
from jagrec.tasks.ranking.blending import Blending
from jagrec.tasks.ranking.checks import check_loads, check_not_probabilities
from jagrec.tasks.ranking.dataset import Dataset, load_dataset
from jagrec.tasks.ranking.model import RankingModel
from jagrec.tasks.ranking.network import build_network, outputs_of
from jagrec.tasks.ranking.objective import Objective
from jagrec.tasks.ranking.review import Review
from jagrec.tasks.ranking.samples import Samples, Sampling
from jagrec.tasks.ranking.statistics import Statistics
from jagrec.tasks.ranking.validated import Validated
from jagrec.tasks.task import Part, Predictions, Results, Section

_ROWS_A_CROSS, _REFIT_PASSES = 250, 2
_LAYERS_BY_ROWS = {500_000: [128, 128], 5_000_000: [256, 128], math.inf: [512, 256]}


class RankingTask(BuiltInTask):
    saved_model, has_quick_batches = RankingModel, True

    def __init__(self, dataset: Dataset, factory: Factory | None = None) -> None:
        """With no `factory`, the model is the one that the config names."""
        self._dataset, self._factory = dataset, factory
        self._objective = objective = Objective(dataset.prepared.features)
        self.loss_metric, self.quality_metric = objective.loss_metric, objective.quality_metric
        self.loss_unit, self.titles = objective.loss_unit, objective.titles
        self._has_checked_outputs = False
        self._statistics: Statistics | None = None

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

    def defaults(self, given: Mapping[str, Any]) -> Results:
        """The default model's size and regularisation follow the number of rows."""
        is_for_dlrm = any(
            given[name] is not None for name in ("bottom_layers", "start", "multi_hot")
        )
        if (given["model"] or ("dlrm" if is_for_dlrm else DEFAULT_MODEL)) != DEFAULT_MODEL:
            return {}
        rows = self.num_samples("train")
        return {
            "model": DEFAULT_MODEL,
            "top_layers": next(sizes for most, sizes in _LAYERS_BY_ROWS.items() if rows < most),
            "crosses": min(rows // _ROWS_A_CROSS, 64 if rows < 100_000 else 32),
            "dropout": round(0.2 * min((200_000 / rows) ** 0.5, 1), 2),
            "epochs": min(max(200_000 // rows, 10), 30),
            # Few validation rows give a noisy loss.
            "patience": 6 if rows < 100_000 and not given["target_auc"] else None,
        }

    def build_model(self, config: TaskConfig) -> nn.Module:
        if config.model in RETRIEVAL_MODELS or config.negatives or config.seen:
            given = "--seen" if config.seen else "--negatives" if config.negatives else config.model
            raise InputError(f"{given} is for retrieval, which has --user, --item and no label.")
        prepared, settings = self._dataset.prepared, ModelConfig.within(config)
        self._sampling = sampling = self._sampling_for(config)
        self._is_refitted = bool(config.refit)
        features, fitted = sampling.features, {}
        if config.id_map in LEARNED_MAPS and not features.keeps_ids:
            raise InputError(f"the data has no column of ids for --id-map {config.id_map} to map.")
        id_map = config.id_map if features.keeps_ids else None
        if config.model == DEFAULT_MODEL:
            self._statistics, self._blending = self._fit_encoder(config, not id_map)
            fitted, self.shares_random_numbers = self._statistics.fitted, True
        factory = self._factory or import_factory(str(config.model))
        self._build = functools.partial(
            build_network, factory, sampling.batcher, settings, id_map, fitted
        )
        network = self._build()
        if config.start == "additive" and isinstance(network, DLRM) and not config.from_run:
            start_additive(network, prepared)
        if isinstance(network, CrossStats):
            outputs = [target.mean_output for target in self._objective.targets]
            network.skip.bias.data.copy_(torch.tensor(outputs))
        is_generated = not self._dataset.names
        self._model = RankingModel(
            settings, features, network, id_map, config.table_dtype, is_generated
        )
        return network

    def _sampling_for(self, config: TaskConfig) -> Sampling:
        return Sampling(self._dataset.prepared, bool(config.refit), config.multi_hot)

    def _fit_encoder(self, config: TaskConfig, has_rows: bool) -> tuple[Statistics, Blending]:
        about = has_rows and not config.multi_hot, config.crosses or 0, bool(config.refit)
        statistics = Statistics.first(self._sampling, *about)
        return statistics, Blending(self._sampling, statistics, self._objective.targets)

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

    def batch(self, part: Part, indices: np.ndarray) -> Samples:
        return self._sampling.of(part, indices)

    def start_refit(self, kept_epochs: float) -> tuple[int, int]:
        if self._statistics and isinstance(network := self._model.network, CrossStats):
            self._statistics.count(network.encoder, "refit")
            self._blending.refit(network.encoder)
            return self.num_samples("valid"), min(math.ceil(kept_epochs), _REFIT_PASSES)
        return super().start_refit(kept_epochs)

    def refit_batch(self, indices: np.ndarray) -> Samples:
        return self._sampling.of("refit", indices)

    def loss(self, model: nn.Module, batch: Samples) -> Tensor:
        training = []
        if self._statistics and isinstance(model, CrossStats):
            own, hidden = self._statistics.own(batch), self._statistics.hidden_ids(batch.batch)
            training.append(Training(own, hidden, model.masks_for(batch.rows)))
        outputs = self._outputs(model, batch.batch, *training)
        if not self._has_checked_outputs:
            check_not_probabilities(outputs)
            self._has_checked_outputs = True
        return self._objective.losses(outputs, batch.batch.labels)

    def weights(self, batch: Samples) -> Tensor | None:
        weights = batch.batch.weights
        return None if weights is None else weights / self._model.features.weight_mean

    def start_validation(self, model: nn.Module) -> None:
        if isinstance(model, CrossStats) and isinstance(live := self._model.network, CrossStats):
            live.encoder.blend.copy_(self._blending.shares_for(model))
            model.encoder.blend.copy_(live.encoder.blend)

    def predict(self, model: nn.Module, batch: Samples) -> Tensor:
        predictions = self._objective.predictions(self._outputs(model, batch.batch))
        if not predictions.isfinite().all():
            return torch.full_like(predictions, math.nan)  # The trainer reports a divergence.
        return predictions

    def metrics(self, predictions: Predictions) -> Results:
        self._latest = Validated(self._objective, self._sampling.arrays["valid"], predictions)
        return self._latest.results

    def review(self, model: nn.Module) -> None:
        device = next(model.parameters()).device

        def score(batch: Batch) -> Tensor:
            return self._objective.predictions(
                self._outputs(model, move_batch(batch, device))
            ).cpu()

        self._review = Review(self._dataset.prepared, self._sampling, self._latest, score)

    def baselines(self) -> dict[str, Results]:
        return {name: found.results for name, found in self._review.baselines.items()}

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
            **({"joins": joins} if (joins := prepared.metadata.get("side_tables")) else {}),
            **self._review.as_json(),
        }

    def summary(self) -> dict[str, str]:
        return reporting.summary(self.metadata())

    def closing_rows(self) -> dict[str, str]:
        return reporting.closing_rows(self._review)

    def report_sections(self) -> list[Section]:
        return reporting.sections(self._dataset, self._review)

    def to_stored(self, model: nn.Module) -> tuple[Results, dict[str, Tensor]]:
        return replace(self._model, network=model).to_stored()

    def state(self) -> State:
        metadata, parts = self._dataset.prepared.metadata, ["train", "valid"]
        facts = {
            "learnt": metadata.get("learnt"),
            "quality": self._latest.results,
            "event_time": metadata.get("event_time"),
            "unknown_shares": metadata["unknown_shares"]["valid"],
            "shares_are_of_later_rows": metadata.get("split") == "time",
            "rows": sum(map(self._dataset.prepared.rows, parts[: 1 + self._is_refitted])),
        }
        return State({k: v for k, v in facts.items() if v is not None}) | self._state_of_encoder()

    def _state_of_encoder(self) -> State:
        if self._statistics is None:
            return State()
        facts = {"stride": self._statistics.stride, "penalties": self._blending.penalties}
        return State(facts, {"cells": self._statistics.members})

    def _outputs(self, model: nn.Module, batch: Batch, *more: Any) -> Tensor:
        labels = len(self._objective.targets)
        return outputs_of(model, batch.dense_features, batch.sparse_features, labels, *more)

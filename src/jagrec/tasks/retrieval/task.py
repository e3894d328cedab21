"""The retrieval task, as the Trainer sees it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.events.catalogue import Catalogue
from jagrec.data.events.histories import Histories
from jagrec.data.events.reading import with_event_columns
from jagrec.data.events.tokens import Tokens
from jagrec.data.preparing.cache import load_prepared
from jagrec.data.preparing.prepared import FORMAT, Prepared, is_prepared
from jagrec.data.updating.update import State
from jagrec.models.config import RETRIEVAL_MODELS, ModelConfig
from jagrec.models.features import Factory
from jagrec.models.retriever import Retriever
from jagrec.support.errors import InputError
from jagrec.support.settings import flag
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.interfaces import BuiltInTask
from jagrec.tasks.retrieval import reporting
from jagrec.tasks.retrieval.fitting import Fit
from jagrec.tasks.retrieval.model import RetrievalModel
from jagrec.tasks.retrieval.network import all_item_vectors, build_network
from jagrec.tasks.retrieval.softmax import Negatives, target_losses
from jagrec.tasks.retrieval.trends import Trends
from jagrec.tasks.retrieval.validation import TITLES, Validation
from jagrec.tasks.retrieval.windows import Inputs, WindowBatch, inputs_of, window_batch, windows_of
from jagrec.tasks.task import Part, Predictions, Results, Section

_REPEATS_TO_ALLOW = 0.03
_DIM, _NEGATIVES, _TABLE_RATE = 64, 1024, 25
_TARGETS_A_STEP, _TARGETS_A_RUN, _VALIDATIONS = 2048, 7_000_000, 12
_REFIT_SHARE = 0.3
_FOR_RANKING = "preset", "target_auc", "precision", "multi_hot", "bottom_layers", "top_layers"


class RetrievalTask(BuiltInTask):
    titles, saved_model, quality_metric = TITLES, RetrievalModel, "ndcg@10"
    trains_tables_alone, has_sparse_batches, shares_random_numbers = False, False, True

    def __init__(
        self,
        prepared: Prepared,
        names: Sequence[str],
        config: TaskConfig,
        note: str = "",
        blend: Fit | None = None,
    ) -> None:
        self._prepared, self._names, self._note = prepared, list(names), note
        self._catalogue = Catalogue.from_stored(prepared.metadata["catalogue"], prepared.tensors)
        events, counts = prepared.parts["events"], prepared.metadata["events"]
        self._all = Histories.between(events["bounds"], events["items"], events["times"])
        self._known = Histories(self._all.starts, events["known"], events["items"], events["times"])
        self._model_name = config.model or "sasrec"
        self._max_len = config.max_len or RETRIEVAL_MODELS[self._model_name]["max_len"]
        self._windows = self._training_windows()
        self._targets = int((self._windows[:, 3] - self._windows[:, 2]).sum())
        self._trends = self._trends_of(self._known)
        self._seen = config.seen or "auto"
        if self._seen == "auto":
            self._seen = "allow" if counts["repeat_share"] >= _REPEATS_TO_ALLOW else "exclude"
        self._validation = Validation(
            self._known,
            self._all.ends,
            self._trends,
            self._catalogue.is_joined,
            self._seen == "allow",
            blend,
        )
        self._has_times = self._catalogue.order == "times" and self._model_name == "hstu"

    def _training_windows(self) -> np.ndarray:
        return windows_of(self._known, self._max_len)

    @classmethod
    def applies_to(cls, config: TaskConfig) -> bool:
        if len(config.data) == 1 and is_prepared(folder := Path(config.data[0])):
            return FORMAT.document(folder).exists() and "events" in FORMAT.load_metadata(folder)
        return with_event_columns(config).is_for_retrieval

    @classmethod
    def from_files(
        cls, config: TaskConfig, report: Report, factory: Factory | None, fingerprint: str | None
    ) -> Self:
        check_settings(config)
        if not config.data:
            raise InputError("retrieval needs a log of events. Name its files.")
        prepared, note = load_prepared(DataConfig.within(config), report)
        return cls(prepared, config.data, config, note)

    @classmethod
    def from_prepared(
        cls, folder: Path, names: Sequence[str], config: TaskConfig, factory: Factory | None
    ) -> Self:
        check_settings(config)
        return cls(Prepared.open(folder, verify=False), names, config)

    def settings(self) -> dict[str, Any]:
        return asdict(self._prepared.settings)

    def defaults(self, given: Mapping[str, Any]) -> Results:
        is_usual = given["optimizer"] == "adam" and "adagrad" in given["table_optimizer"]
        per_step = min(max(self._targets / 32, 64), _TARGETS_A_STEP)
        batch_size = given["batch_size"] or max(
            round(per_step * len(self._windows) / self._targets), 1
        )
        epochs = given["epochs"] or min(max(_TARGETS_A_RUN // self._targets, 3), 60)
        steps = epochs * math.ceil(len(self._windows) / batch_size)
        return {
            "model": self._model_name,
            "embedding_dim": _DIM,
            "negatives": _NEGATIVES,
            "batch_size": batch_size,
            "epochs": epochs,
            "eval_every": math.ceil(steps / _VALIDATIONS),
            "table_lr": given["lr"] * _TABLE_RATE if is_usual else None,
        }

    def build_model(self, config: TaskConfig) -> nn.Module:
        self._config, self._is_refitted = config, bool(config.refit)
        self._id_map = None if config.id_map in (None, "vocabulary") else config.id_map
        self._negatives = Negatives(self._trends.counts[:, 0], config.negatives or _NEGATIVES)
        self._table_rows = config.table_rows if self._id_map else None
        return build_network(config, self._catalogue, self._id_map, self._table_rows)

    def num_samples(self, part: Part) -> int:
        return len(self._windows) if part == "train" else len(self._validation.before)

    def batch(self, part: Part, indices: np.ndarray) -> WindowBatch | Inputs:
        if part == "train":
            return window_batch(self._known, self._windows[indices], self._has_times)
        now = self._trends.now if self._has_times else None
        return inputs_of(self._validation.before[indices], self._max_len, now)

    def loss(self, model: nn.Module, batch: WindowBatch) -> Tensor:
        assert isinstance(model, Retriever)
        losses = target_losses(model, batch, self._negatives) * (len(self._windows) / self._targets)
        return losses.new_zeros(len(batch.inputs.lengths)).index_add(0, batch.owners, losses)

    def start_validation(self, model: nn.Module) -> None:
        assert isinstance(model, Retriever)
        self._vectors = all_item_vectors(model, self._trends.counts[:, 0] > 0)

    def predict(self, model: nn.Module, batch: Inputs) -> Tensor:
        vectors = self._vectors[batch.items.cpu()].to(batch.items.device)
        return model(vectors, batch.lengths, batch.times, only_last=True)

    def metrics(self, predictions: Predictions) -> Results:
        queries = torch.cat([q for _, q in predictions])
        return self._validation.measure(queries, self._vectors)

    def baselines(self) -> dict[str, Results]:
        return self._validation.baselines

    def start_refit(self, kept_epochs: float) -> tuple[int, int]:
        """Go on over all events. One pass over the new ones would leave them far less learned."""
        self._refit_windows = windows_of(self._all, self._max_len)
        self._negatives = Negatives(self._all_trends.counts[:, 0], self._config.negatives or 1)
        return len(self._refit_windows), math.ceil(_REFIT_SHARE * kept_epochs)

    def refit_batch(self, indices: np.ndarray) -> WindowBatch:
        return window_batch(self._all, self._refit_windows[indices], self._has_times)

    def fingerprint(self) -> str:
        return self._prepared.fingerprint

    def describe_samples(self) -> str:
        counts = self._prepared.metadata["events"]
        return (
            f"{counts['train_events']:,} events in {len(self._windows):,} windows, validating on "
            f"the next events of {self.num_samples('valid'):,} users"
        )

    def introduction(self) -> list[str]:
        return reporting.introduction(self._prepared.metadata, self._seen, self._config, self._note)

    def metadata(self) -> Results:
        metadata = self._prepared.metadata
        return {
            "task": "retrieval",
            "data": self._names,
            **metadata["events"],
            "skipped_rows": metadata["skipped_rows"],
            "split": metadata["split"],
            "seen": self._seen,
            "scored_users": self.num_samples("valid"),
            "verdict": reporting.verdict(self._validation.latest, self.baselines()),
            "by_history_length": self._validation.by_history_length(),
            "blend": self._validation.fitted().blend.weights,
        }

    def summary(self) -> dict[str, str]:
        return reporting.summary(self.metadata())

    def report_sections(self) -> list[Section]:
        notices = self._prepared.metadata["notices"]
        return reporting.sections(self._validation, self._catalogue, self.metadata(), notices)

    def to_stored(self, model: nn.Module) -> tuple[Results, dict[str, Tensor]]:
        assert isinstance(model, Retriever)
        # Validation files often serve as a test, so without a refit the model does not hold them.
        is_whole = self._is_refitted or self._prepared.metadata["split"] is not None
        return RetrievalModel(
            config=ModelConfig.within(self._config),
            network=model,
            catalogue=self._catalogue,
            histories=self._all if is_whole else self._known,
            trends=self._all_trends if is_whole else self._trends,
            is_trained=(self._all_trends if self._is_refitted else self._trends).counts[:, 0] > 0,
            blend=self._validation.fitted().blend,
            seen=self._seen,
            id_map=self._id_map,
            table_rows=self._table_rows,
            table_dtype=self._config.table_dtype,
        ).to_stored()

    def state(self) -> State:
        fitted = self._validation.fitted()
        facts = {"learnt": self._prepared.metadata.get("learnt"), "blend_users": fitted.users}
        tokens = Tokens.from_stored(self._prepared.metadata, self._prepared.tensors)
        return State(facts, {"blend_precision": fitted.precision}) | State(*tokens.to_stored())

    @functools.cached_property
    def _all_trends(self) -> Trends:
        return self._trends_of(self._all)

    def _trends_of(self, log: Histories) -> Trends:
        return Trends.of(log, len(self._catalogue.items), self._catalogue.order != "positions")


def check_settings(config: TaskConfig) -> None:
    given, usual = asdict(config), asdict(type(config)())
    for name in _FOR_RANKING:
        if given.get(name) != usual.get(name):
            raise InputError(f"{flag(name)} is for ranking, and this is retrieval. Leave it out.")
    if config.model not in (None, *RETRIEVAL_MODELS):
        names = ", ".join(RETRIEVAL_MODELS)
        raise InputError(
            f"--model {config.model} is for ranking. For retrieval, choose from {names}."
        )

"""The ranking task of an update."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.preparing.staging import Inputs, own_times
from jagrec.data.updating.admission import Rules
from jagrec.data.updating.mistakes import changed_mapped_ids, refuse
from jagrec.data.updating.rows import RowUpdate, prepare_rows
from jagrec.data.updating.update import State
from jagrec.models.cross_stats.encoder import Encoder
from jagrec.models.features import Factory
from jagrec.support.files import temporary_folder, writing_errors
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.ranking import reporting
from jagrec.tasks.ranking.blending import Blending, Earlier
from jagrec.tasks.ranking.dataset import Dataset
from jagrec.tasks.ranking.known_ids import UnknownShares, tables_of
from jagrec.tasks.ranking.model import RankingModel
from jagrec.tasks.ranking.objective import Measurement
from jagrec.tasks.ranking.samples import Sampling
from jagrec.tasks.ranking.statistics import Statistics
from jagrec.tasks.ranking.task import RankingTask
from jagrec.tasks.ranking.validated import Validated
from jagrec.tasks.task import Results, Section
from jagrec.tasks.updates import Comparison, Previous, UpdateTask

_ENCODER = "weights/encoder."
_FLIPPED_DEVIATIONS, _CLEAR_AUC = 3, 0.6


class _Prepared(NamedTuple):
    update: RowUpdate
    held_out: np.ndarray  # The previous model's predictions.


class RankingUpdate(UpdateTask, RankingTask):
    update: RowUpdate

    def __init__(
        self, previous: Previous, prepared: _Prepared, names: Sequence[str], factory: Factory | None
    ) -> None:
        super().__init__(Dataset(prepared.update.prepared, list(names)), factory)
        self.previous, self.update = previous, prepared.update
        scores = [(np.arange(len(prepared.held_out)), torch.from_numpy(prepared.held_out))]
        self._before = Validated(self._objective, self.update.prepared.parts["valid"], scores)

    @classmethod
    def prepare(
        cls, previous: Previous, config: TaskConfig, inputs: tuple[Inputs, Inputs], report: Report
    ) -> _Prepared:
        model, options = previous.model, DataConfig.within(config)
        assert isinstance(model, RankingModel)
        state = State(_assumed_facts(previous, model)) | previous.state
        rules = Rules(
            len(state.days) + 1, config.min_count or 1, config.max_idle, config.table_rows
        )
        about = model.features, model.speller, state, options, inputs, rules
        with temporary_folder() as folder, writing_errors(folder):
            update = prepare_rows(*about, (bool(config.refit), config.force), folder, report)
        measured, held_out, first = Measurement(model.objective), [], 0
        mapped = enumerate(model.features.id_columns if model.features.keeps_ids else ())
        unknown = UnknownShares({name: model.known_ids(i) for i, name in mapped})
        with warnings.catch_warnings(action="ignore"):  # Preparing has given the same ones.
            for arrays, scores in model.score_files(
                [*inputs[0].sources, *inputs[1].sources], options
            ):
                rows = np.arange(len(scores))
                own = rows[first + rows < update.training_rows]
                measured.add(torch.from_numpy(scores[own]), arrays, own)
                unknown.add(arrays)
                held_out.append(scores[update.is_held_out[first + rows]])
                report("Scoring with the previous model", first := first + len(rows))
        update.day["before"] = measured.results()
        update.day["drift"]["unknown_ids"] |= unknown.shares()
        mistakes = [
            *_changed_columns(unknown, state, inputs[0].origin),
            *_flipped_labels(state.facts["quality"], update, inputs[0].origin),
        ]
        update.prepared.metadata["notices"].extend(refuse(mistakes, config.force))
        return _Prepared(update, np.concatenate(held_out))

    @classmethod
    def of(
        cls,
        previous: Previous,
        prepared: _Prepared,
        names: Sequence[str],
        config: TaskConfig,
        factory: Factory | None,
    ) -> Self:
        return cls(previous, prepared, names, factory)

    def defaults(self, given: Mapping[str, Any]) -> Results:
        return {"epochs": 1, "patience": 0}

    def _sampling_for(self, config: TaskConfig) -> Sampling:
        prepared, final = self.update.prepared, self.update.final
        return Sampling(prepared, bool(config.refit), config.multi_hot, final)

    def _fit_encoder(self, config: TaskConfig, has_rows: bool) -> tuple[Statistics, Blending]:
        tensors, state = self.previous.tensors, self.previous.state
        fitted = {k.removeprefix(_ENCODER): t for k, t in tensors.items() if k.startswith(_ENCODER)}
        earlier = fitted, state.arrays["cells"], state.facts["stride"]
        freed = dict(enumerate(self.update.freed.values()))
        statistics = Statistics.carried(self._sampling, earlier, freed, bool(config.refit))
        before = {name: tensor.clone() for name, tensor in statistics.fitted.items()}
        statistics.count(Encoder(statistics.fitted), "train")
        prior = Earlier(before, state.facts["penalties"], state.facts["rows"])
        return statistics, Blending(self._sampling, statistics, self._objective.targets, prior)

    def has_filled(self, key: str) -> bool:
        return self._statistics is not None and key.startswith("encoder.")

    def freed_rows(self, model: nn.Module) -> Iterator[tuple[nn.Module, str, np.ndarray]]:
        batcher, freed = self._sampling.batcher, list(self.update.freed.values())
        if batcher.history is not None and freed:
            freed += [freed[batcher.history.item]] * (len(batcher.keys) - len(freed))
        for key, rows, size in zip(batcher.keys, freed, batcher.table_rows, strict=False):
            for _, collection, position in (found := tables_of(model, key)):
                yield collection, collection.configs[position].name, rows
            # A user's model may have PyTorch's own tables, which only their size ties to a column.
            for part in () if found else model.modules():
                if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.num_embeddings == size:
                    yield part, key, rows

    def comparison(self) -> Comparison:
        name = self.loss_metric
        gaps = self._latest.resampled[name] - self._before.resampled[name]
        losses = self._before.results[name], self._latest.results[name]
        rows = int(self.update.is_held_out.sum())
        return Comparison(name, *losses, True, float(np.nanstd(gaps)), rows)

    def review(self, model: nn.Module) -> None:
        """A day's held-out rows are too few for the review of a first run."""

    def baselines(self) -> dict[str, Results]:
        return {"previous_model": self._before.results}

    def metadata(self) -> Results:
        return {
            "data": self._dataset.names,
            "skipped_rows": self.update.prepared.metadata["skipped_rows"],
            "updates": self.days(),
        }

    def summary(self) -> dict[str, str]:
        return reporting.summary({"best_reachable_auc": None, "giveaways": []} | self.metadata())

    def closing_rows(self) -> dict[str, str]:
        return self.update_rows()

    def report_sections(self) -> list[Section]:
        return [replace(self.days_section(), notices=self.update.prepared.metadata["notices"])]

    def state(self) -> State:
        return self.update.state | self._state_of_encoder() | State({"days": self.days()})


def _assumed_facts(previous: Previous, model: RankingModel) -> dict[str, Any]:
    """Return what format 1 does not record, as far as the model and its validation tell."""
    schema, latest = model.features.schema, None
    times, kept = own_times(schema), previous.kept
    time = times[0] if len(times) == 1 and previous.settings.split == "time" else None
    if time:
        most = model.features.dense.scaling[
            1, [name for name, _ in schema.number_inputs].index(time)
        ]
        latest = float(np.nextafter(most, -np.inf))  # It was rounded to a float32.
    rows = kept["rows"] if kept else previous.state.facts["rows"]
    return {
        "learnt": {"marks": {}, "latest": latest},
        "event_time": time,
        "unknown_shares": [len(one.values) / rows for one in model.features.vocabularies],
        "rows": rows,
        "quality": kept,
    }


def _changed_columns(unknown: UnknownShares, state: State, origin: str) -> Iterator[str]:
    """Before the first update it is not known which columns, such as sessions, are always new."""
    usual = state.days[-1]["drift"]["unknown_ids"] if state.days else {}
    for name, share in unknown.shares().items():
        yield from changed_mapped_ids(origin, name, unknown.totals[name], share, usual.get(name, 1))


def _flipped_labels(usual: Results, update: RowUpdate, origin: str) -> Iterator[str]:
    """The held-out rows would not show this, since theirs are flipped too."""
    labels = update.prepared.parts["train"]["labels"]
    labels = labels.reshape(len(labels), -1)
    names = [name for name in update.day["before"] if name.rpartition("/")[2] == "auc"]
    binary = [one.is_binary for one in update.final.schema.labels]
    for name, column in zip(names, labels.T[binary], strict=True):
        rarer, auc = min((column == 0).sum(), (column == 1).sum()), update.day["before"][name]
        least = 0.5 - _FLIPPED_DEVIATIONS / np.sqrt(6 * max(rarer, 1))  # What chance could give.
        if (usual.get(name) or 0) > _CLEAR_AUC and auc < least:
            yield (
                f"{origin}: the labels look flipped. The previous model's {name} on them is "
                f"{auc:.3f}, and was {usual[name]:.3f} in the first run."
            )

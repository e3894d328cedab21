"""The retrieval task of an update."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.events.histories import Histories
from jagrec.data.preparing.staging import Inputs
from jagrec.data.updating.admission import Rules
from jagrec.data.updating.events import EventUpdate, prepare_events
from jagrec.data.updating.update import State
from jagrec.metrics.lists import list_metrics, per_user
from jagrec.models.features import Factory
from jagrec.models.retriever import Retriever
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.retrieval import reporting
from jagrec.tasks.retrieval.fitting import Fit, evidence_of, fit
from jagrec.tasks.retrieval.model import RetrievalModel
from jagrec.tasks.retrieval.task import RetrievalTask, check_settings
from jagrec.tasks.retrieval.validation import TOP
from jagrec.tasks.retrieval.windows import windows_of
from jagrec.tasks.task import Results, Section
from jagrec.tasks.updates import Comparison, Previous, UpdateTask

_PASSES = 4  # Over the new windows, in an epoch.
_REPLAYED = 1  # Earlier targets for each new one.
_BLEND_USERS = 2000  # The most that earlier evidence counts for.
_SCORED_USERS = 20_000


class _Prepared(NamedTuple):
    update: EventUpdate
    blend: Fit


class RetrievalUpdate(UpdateTask, RetrievalTask):
    update: EventUpdate

    def __init__(
        self, previous: Previous, prepared: _Prepared, names: Sequence[str], config: TaskConfig
    ) -> None:
        assert isinstance(previous.model, RetrievalModel)
        self.previous, self.update, self._old = previous, prepared.update, previous.model
        seen = self._old.seen if config.seen in (None, "auto") else config.seen
        config = config.updated({"seen": seen})
        super().__init__(self.update.prepared, names, config, blend=prepared.blend)

    @classmethod
    def prepare(
        cls, previous: Previous, config: TaskConfig, inputs: tuple[Inputs, Inputs], report: Report
    ) -> _Prepared:
        check_settings(config)
        model, state = previous.model, previous.state
        assert isinstance(model, RetrievalModel)
        # An id map would take a number's next owner for its last.
        most, is_mapped = None if model.id_map else config.table_rows, bool(model.id_map)
        rules = Rules(len(state.days) + 1, 1, config.max_idle, most, reuses_places=not is_mapped)
        about = model.catalogue, model.histories, state, DataConfig.within(config), inputs
        update = prepare_events(*about, rules, config.force)
        report("Scoring with the previous model", update.day["rows"])
        prior = Fit(model.blend, state.arrays["blend_precision"], state.facts["blend_users"])
        return _Prepared(update, _judged_by(model, update, prior.faded(_BLEND_USERS)))

    @classmethod
    def of(
        cls,
        previous: Previous,
        prepared: _Prepared,
        names: Sequence[str],
        config: TaskConfig,
        factory: Factory | None,
    ) -> Self:
        return cls(previous, prepared, names, config)

    def defaults(self, given: Mapping[str, Any]) -> Results:
        steps = math.ceil(len(self._windows) / given["batch_size"])
        return {"epochs": 1, "patience": 0, "eval_every": steps}

    def _training_windows(self) -> np.ndarray:
        return self._mixed(self._known, self.update.firsts)

    def start_refit(self, kept_epochs: float) -> tuple[int, int]:
        super().start_refit(kept_epochs)
        self._refit_windows = self._mixed(self._all, self._known.ends)
        return len(self._refit_windows), math.ceil(kept_epochs)

    def _mixed(self, log: Histories, firsts: np.ndarray) -> np.ndarray:
        """Return the windows of the events from `firsts` on, and others against forgetting."""
        windows = windows_of(log, self._max_len)
        owners = log.ends.searchsorted(windows[:, 0], "right")
        new = windows.copy()
        new[:, 2] = np.maximum(new[:, 2], firsts[owners])
        new = np.tile(new[new[:, 2] < new[:, 3]], (_PASSES, 1))
        random = np.random.default_rng([len(self.update.state.days), len(new)])
        others = random.permutation(windows)
        wanted = _REPLAYED * (new[:, 3] - new[:, 2]).sum()
        count = (others[:, 3] - others[:, 2]).cumsum().searchsorted(wanted) + 1
        return np.r_[new, others[:count]]

    def freed_rows(self, model: nn.Module) -> Iterator[tuple[nn.Module, str, np.ndarray]]:
        assert isinstance(model, Retriever)
        for rows in self.update.freed.values():
            yield model.items, "item", rows

    def comparison(self) -> Comparison:
        """The previous model gets the same histories, as far as it knows their items."""
        validation, old, name = self._validation, self._old, str(self.quality_metric)
        new = replace(self._known, starts=np.minimum(self.update.later, self._known.ends))
        _, items, times = _known_to(old, self.update, new).flat()
        ranker = replace(old.ranker, trends=old.trends.with_events(items, times))
        lists = ranker.lists(
            _known_to(old, self.update, validation.before), TOP, self._seen == "allow"
        )
        lists.items[np.isin(lists.items, self.update.new_items)] = -1
        before, after = (
            per_user(found, *validation.after.flat()[:2])[name]
            for found in (lists.items, validation.lists)
        )
        gaps = after - before
        error = gaps.std(ddof=1) / math.sqrt(len(gaps)) if len(gaps) > 1 else math.inf
        means = float(before.mean()), float(after.mean())
        return Comparison(name, *means, False, float(error), len(gaps))

    def introduction(self) -> list[str]:
        return [f"warning: {notice}" for notice in self._prepared.metadata["notices"]]

    def metadata(self) -> Results:
        return super().metadata() | {"updates": self.days()}

    def summary(self) -> dict[str, str]:
        rows = reporting.summary(self.metadata())
        del rows["Verdict"]  # A day's held-out users are too few for one.
        return rows

    def closing_rows(self) -> dict[str, str]:
        return self.update_rows()

    def report_sections(self) -> list[Section]:
        return [replace(self.days_section(), notices=self._prepared.metadata["notices"])]

    def state(self) -> State:
        own = {"learnt": self.update.state.facts["learnt"], "days": self.days()}
        return self.update.state | super().state() | State(own)


def _known_to(model: RetrievalModel, update: EventUpdate, histories: Histories) -> Histories:
    users, items, times = histories.flat()
    kept = (items < len(model.catalogue.items)) & ~np.isin(items, update.new_items)
    return Histories.grouped(users[kept], items[kept], times[kept], len(histories))


def _judged_by(model: RetrievalModel, update: EventUpdate, prior: Fit) -> Fit:
    """Score the model on the new events, which also are fair evidence for the blend."""
    events, allows_seen = update.prepared.parts["events"], model.allows_seen("auto")
    new, count, recent = update.new, len(model.histories), model.trends.popular_now()
    _, items, _ = _known_to(model, update, new).flat()
    moved = np.abs(np.bincount(items, minlength=len(recent)) / max(len(items), 1) - np.exp(recent))
    update.day["drift"]["popularity"] = float(moved.sum() / 2)
    users = np.flatnonzero((new.lengths[:count] > 0) & (model.histories.lengths > 0))
    users = np.random.default_rng(0).permutation(np.setdiff1d(users, update.new_users))
    users, update.day["before"] = np.sort(users[:_SCORED_USERS]), {}
    if not len(users):
        return prior
    before, ranker = model.histories[users], model.ranker
    lists = ranker.lists(before, TOP, allows_seen).items
    lists[np.isin(lists, update.new_items)] = -1
    update.day["before"] = list_metrics(
        lists, *new[users].flat()[:2], int(ranker.is_candidate.sum())
    )
    ends = np.maximum(events["known"], update.later)  # The held-out ones have to stay unseen.
    fresh = Histories(update.later, ends, events["items"], events["times"])
    after = _known_to(model, update, fresh[users])
    about = ranker.queries(before), ranker.vectors, model.trends, ranker.is_candidate, allows_seen
    return fit(evidence_of(before, after, *about), prior=prior)

"""What a task needs to go on from a finished run, and to judge the result."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from jagrec.data.columns.survey import Report
from jagrec.data.preparing.staging import Inputs
from jagrec.data.updating.update import State, Update
from jagrec.models.features import Factory
from jagrec.support.errors import printable
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.interfaces import BuiltInTask, SavedModel
from jagrec.tasks.task import Chart, Line, Results, Section, figure

_MARGIN, _STANDARD_ERRORS, _SHOWN_DAYS = 0.05, 3, 60


class Previous(NamedTuple):
    """The run that an update goes on from."""

    path: Path
    model: SavedModel
    tensors: Mapping[str, Tensor]
    version: str
    state: State
    settings: TaskConfig
    kept: Results  # Only for format 1, which has no state: the validation of its model.


class Comparison(NamedTuple):
    """One metric of the model before the update and after it, on the same held-out rows."""

    metric: str
    before: float
    after: float
    is_a_loss: bool
    standard_error: float  # Of the difference.
    samples: int

    def is_too_bad(self, margin: float | None) -> bool:
        """With no margin, it also allows for chance, which decides much among a day's few rows."""
        allowed = abs(self.before) * (_MARGIN if margin is None else margin)
        if margin is None:
            # With few samples the error is itself unsure, as Student's t has it.
            errors = _STANDARD_ERRORS * (1 + 4 / max(self.samples - 1, 1))
            allowed = max(allowed, errors * self.standard_error)
        return (self.after - self.before) * (1 if self.is_a_loss else -1) > allowed


class UpdateTask(BuiltInTask):
    """A task whose model starts as that of `previous`, with larger tables."""

    previous: Previous
    update: Update

    @classmethod
    @abstractmethod
    def prepare(
        cls, previous: Previous, config: TaskConfig, inputs: tuple[Inputs, Inputs], report: Report
    ) -> Any:
        """Read and check the new data, and score the previous model on it. Ranks get a pickle."""

    @classmethod
    @abstractmethod
    def of(
        cls,
        previous: Previous,
        prepared: Any,
        names: Sequence[str],
        config: TaskConfig,
        factory: Factory | None,
    ) -> Self:
        """Make the task from what `prepare` gave."""

    @abstractmethod
    def freed_rows(self, model: nn.Module) -> Iterator[tuple[nn.Module, str, np.ndarray]]:
        """Yield a collection, a table's name, and the rows that are to start afresh."""

    @abstractmethod
    def comparison(self) -> Comparison:
        """Compare the previous model with the one of the last call of `metrics`."""

    def has_filled(self, key: str) -> bool:
        """Whether `build_model` has carried this entry of the state_dict on itself."""
        return False

    def days(self) -> list[Results]:
        """Return the record of each update so far, with this one last."""
        found = self.comparison()
        today = {
            "number": len(self.update.state.days) + 1,
            "from_version": self.previous.version,
            "fingerprint": self.fingerprint(),
            **self.update.day,
            "held_out": {
                name: getattr(found, name)
                for name in ("metric", "before", "after", "standard_error")
            },
        }
        return [*self.update.state.days, today]

    def update_rows(self) -> dict[str, str]:
        """Return rows for the closing table."""
        today, name = self.days()[-1], str(self.quality_metric)
        held, title = today["held_out"], self.titles[name]
        return {
            "Update": f"number {today['number']:,}, from {self.previous.path}",
            "Before learning": f"{title} {figure(today['before'].get(name))} on the new data",
            "On the held-out rows": "{} {} before, and {} after; standard error {}".format(
                self.titles[held["metric"]],
                *(figure(held[key]) for key in ("before", "after", "standard_error")),
            ),
            "New ids": _counts(today["new_ids"]),
            "Evictions": _counts(today["evictions"]),
            "Drift": _drift(today["drift"]),
        }

    def days_section(self) -> Section:
        days, name = self.days(), str(self.quality_metric)
        title, held = self.titles[name], self.titles[days[-1]["held_out"]["metric"]]

        def chart(heading: str, unit: str, **lines: list[float | None]) -> Chart:
            points = {
                label: [
                    (day["number"], v) for day, v in zip(days, values, strict=True) if v is not None
                ]
                for label, values in lines.items()
            }
            return Chart(heading, "update", unit, [Line(*pair) for pair in points.items()])

        ids = {
            label: [float(sum(day[key].values())) for day in days]
            for label, key in (("new", "new_ids"), ("evicted", "evictions"))
        }
        rows = [
            [
                day["number"],
                "\n".join(Path(one).name for one in day["data"]),
                f"{day['rows']:,}",
                figure(day["before"].get(name)),
                f"{figure(day['held_out']['before'])} to {figure(day['held_out']['after'])}",
                *(_counts(day[key]) for key in ("new_ids", "evictions")),
                _drift(day["drift"]),
            ]
            for day in days[: -_SHOWN_DAYS - 1 : -1]
        ]
        header = ["Update", "Data", "Rows", f"{title} before", f"Held-out {held}"]
        return Section(
            "Day by day",
            "Each day's data is scored by the model of the day before, which has not seen it.",
            header=[*header, "New ids", "Evictions", "Drift"],
            rows=rows,
            charts=[
                chart(
                    f"{title} before learning", title, before=[d["before"].get(name) for d in days]
                ),
                chart("Ids", "ids", **ids),  # type: ignore[arg-type]
            ],
        )


def _counts(by_column: Mapping[str, int]) -> str:
    if not by_column:
        return "not counted"  # An id map has counters of its own.
    most = sorted((name for name in by_column if by_column[name]), key=lambda n: -by_column[n])
    shown = ", ".join(f"{printable(name, 40)} {by_column[name]:,}" for name in most[:3])
    return f"{shown}; {sum(by_column.values()):,} in all" if most[3:] else shown or "none"


def _drift(drift: Mapping[str, Any]) -> str:
    """Name the largest of each kind."""
    parts = []
    if shares := drift["unknown_ids"]:
        name = max(shares, key=shares.get)
        parts.append(f"{shares[name]:.1%} of {printable(name, 40)} unknown")
    if shifts := {name: v for name, v in drift.get("shifts", {}).items() if v is not None}:
        name = max(shifts, key=lambda name: abs(shifts[name]))
        parts.append(f"the mean of {printable(name, 40)} {shifts[name]:+.2f} deviations")
    if "popularity" in drift:
        parts.append(f"{drift['popularity']:.0%} of popularity has moved")
    return "; ".join(parts)

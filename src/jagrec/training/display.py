"""A run's progress: on standard error, or in one output of a notebook's cell."""

import contextlib
import datetime
import html
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.progress
from rich.console import Console

from jagrec.support.progress import SECONDS_BETWEEN_LINES
from jagrec.tables.configs import TableConfig
from jagrec.tasks.task import Task, figure
from jagrec.training.progress import Progress, Record
from jagrec.training.schedule import Schedule

_SECONDS_BETWEEN_REDRAWS = 0.5


class _Log:
    """Plain lines, for a file or a pipe."""

    has_bar = False

    def __init__(self, console: Console) -> None:
        self._console, self._last_output = console, time.monotonic()

    def say(self, text: str) -> None:
        self._console.print(text)
        self._last_output = time.monotonic()

    def advance(self, share: float, epoch: str, pace: str) -> None:
        if time.monotonic() - self._last_output > SECONDS_BETWEEN_LINES:
            self.say(f"{epoch}  {pace}")

    def showing_bar(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class _Terminal(_Log):
    has_bar = True

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        columns = "{task.description}", rich.progress.BarColumn(), "{task.fields[pace]}"
        self._bar = rich.progress.Progress(*columns, console=console, transient=True)
        self._task = self._bar.add_task("Loading the kernels", total=1, pace="")

    def advance(self, share: float, epoch: str, pace: str) -> None:
        self._bar.update(self._task, completed=share, description=epoch, pace=pace)

    def showing_bar(self) -> contextlib.AbstractContextManager[Any]:
        return self._bar


class _Notebook(_Log):
    """One output that is redrawn, which needs no widgets."""

    has_bar = True

    def __init__(self, console: Console) -> None:
        from IPython.display import DisplayHandle

        super().__init__(console)
        self._handle, self._text, self._bar = DisplayHandle(), "", ""
        self._show = self._handle.display

    def say(self, text: str) -> None:
        self._text += f"{text}\n"
        self._draw()

    def advance(self, share: float, epoch: str, pace: str) -> None:
        if time.monotonic() - self._last_output > _SECONDS_BETWEEN_REDRAWS:
            self._bar = f'{epoch} <progress value="{share:.3f}"></progress> {pace}'
            self._draw()

    @contextlib.contextmanager
    def showing_bar(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._bar = ""
            self._draw()

    def _draw(self) -> None:
        page = f"<pre>{html.escape(self._text)}{self._bar}</pre>"
        self._show({"text/html": page, "text/plain": self._text}, raw=True)
        self._show, self._last_output = self._handle.update, time.monotonic()


class Display:
    def __init__(self, task: Task, schedule: Schedule, is_silent: bool) -> None:
        self._task, self._schedule = task, schedule
        console = Console(
            stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=is_silent
        )
        kind = _Notebook if console.is_jupyter else _Terminal if console.is_terminal else _Log
        self._output = _Log(console) if is_silent else kind(console)
        self._first: tuple[int, float] | None = None  # A step, and when it ended.

    def say(self, text: str) -> None:
        self._output.say(text)

    def introduce(self, tables: Sequence[TableConfig], ranks: int) -> None:
        task, config, last_step = self._task, self._schedule.config, self._schedule.last_step
        for line in task.introduction():
            self.say(line)
        spread = f", over {ranks} ranks" if ranks > 1 else ""
        self.say(
            f"Training on {task.describe_samples()}. The tables have "
            f"{sum(table.num_embeddings for table in tables):,} rows; batches have "
            f"{config.batch_size:,}{spread}."
        )
        end_of_decay = (config.decay_start or 0) + (config.decay_steps or 0)
        if config.decay_steps and end_of_decay < last_step:
            self.say(
                f"warning: the rates are nearly 0 from step {end_of_decay:,} of {last_step:,}. "
                "Raise --decay-start, or pass --decay-steps 0."
            )
        if (config.warmup_steps or 0) > last_step:
            self.say(f"warning: the run ends after {last_step:,} steps, still warming up.")

    def resumed(self, run: Path, progress: Progress) -> None:
        if not progress.step:
            self.say(f"warning: {run} has no checkpoint, so training starts afresh.")
        elif reason := self._schedule.stop_reason(progress):
            is_at_target = progress.at_target(self._schedule.config.target_auc)
            remedy = "--target-auc" if is_at_target else "--epochs with --patience 0"
            self.say(f"Nothing is left to train: {reason}. To go on, raise {remedy}.")
        else:
            self.say(f"Resuming after step {progress.step:,}.")

    def training(self) -> contextlib.AbstractContextManager[Any]:
        return self._output.showing_bar()

    def advance(self, step: int) -> None:
        self._first = self._first or (step, time.monotonic())
        self._output.advance(step / self._schedule.last_step, self._epoch(step), self._pace(step))

    def validated(self, record: Record, is_best: bool) -> None:
        parts = [self._epoch(record["step"]), f"train loss {record['train_loss']:.4f}"]
        parts.append(f"valid loss {record['valid_loss']:.4f}")
        if name := self._task.quality_metric:
            parts.append(f"{self._task.titles.get(name, name)} {figure(record[name])}")
        parts.append("best" if is_best else "    ")
        if not self._output.has_bar:
            parts.append(self._pace(record["step"]))
        self.say("  ".join(parts))

    def _epoch(self, step: int) -> str:
        return f"epoch {self._schedule.epochs_after(step):5.2f}/{self._schedule.config.epochs}"

    def _pace(self, step: int) -> str:
        if self._first is None or self._first[0] == step:
            return ""
        schedule = self._schedule
        steps_per_second = (step - self._first[0]) / max(time.monotonic() - self._first[1], 1e-3)
        left = datetime.timedelta(seconds=round((schedule.last_step - step) / steps_per_second))
        rate = steps_per_second * schedule.samples_per_epoch / schedule.steps_per_epoch
        return f"{rate:,.0f} samples/s, at most {left} left"


def describe_metrics(metrics: Mapping[str, Any], titles: Mapping[str, str]) -> dict[str, str]:
    return {titles.get(name, name): figure(value) for name, value in metrics.items()}

"""What a person sees of a run: progress on standard error, and the closing summary."""

import contextlib
import datetime
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, NUMERIC, TIME
from jagrec.support.errors import printable
from jagrec.support.progress import SECONDS_BETWEEN_LINES
from jagrec.training.trainer import Trainer

TITLES = {
    **{"auc": "AUC", "log_loss": "Log loss", "ne": "NE", "calibration": "Calibration"},
    **{"rmse": "RMSE", "mae": "MAE", "mse": "MSE", "r2": "R2"},
}
_HELD_OUT = {"time": "the latest {:,}", "tail": "the last {:,}", "random": "{:,} random ones"}


class Display:
    def __init__(self, is_silent: bool) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=is_silent
        )
        columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[pace]}"))
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("Loading the kernels", total=None, pace="")
        self._first: tuple[int, float] | None = None
        self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        self._console.print(text)
        self._last_line = time.monotonic()

    def introduce(self, trainer: Trainer) -> None:
        data, ranks, schema = trainer.dataset, trainer.ranks.size, trainer.model.features.schema
        for notice in data.prepared.metadata["notices"]:
            self.say(f"warning: {notice}")
        for kind in NUMERIC, CATEGORICAL, MULTI_VALUED, TIME:
            if names := [printable(name) for name in schema.names(kind)]:
                self.say(f"{kind.capitalize()} ({len(names)}): {printable(', '.join(names), 160)}")
        held_out = _HELD_OUT.get(data.prepared.metadata.get("split") or "", "{:,}")
        if data.whence:
            self.say(data.whence)
        self.say(
            f"Training on {data.prepared.rows('train'):,} {'generated ' * data.is_generated}rows, "
            f"validating on {held_out.format(data.prepared.rows('valid'))}. The tables have "
            f"{sum(trainer.model.batcher.table_rows):,} rows; batches have "
            f"{trainer.batch_size:,}{f', over {ranks} ranks' * (ranks > 1)}."
        )
        config = trainer.config
        if config.decay_steps and (end := (config.decay_start or 0) + config.decay_steps) < (
            trainer.last_step
        ):
            self.say(
                f"warning: the rates are nearly 0 from step {end:,} of {trainer.last_step:,}. "
                "Raise --decay-start, or pass --decay-steps 0."
            )
        if (config.warmup_steps or 0) > trainer.last_step:
            self.say(f"warning: the run ends after {trainer.last_step:,} steps, still warming up.")
        labels = data.prepared.parts["valid"]["labels"]
        if schema.task == "binary" and labels.min() == labels.max():
            self.say("warning: all validation rows have one label, so AUC and NE are undefined.")

    @contextlib.contextmanager
    def training(self, trainer: Trainer) -> Iterator[None]:
        self._bar.update(self._task, total=trainer.last_step, completed=trainer.progress.step)
        if self._console.is_terminal:
            with self._bar:
                yield
        else:
            yield

    def advance(self, trainer: Trainer) -> None:
        step = trainer.progress.step
        self._first = self._first or (step, time.monotonic())
        if self._console.is_terminal:
            description, pace = _epoch(trainer), self._pace(trainer)
            self._bar.update(self._task, completed=step, description=description, pace=pace)
        elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self.say(f"{_epoch(trainer)}  {self._pace(trainer)}")

    def validated(self, trainer: Trainer, record: Mapping[str, Any], improved: bool) -> None:
        quality = trainer.model.task.quality_name
        losses = f"train loss {record['train_loss']:.4f}  valid loss {record['valid_loss']:.4f}"
        measured = f"{TITLES[quality]} {figure(record[quality])}"
        line = f"{_epoch(trainer)}  {losses}  {measured}  {'best' if improved else '    '}"
        self.say(line if self._console.is_terminal else f"{line}  {self._pace(trainer)}")

    def _pace(self, trainer: Trainer) -> str:
        if self._first is None or self._first[0] == trainer.progress.step:
            return ""
        step = trainer.progress.step
        steps_per_second = (step - self._first[0]) / max(time.monotonic() - self._first[1], 1e-3)
        left = datetime.timedelta(seconds=round((trainer.last_step - step) / steps_per_second))
        rate = steps_per_second * trainer.dataset.prepared.rows("train") / trainer.steps_per_epoch
        return f"{rate:,.0f} samples/s, at most {left} left"


def summarise(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The rows of the closing table, which the report repeats."""
    is_generated = metrics["data"] == "generated"
    counts = f"{metrics['train_rows']:,} training, {metrics['valid_rows']:,} validation"
    skipped = f", {metrics['skipped_rows']:,} bad ones skipped" * (metrics["skipped_rows"] > 0)
    rows = {
        "Data": "generated click log, not real data"
        if is_generated
        else "\n".join(metrics["data"]),
        "Rows": counts + skipped,
        **describe_quality(metrics),
        "Kept model": f"step {metrics['best_step']:,}, epoch {metrics['best_epoch']:.2f}",
        "Stopped": f"at epoch {metrics['epochs']:.2f}: {metrics['stop_reason']}",
        "Samples a second": figure(metrics["samples_per_second"], ",.0f"),
        "Kernels": metrics["kernel_backend"],
        "Ranks": str(metrics["ranks"]),
    }
    if metrics["refit_rows"]:
        rows["Kept model"] += "; then it learnt the validation rows"
    if metrics["giveaways"]:
        rows["Gives the label away"] = ", ".join(map(printable, metrics["giveaways"]))
    if metrics["precision"] != "fp32":
        rows["Precision"] = metrics["precision"] + ", emulated" * metrics["precision_is_emulated"]
    if scaling := metrics.get("loss_scaling"):
        rows["Precision"] += f"; {scaling['skipped_steps']:,} steps overflowed and were skipped"
    if target := metrics.get("target"):
        outcome = "reached" if target["reached"] else "NOT reached"
        rows["Target"] = (
            f"AUC {target['auc']} {outcome} after {target['samples']:,} samples and "
            f"{target['seconds']:,.1f} s, {target['training_seconds']:,.1f} of them in steps"
        )
    if caches := metrics.get("caches"):
        rate = caches["hits"] / max(caches["hits"] + caches["misses"], 1)
        rows["Row caches"] = f"{rate:.1%} hits, {caches['prefetched']:,} rows prefetched"
    if maps := metrics.get("id_maps", {}).values():
        queries, collisions, evictions = (
            sum(table[name] for table in maps) for name in ("queries", "collisions", "evictions")
        )
        rows["Id maps"] = (
            f"{collisions / max(queries, 1):.2%} of ids collided, {evictions:,} evictions, "
            f"the fullest is at {max(table['occupancy'] for table in maps):.1%}"
        )
    if metrics["best_reachable_auc"] is not None:
        rows["AUC"] += (
            f" (best reachable on this generated data: {figure(metrics['best_reachable_auc'])})"
        )
    return rows


def describe_quality(metrics: Mapping[str, Any]) -> dict[str, str]:
    return {title: figure(metrics[name]) for name, title in TITLES.items() if name in metrics}


def figure(value: float | None, form: str = ".4f") -> str:
    return "undefined" if value is None or math.isnan(value) else format(value, form)


def _epoch(trainer: Trainer) -> str:
    return f"epoch {trainer.progress.step / trainer.steps_per_epoch:5.2f}/{trainer.config.epochs}"

"""What a run reports at its end: metrics.json, and the table that sums it up."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from jagrec.comm.communicator import Communicator
from jagrec.distributed.planner import collections_of
from jagrec.modules.fused import Fused
from jagrec.modules.id_maps import id_maps_in
from jagrec.serving.outputs import write_records
from jagrec.support.errors import InputError
from jagrec.tables.configs import TableConfig
from jagrec.tables.offload.store import COUNTERS
from jagrec.tasks.task import Predictions, Results, Task, figure
from jagrec.training.display import describe_metrics
from jagrec.training.progress import Progress, Record, metrics_in
from jagrec.training.schedule import Schedule
from jagrec.training.step import TrainStep


def tables_of(model: nn.Module) -> list[TableConfig]:
    return [table for collection in collections_of(model).values() for table in collection.configs]


def id_map_counters(model: nn.Module) -> dict[str, dict[str, float]]:
    """Return each table's counters. Collective. With several collections, names have their path."""
    maps = id_maps_in(model)
    return {
        f"{path}.{table}" if len(maps) > 1 else table: counters
        for path, collection in maps.items()
        for table, counters in collection.counters().items()
        if "collisions" in counters  # A plain hash does not know them.
    }


def write_id_log(history: Iterable[Record], path: Path) -> None:
    """Write it anew from the history, so that a resumed run repeats no line."""
    lines = [
        {"step": record["step"], "table": table, **counters}
        for record in history
        for table, counters in record.get("id_maps", {}).items()
    ]
    write_records(lines, path)


def measure(task: Task, predictions: Predictions) -> Results:
    """Return the task's metrics, if they can choose a model."""
    metrics = _as_plain_data(task.metrics(predictions))
    for name in task.loss_metric, task.quality_metric:
        if name is not None and name not in metrics:
            raise InputError(f"the task names the metric '{name}', and returns {list(metrics)}.")
    if not math.isfinite(metrics[task.loss_metric]):
        raise FloatingPointError(f"the validation {task.loss_metric} is not finite")
    return metrics


def collect(
    task: Task,
    measured: Results,
    schedule: Schedule,
    progress: Progress,
    step: TrainStep,
    comm: Communicator,
) -> Results:
    """Return what metrics.json holds, given the kept model's metrics. Collective."""
    kept, config = schedule.kept(progress), schedule.config
    assert kept is not None
    seconds, timed_samples, waited = (
        sum(record[name] for record in progress.history)
        for name in ("seconds", "timed_samples", "data_wait_seconds")
    )
    fused = [part for part in step.model.modules() if isinstance(part, Fused)]
    metrics = {
        **measured,
        "baselines": {name: _as_plain_data(found) for name, found in task.baselines().items()},
        **task.metadata(),
        "train_rows": task.num_samples("train"),
        "valid_rows": task.num_samples("valid"),
        "refit_rows": task.num_samples("valid") if config.refit else 0,
        "steps": progress.step,
        "epochs": schedule.epochs_after(progress.step),
        "best_step": kept["step"],
        "best_epoch": kept["epoch"],
        "stop_reason": schedule.stop_reason(progress),
        "samples_per_second": timed_samples / seconds if seconds else None,
        "data_wait_share": waited / seconds if seconds else None,
        "kernel_backend": fused[0].kernel_backend() if fused else "none",
        "ranks": comm.size,
        "precision": step.precision.name,
        "precision_is_emulated": not step.precision.is_native,
    }
    optional = {
        "loss_scaling": progress.loss_scaling,
        "target": _target(schedule, progress, seconds) if config.target_auc else None,
        "id_maps": id_map_counters(step.model),
        "caches": _cache_counters(fused, comm),
        "history": progress.history,
    }
    return metrics | {name: value for name, value in optional.items() if value}


def summarise(task: Task, metrics: Mapping[str, Any]) -> dict[str, str]:
    """Return the rows of the closing table, which the report repeats."""
    measured = {name: metrics[name] for name in metrics_in(metrics["history"][-1])}
    rows = dict(task.summary())
    rows.setdefault("Rows", "{train_rows:,} training, {valid_rows:,} validation".format(**metrics))
    rows |= describe_metrics(measured, task.titles)
    for name, (low, high) in metrics.get("intervals", {}).items():
        if not math.isnan(low):
            rows[task.titles[name]] += f"  (95%: {figure(low)} to {figure(high)})"
    for name, found in metrics["baselines"].items():
        kind = (task.quality_metric or "").rpartition("/")[2]  # Each label has one, by "label/auc".
        wanted = [*(key for key in found if key.rpartition("/")[2] == kind), task.loss_metric]
        shown = {key: found[key] for key in wanted if key in found}
        figures = map(" ".join, describe_metrics(shown, task.titles).items())
        rows[f"Baseline: {name.replace('_', ' ')}"] = ", ".join(figures)
    rows |= task.closing_rows()
    rows["Kept model"] = f"step {metrics['best_step']:,}, epoch {metrics['best_epoch']:.2f}"
    if metrics["refit_rows"]:
        rows["Kept model"] += "; then it learned the validation rows"
    rows["Stopped"] = f"at epoch {metrics['epochs']:.2f}: {metrics['stop_reason']}"
    rows["Samples a second"] = figure(metrics["samples_per_second"], ",.0f")
    rows["Kernels"], rows["Ranks"] = metrics["kernel_backend"], str(metrics["ranks"])
    if (precision := metrics["precision"]) != "fp32":
        rows["Precision"] = (
            f"{precision}, emulated" if metrics["precision_is_emulated"] else precision
        )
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
    return rows


def _as_plain_data(metrics: Results) -> Results:
    return {k: v.item() if hasattr(v, "item") else v for k, v in metrics.items()}


def _cache_counters(collections: Iterable[Fused], comm: Communicator) -> dict[str, float]:
    """Sum them over all tables and ranks. They count from this process's start."""
    mine = [table for part in collections for table in part.cache_counters().values()]
    found = [table for tables in comm.all_gather_object(mine) for table in tables]
    return {name: sum(table[name] for table in found) for name in COUNTERS if found}


def _target(schedule: Schedule, progress: Progress, training_seconds: float) -> Results:
    """What it took to reach the target, or else what was spent on trying."""
    aucs = [r["auc"] for r in progress.history if r["auc"] and not math.isnan(r["auc"])]
    return {
        "auc": schedule.config.target_auc,
        "reached": progress.at_target(schedule.config.target_auc) is not None,
        "highest_auc": max(aucs, default=None),
        "samples": schedule.samples_after(progress.step),
        "seconds": progress.elapsed_seconds,
        "training_seconds": training_seconds,
    }

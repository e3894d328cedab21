"""report.html: one page that needs no other file and no network."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2

from jagrec.distributed.model_parallel import DistributedModelParallel
from jagrec.distributed.planner import collections_of
from jagrec.support.version import __version__
from jagrec.tasks.task import Chart, Line, Section, Task
from jagrec.training.charts import laid_out
from jagrec.training.config import TrainConfig


def render_report(
    task: Task,
    config: TrainConfig,
    model: DistributedModelParallel,
    metrics: Mapping[str, Any],
    summary: Mapping[str, str],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jagrec.training", "."), autoescape=True, trim_blocks=True
    )
    environment.filters["laid_out"] = laid_out
    sections = list(task.report_sections())
    if len(metrics["history"]) > 1 or not config.from_run:  # An update usually has no curve.
        sections.insert(0, Section("Training", charts=list(_charts(task, metrics))))
    sections.append(_tables(model, metrics["ranks"], config.device))
    if "id_maps" in metrics:
        sections.append(_id_maps(metrics["id_maps"]))
    return environment.get_template("report.html").render(
        summary=summary, sections=sections, settings=config.to_yaml(), version=__version__
    )


def _charts(task: Task, metrics: Mapping[str, Any]) -> Iterator[Chart]:
    history = metrics["history"]

    def curve(label: str, name: str) -> Line:
        return Line(label, [(record["epoch"], record[name]) for record in history])

    def references(name: str) -> Iterator[Line]:
        yield Line("kept model", [(metrics["best_epoch"], metrics[name])], is_reference=True)
        for label, found in metrics["baselines"].items():
            if name in found:
                points = [(record["epoch"], found[name]) for record in (history[0], history[-1])]
                yield Line(label.replace("_", " "), points, is_reference=True)

    loss = task.loss_metric
    lines = [curve("validation", loss), curve("training", "train_loss"), *references(loss)]
    yield Chart("Learning curve", "epoch", task.titles.get(loss, loss), lines)
    if name := task.quality_metric:
        title, kept = task.titles.get(name, name), next(references(name))
        yield Chart(f"Validation {title}", "epoch", title, [curve("validation", name), kept])
    rates = [(r["epoch"], r["timed_samples"] / (r["seconds"] or math.nan) / 1000) for r in history]
    yield Chart("Throughput", "epoch", "thousand samples a second", [Line("training steps", rates)])


def _tables(model: DistributedModelParallel, ranks: int, device: str) -> Section:
    rows = []
    for path, collection in collections_of(model.module).items():
        for table, weight in zip(collection.configs, collection.table_weights(), strict=True):
            size, place = f"{weight.nbytes / 1024:,.1f}", model.plan.plan[path][table.name]
            rows.append([table.name, f"{len(weight):,}", weight.size(1), size, place.describe()])
    holders = f"{ranks} ranks share the tables" if ranks > 1 else "One process holds every table"
    header = ["Table", "Rows", "Dimension", "KiB", "Plan"]
    return Section("Tables and plan", f"{holders} on {device}.", header=header, rows=rows)


def _id_maps(counters: Mapping[str, Mapping[str, float]]) -> Section:
    shown = ("queries", "hits", "inserts", "evictions", "collisions")
    rows = [
        [table, *(f"{found[name]:,}" for name in shown), f"{found['occupancy']:.1%}"]
        for table, found in counters.items()
    ]
    text = "What became of each id that the kept model was trained on. Ids that collide share rows."
    header = ["Table", *map(str.capitalize, shown), "Occupancy"]
    return Section("Id maps", text, header=header, rows=rows)

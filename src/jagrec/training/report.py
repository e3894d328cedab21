"""report.html: one page that needs no other file and no network."""

import html
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes

from jagrec.support.plots import new_figure
from jagrec.support.version import __version__
from jagrec.training.display import TITLES, summarise
from jagrec.training.trainer import Trainer

_BLUE, _ORANGE, _GREY = "#2563eb", "#d97706", "#6b7280"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2937; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2rem; border-bottom: 1px solid #e5e7eb; }
h3 { margin: 0; font-size: 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .15rem 1.5rem .15rem 0; text-align: left; vertical-align: top;
         white-space: pre-line; overflow-wrap: anywhere; }
thead { border-bottom: 1px solid #9ca3af; }
.numbers :is(td, th):not(:first-child, :last-child) { text-align: right; }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr));
          gap: 1.5rem; }
.notice { background: #fef3c7; padding: .6rem 1rem; border-radius: .3rem; white-space: pre-line;
          overflow-wrap: anywhere; }
svg { width: 100%; height: auto; }
pre { background: #f3f4f6; padding: 1rem; overflow-x: auto; }
"""
_GENERATED = (
    '<p class="notice">This run used a <strong>generated</strong> click log. Its figures say '
    "nothing about real data.</p>"
)


def render_report(
    trainer: Trainer, metrics: Mapping[str, Any], calibration: Sequence[tuple[float, float]]
) -> str:
    task = trainer.model.task
    charts = {
        "Learning curve": _learning_curve(metrics, task.loss_name),
        f"Validation {TITLES[task.quality_name]}": _quality_curve(metrics, task.quality_name),
        "Calibration of the kept model": _calibration(calibration),
        "Throughput": _throughput(metrics),
    }
    figures = "".join(f"<div><h3>{title}</h3>{_svg(axes)}</div>" for title, axes in charts.items())
    title = "jagrec run" + (" on generated data" if trainer.dataset.is_generated else "")
    ranks = trainer.ranks.size
    holders = f"{ranks} ranks share the tables" if ranks > 1 else "One process holds every table"
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{title}</h1>
{_GENERATED if trainer.dataset.is_generated else ""}
<table>{_rows(summarise(metrics).items())}</table>
<p>Quality is measured on the validation rows, which also chose the kept model, before it had
learnt any of them.</p>
<h2>Training</h2>
<div class="charts">{figures}</div>
<h2>Columns</h2>
{_columns(trainer)}
<h2>Tables and plan</h2>
<p>{holders} on {html.escape(trainer.config.device)}. {_unknown_values(trainer)}</p>
{_tables(trainer)}
{_id_maps(metrics)}
<h2>Settings</h2>
<pre>{html.escape(trainer.config.to_yaml())}</pre>
<p>Written by jagrec {__version__}.</p>
</body>
</html>
"""


def _columns(trainer: Trainer) -> str:
    notices = map(html.escape, trainer.dataset.prepared.metadata["notices"])
    rows = [(c.name, c.kind, c.reason) for c in trainer.model.features.schema.columns]
    table = _table(["Column", "Read as", "Because of"], rows, "")
    return "".join(f'<p class="notice">{notice}</p>' for notice in notices) + table


def _unknown_values(trainer: Trainer) -> str:
    if trainer.config.id_map == "hash":
        return "Values are hashed to their rows."
    if trainer.config.id_map != "vocabulary":
        return f"Values get their rows during training, from {trainer.config.id_map} id maps."
    return (
        f"A value has a row of its own from a count of {trainer.config.min_count}, "
        "while the table has room. The others share its rows for unknown values."
    )


def _tables(trainer: Trainer) -> str:
    shares, (plan,) = (
        trainer.dataset.prepared.metadata["unknown_shares"],
        trainer.plan.plan.values(),
    )
    rows, has_vocabulary = [], trainer.config.id_map == "vocabulary"
    for i, name in enumerate(trainer.model.batcher.keys):
        weight = trainer.tables.embedding_bags[name].weight
        unknown = [f"{part[i]:.1%}" if part and has_vocabulary else "" for part in shares.values()]
        size = f"{weight.nbytes / 1024:,.1f}"
        rows.append(
            [name, f"{len(weight):,}", weight.size(1), size, *unknown, plan[name].describe()]
        )
    titles = ["Table", "Rows", "Dimension", "KiB", "Unknown in training", "in validation", "Plan"]
    return _table(titles, rows, "numbers")


def _id_maps(metrics: Mapping[str, Any]) -> str:
    shown = ("queries", "hits", "inserts", "evictions", "collisions")
    rows = [
        [table, *(f"{counters[name]:,}" for name in shown), f"{counters['occupancy']:.1%}"]
        for table, counters in metrics.get("id_maps", {}).items()
    ]
    text = "What became of each id that the kept model was trained on. Ids that collide share rows."
    table = _table(["Table", *map(str.capitalize, shown), "Occupancy"], rows, "numbers")
    return f"<h2>Id maps</h2>\n<p>{text}</p>\n{table}" if rows else ""


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]], style: str) -> str:
    head = "".join(f"<th>{title}</th>" for title in titles)
    return f'<table class="{style}"><thead><tr>{head}</tr></thead>{_rows(rows)}</table>'


def _rows(rows: Iterable[Sequence[object]]) -> str:
    lines = []
    for name, *values in rows:
        cells = "".join(f"<td>{html.escape(str(value))}</td>" for value in values)
        lines.append(f"<tr><th>{html.escape(str(name))}</th>{cells}</tr>\n")
    return "".join(lines)


def _learning_curve(metrics: Mapping[str, Any], loss: str) -> Axes:
    axes = _axes("epoch", TITLES[loss])
    _plot(axes, metrics, "train_loss", _ORANGE, "training")
    _plot(axes, metrics, loss, _BLUE, "validation")
    axes.axvline(metrics["best_epoch"], color=_GREY, linestyle=":", label="kept model")
    return axes


def _quality_curve(metrics: Mapping[str, Any], name: str) -> Axes:
    axes = _axes("epoch", TITLES[name])
    _plot(axes, metrics, name, _BLUE, "validation")
    axes.axvline(metrics["best_epoch"], color=_GREY, linestyle=":", label="kept model")
    if (best := metrics["best_reachable_auc"]) is not None:
        axes.axhline(best, color=_ORANGE, linestyle="--", label="best reachable (generated)")
    return axes


def _calibration(points: Sequence[tuple[float, float]]) -> Axes:
    axes = _axes("mean prediction", "mean label")
    ends = [min(map(min, points)), max(map(max, points))]
    axes.plot(ends, ends, color=_GREY, linestyle=":", label="perfect")
    axes.plot(*zip(*points, strict=True), "o-", color=_BLUE, label="tenths of the validation rows")
    return axes


def _throughput(metrics: Mapping[str, Any]) -> Axes:
    axes, history = _axes("epoch", "thousand samples a second"), metrics["history"]
    rates = [
        r["timed_samples"] / r["seconds"] / 1000 if r["seconds"] else math.nan for r in history
    ]
    axes.plot([r["epoch"] for r in history], rates, "o-", color=_BLUE, label="training steps alone")
    axes.update_datalim([(history[0]["epoch"], 0)])
    axes.margins(y=0.1)
    axes.set_ylim(bottom=0)
    return axes


def _plot(axes: Axes, metrics: Mapping[str, Any], name: str, colour: str, label: str) -> None:
    points = [(record["epoch"], record[name]) for record in metrics["history"]]
    axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label)


def _axes(x_label: str, y_label: str) -> Axes:
    axes = new_figure(5.2, 3.2).subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e7eb")
    return axes


def _svg(axes: Axes) -> str:
    axes.legend(frameon=False)
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure is not None
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]

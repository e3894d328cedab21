"""The results of the id maps' benchmarks, as tables, plots and files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from jagrec.bench.results import cell, plot_times
from jagrec.bench.zch.quality import RATES, Record
from jagrec.serving.outputs import write_records
from jagrec.support import files
from jagrec.support.errors import InputError
from jagrec.support.plots import new_figure, save_figure

_COLOURS = {"hash": "#6b7280", "mch": "#d97706", "mpzch": "#2563eb"}
_TITLES = {
    **{
        "auc": "AUC",
        "ne": "NE",
        "stream_auc": "AUC on the stream",
        "stream_ne": "NE on the stream",
    },
    **{rate: rate.replace("_", " ") for rate in RATES},
    **{"samples_per_second": "samples a second", "ids_per_second": "ids a second"},
}
_SPEEDS = {
    "ms": "ms a batch",
    "million_ids_per_second": "million ids a second",
    "over_torchrec": "over TorchRec's sorted",
    "over_no_map": "time over no map's",
}
_POINTS = 50  # Batches are averaged into about this many, to be drawn.


def tabulate_quality(result: Mapping[str, Any]) -> Table:
    table = Table("Rows", "Map", box=box.SIMPLE_HEAD, title=_quality_title(result))
    table.caption = (
        f"Medians of {result['seeds']} seeds, with the range in brackets. AUC and NE are of the "
        "held-out rows; in the stream, each batch is scored before it is learned. Hashing's "
        "collisions are counted from the data."
    )
    for title in "AUC", "NE", "stream AUC", *RATES.values(), "samples/s", "ids/s":
        table.add_column(title, justify="right")
    for case in result["cases"]:
        speeds = (f"{case[f'{name}_per_second']['median']:,.0f}" for name in ("samples", "ids"))
        table.add_row(
            *(f"{case['table_rows']:,}", case["id_map"]),
            *(cell(case[name], ".4f") for name in ("auc", "ne", "stream_auc")),
            *(cell(case[rate], ".1%") for rate in RATES),
            *speeds,
            end_section=case["id_map"] == "mpzch",
        )
    return table


def plot_quality(result: Mapping[str, Any], path: Path) -> None:
    figure = new_figure(12, 3.8)
    for axes, name in zip(figure.subplots(1, 3), ("auc", "ne", "collision_rate"), strict=True):
        for method, colour in _COLOURS.items():
            cases = [case for case in result["cases"] if case["id_map"] == method]
            sizes, values = ([case[key] for case in cases] for key in ("table_rows", name))
            if name not in RATES:
                least, most, values = ([v[key] for v in values] for key in ("min", "max", "median"))
                axes.fill_between(sizes, least, most, color=colour, alpha=0.15, linewidth=0)
            axes.plot(sizes, values, "o-", color=colour, label=method)
        axes.set_xlim(sizes[0] / 1.3, sizes[-1] * 1.3)  # A figure may be undefined at all sizes.
        axes.set(xscale="log", xlabel="rows a table", ylabel=_TITLES[name])
    axes.legend(frameon=False)
    figure.suptitle(_quality_title(result), parse_math=False)
    save_figure(figure, path)


def check_folder(folder: Path | None) -> None:
    if folder is not None and (folder.is_file() or files.contents(folder)):
        raise InputError(f"{folder} is not an empty folder. Choose another --out.")


def save(result: Mapping[str, Any], batches: list[Record], folder: Path) -> None:
    with files.publishing(folder) as scratch:
        scratch.mkdir()
        (scratch / "result.json").write_text(files.to_json(result) + "\n", encoding="utf-8")
        write_records([_flat(case) for case in result["cases"]], scratch / "overall.csv")
        write_records(batches, scratch / "batches.csv")
        plot_quality(result, scratch / "overall.png")
        _plot_batches(result, batches, scratch / "batches.png")


def tabulate_speed(result: Mapping[str, Any]) -> Table:
    names = [name for name in _SPEEDS if any(name in case for case in result["cases"])]
    table = Table("Case", box=box.SIMPLE_HEAD, title=_speed_title(result))
    table.caption = "Medians of alternating rounds, with the range in brackets."
    for name in names:
        table.add_column(_SPEEDS[name], justify="right")
    for case in result["cases"]:
        table.add_row(case["name"], *(cell(case.get(name)) for name in names))
    return table


def plot_speed(result: Mapping[str, Any], path: Path) -> None:
    cases = [{"name": case["name"], "step_ms": {"ms": case["ms"]}} for case in result["cases"]]
    plot_times(cases, {"ms": ("a batch", _COLOURS["mpzch"])}, _speed_title(result), path)


def _plot_batches(result: Mapping[str, Any], batches: Sequence[Record], path: Path) -> None:
    """A row of charts for each table size, with the means of the seeds."""
    sizes = list(dict.fromkeys(case["table_rows"] for case in result["cases"]))
    names = ["auc", "ne", *RATES, "samples_per_second"]
    figure = new_figure(21, 0.6 + 2.6 * len(sizes))
    for size, charts in zip(
        sizes, figure.subplots(len(sizes), len(names), squeeze=False), strict=True
    ):
        for method, colour in _COLOURS.items():
            mine = [b for b in batches if (b["table_rows"], b["id_map"]) == (size, method)]
            steps = np.array([batch["step"] for batch in mine])
            groups = (steps - 1) // -(-steps.max() // _POINTS)
            for axes, name in zip(charts, names, strict=True):
                values = np.array([batch[name] for batch in mine], np.float64)
                known = ~np.isnan(values)
                counts = np.bincount(groups[known])
                x, y = (np.bincount(groups[known], v[known])[counts > 0] for v in (steps, values))
                axes.plot(
                    x / counts[counts > 0], y / counts[counts > 0], color=colour, label=method
                )
                axes.set(xlabel="batch", title=_TITLES[name])
        charts[0].set_ylabel(f"{size:,} rows a table")
        charts[0].legend(frameon=False)
    figure.suptitle(_quality_title(result), parse_math=False)
    save_figure(figure, path)


def _flat(case: Mapping[str, Any]) -> Record:
    flat: Record = {}
    for name, value in case.items():
        parts = value if isinstance(value, dict) else {"": value}
        flat |= {f"{name}_{part}".removesuffix("_"): figure for part, figure in parts.items()}
    return flat


def _quality_title(result: Mapping[str, Any]) -> str:
    data = "a generated stream" if result["data"] == "generated" else ", ".join(result["data"])
    return (
        f"DLRM-DCNv2 on {data}: one pass over {result['train_rows']:,} rows, batches of "
        f"{result['batch_size']:,}, ttl {result['ttl']}"
    )


def _speed_title(result: Mapping[str, Any]) -> str:
    return "Id maps in training, on {processor}, threads: {threads}".format(**result)

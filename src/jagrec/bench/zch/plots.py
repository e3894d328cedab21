"""The plots and files of the id maps' quality benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jagrec.bench.harness import Record
from jagrec.bench.report import COLUMNS, Report
from jagrec.serving.outputs import write_records
from jagrec.support import files
from jagrec.support.plots import new_figure, save_figure

_COLOURS = {"hash": "#6b7280", "mch": "#d97706", "mpzch": "#2563eb"}
_RATES = ("hit_rate", "insert_rate", "collision_rate", "eviction_rate")
_POINTS = 50  # Batches are averaged into about this many, to be drawn.


@dataclass(frozen=True)
class QualityReport(Report):
    batches: Sequence[Record] = ()  # Of every run.

    def plot(self, path: Path) -> None:
        """Draw AUC, NE and collisions over the tables' size, with a line for each map."""
        figure = new_figure(12, 3.8)
        for axes, name in zip(figure.subplots(1, 3), ("auc", "ne", "collision_rate"), strict=True):
            for method, colour in _COLOURS.items():
                cases = [case for case in self.result["cases"] if case["id_map"] == method]
                sizes, values = ([case[key] for case in cases] for key in ("table_rows", name))
                if name not in _RATES:
                    low, high, values = ([v[k] for v in values] for k in ("min", "max", "median"))
                    axes.fill_between(sizes, low, high, color=colour, alpha=0.15, linewidth=0)
                axes.plot(sizes, values, "o-", color=colour, label=method)
            axes.set_xlim(sizes[0] / 1.3, sizes[-1] * 1.3)  # A figure may be undefined everywhere.
            axes.set(xscale="log", xlabel="rows a table", ylabel=COLUMNS[name].title)
        axes.legend(frameon=False)
        figure.suptitle(self.title, parse_math=False, wrap=True)
        save_figure(figure, path)

    def save(self, folder: Path) -> None:
        with files.publishing(folder) as scratch:
            scratch.mkdir()
            (scratch / "result.json").write_text(files.to_json(self.result) + "\n", "utf-8")
            write_records([_flat(case) for case in self.result["cases"]], scratch / "overall.csv")
            write_records(list(self.batches), scratch / "batches.csv")
            self.plot(scratch / "overall.png")
            self._plot_batches(scratch / "batches.png")

    def _plot_batches(self, path: Path) -> None:
        """Draw a row of charts for each table size, with the means of the seeds."""
        sizes = list(dict.fromkeys(case["table_rows"] for case in self.result["cases"]))
        names = ["auc", "ne", *_RATES, "samples_per_second"]
        figure = new_figure(21, 0.6 + 2.6 * len(sizes))
        grid = figure.subplots(len(sizes), len(names), squeeze=False)
        for size, charts in zip(sizes, grid, strict=True):
            for method, colour in _COLOURS.items():
                mine = [b for b in self.batches if (b["table_rows"], b["id_map"]) == (size, method)]
                for axes, name in zip(charts, names, strict=True):
                    axes.plot(*_binned(mine, name), color=colour, label=method)
                    axes.set(xlabel="batch", title=COLUMNS[name].title)
            charts[0].set_ylabel(f"{size:,} rows a table")
            charts[0].legend(frameon=False)
        figure.suptitle(self.title, parse_math=False)
        save_figure(figure, path)


def _binned(batches: Sequence[Record], name: str) -> list[np.ndarray]:
    """The mean step and the mean value of each bin in which the figure is defined."""
    steps, values = (np.array([b[key] for b in batches], np.float64) for key in ("step", name))
    known = ~np.isnan(values)
    bins = ((steps - 1) // np.ceil(steps.max() / _POINTS)).astype(int)[known]
    used = (counts := np.bincount(bins)) > 0
    return [np.bincount(bins, series[known])[used] / counts[used] for series in (steps, values)]


def _flat(case: Record) -> Record:
    flat: Record = {}
    for name, value in case.items():
        parts = value if isinstance(value, dict) else {"": value}
        flat |= {f"{name}_{part}".removesuffix("_"): figure for part, figure in parts.items()}
    return flat

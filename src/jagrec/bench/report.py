"""Any benchmark's result, as a table and as a plot."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from jagrec.bench.harness import Record
from jagrec.support.plots import new_figure, save_figure


class Column(NamedTuple):
    title: str
    format: str = ",.2f"  # Empty for text.
    unit: float = 1


# By a case's JSON key. Other keys are not shown, except for those in its "figures".
COLUMNS = {
    "name": Column("Case", ""),
    "contender": Column("Contender", ""),
    "id_map": Column("Map", ""),
    "table_rows": Column("table rows", ","),
    "step_ms": Column("ms a step"),
    "ms": Column("ms a batch"),
    "median_ms": Column("median, ms", ".3f"),
    "p99_ms": Column("99th percentile, ms", ".3f"),
    "seconds": Column("seconds"),
    "rows_per_second": Column("rows a second", ",.0f"),
    "samples_per_second": Column("samples a second", ",.0f"),
    "ids_per_second": Column("ids a second", ",.0f"),
    "million_ids_per_second": Column("million ids a second"),
    "fused_bytes_per_second": Column("fused, GB/s", ".0f", 1e9),
    "look_up_bytes_per_second": Column("look-up alone, GB/s", ".0f", 1e9),
    "peak_megabytes": Column("peak MB", ",.0f"),
    "waiting_percent": Column("waiting, % of a step"),
    "loading_percent": Column("loading alone, % of a step"),
    "fused_over_torchrec": Column("fused over TorchRec fused"),
    "fused_over_fbgemm": Column("fused over FBGEMM"),
    "time_over_bare_loop": Column("fused time over the bare loop's"),
    "autograd_over_bare_loop": Column("that loop in autograd, over itself"),
    "fused_over_plain": Column("fused over plain"),
    "plain_over_torchrec": Column("plain over TorchRec plain"),
    "jagrec_over_this": Column("jagrec over this", ".1f"),
    "time_over_arrow": Column("time over Arrow's"),
    "time_over_products": Column("time over the products'"),
    "time_over_limit": Column("time over products and look-ups"),
    "speed_over_jagrec": Column("speed over jagrec's"),
    "speed_over_torchrec": Column("speed over TorchRec's"),
    "over_torchrec": Column("over TorchRec's sorted"),
    "speed_over_mpzch": Column("speed over MPZCH's with LRU"),
    "over_no_map": Column("time over no map's"),
    "write_ms": Column("writing, ms", ",.1f"),
    "apply_ms": Column("applying, ms", ",.1f"),
    "first_apply_ms": Column("the first time", ",.0f"),
    "delta_bytes": Column("MB", ",.2f", 1e6),
    "tracking_percent": Column("tracking, %", ".1f"),
    "clients": Column("clients", ","),
    "requests_per_second": Column("requests a second", ",.0f"),
    "over_empty_route": Column("over the empty route's"),
    "over_plain_route": Column("over the plain route's"),
    "refused_share": Column("refused", ".1%"),
    "refusal_ms": Column("a refusal, ms", ".1f"),
    "server_megabytes": Column("server MB", ",.0f"),
    "auc": Column("AUC", ".4f"),
    "log_loss": Column("log loss", ".4f"),
    "ne": Column("NE", ".4f"),
    "ndcg@10": Column("NDCG@10", ".4f"),
    "recall@10": Column("recall@10", ".4f"),
    "hit_rate@10": Column("hit rate@10", ".4f"),
    "coverage@10": Column("coverage@10", ".3f"),
    "stream_auc": Column("stream AUC", ".4f"),
    "hit_rate": Column("hit rate", ".1%"),
    "insert_rate": Column("insert rate", ".1%"),
    "collision_rate": Column("collision rate", ".1%"),
    "eviction_rate": Column("eviction rate", ".1%"),
}
_IN_THE_TITLE = ("threads", "ranks", "batch_size", "batch_size_per_rank", "train_rows", "ttl")
_WIDEST_LINEAR_RANGE = 30
_OURS = ("#2563eb", "#93c5fd", "#1e3a8a", "#14b8a6", "#9ca3af", "#a78bfa", "#4b5563", "#86efac")
_TORCHRECS = ("#d97706", "#fcd34d", "#92400e", "#f87171")


@dataclass(frozen=True)
class Report:
    """A benchmark's result, and how to show it.

    A case is a row of the table, or a row for each of its "contenders". A figure is a number or a
    `harness.spread`, and "step_ms" and "figures" may hold several by name.
    """

    subject: str
    result: Record  # What --json prints.
    plotted: str = "step_ms"  # The key of the figure that --plot draws.
    note: str = ""
    last_rows: Sequence[Record] = ()

    @property
    def title(self) -> str:
        given = [key for key in _IN_THE_TITLE if key in self.result]
        conditions = [f"{key.replace('_', ' ')}: {self.result[key]:,}" for key in given]
        start = "{}: {suite}, on {processor}".format(self.subject, **self.result)
        return ", ".join([start, *conditions])

    def table(self) -> Table:
        rows = [dict(_cells(row)) for row in (*self._rows(), *self.last_rows)]
        columns = dict.fromkeys(column for row in rows for column in row)
        caption = f"Medians of {self.result['rounds']} rounds, with the range in brackets."
        table = Table(box=box.SIMPLE_HEAD, title=self.title, caption=f"{caption} {self.note}")
        for column in columns:
            table.add_column(column.title, justify="right" if column.format else "left")
        for row in rows:
            table.add_row(*(_text(row.get(column), column) for column in columns))
        return table

    def plot(self, path: Path) -> None:
        """Draw a group of bars for each case, with a colour for each contender."""
        bars: dict[str, dict[str, Any]] = {}  # By contender, and then by case.
        for row in self._rows():
            value = row[self.plotted]
            if "p99_ms" in row:
                value = {"median": value, "min": value, "max": row["p99_ms"]}
            named = value if _is_group(value) else {row.get("contender", ""): value}
            for name, bar in named.items():
                bars.setdefault(name, {})[row["name"]] = bar
        cases = list(dict.fromkeys(case for found in bars.values() for case in found))
        figure = new_figure(9, 1.8 + 0.16 * len(cases) * (len(bars) + 1))
        axes, height = figure.subplots(), 0.8 / max(len(bars), 1)
        ours, torchrecs = itertools.cycle(_OURS), itertools.cycle(_TORCHRECS)
        for index, (name, found) in enumerate(bars.items()):
            places = [cases.index(case) - 0.4 + height * (index + 0.5) for case in found]
            middles, *whiskers = zip(*map(_with_whiskers, found.values()), strict=True)
            colour = next(torchrecs if "torchrec" in name.lower() else ours)
            axes.barh(places, middles, height, xerr=whiskers, color=colour, label=name)
        axes.set_yticks(range(len(cases)), cases, parse_math=False)
        label = COLUMNS.get(self.plotted, Column("")).title
        axes.set(xlabel=label, ylim=(len(cases) - 0.5, -0.5))
        lengths = [bar.get_width() for bar in axes.patches]
        if lengths and max(lengths) > _WIDEST_LINEAR_RANGE * min(lengths):
            axes.set_xscale("log")
        figure.suptitle(self.title, parse_math=False, wrap=True)
        if any(bars):
            figure.legend(loc="outside lower center", ncols=3, frameon=False)
        save_figure(figure, path)

    def _rows(self) -> Iterator[Record]:
        for case in self.result["cases"]:
            if "contenders" not in case:
                yield case
            for name, figures in case.get("contenders", {}).items():
                yield {"name": case["name"], "contender": name, **figures}


def _is_group(value: Any) -> bool:
    return isinstance(value, dict) and "median" not in value


def _cells(row: Record) -> Iterator[tuple[Column, Any]]:
    for key, value in row.items():
        if key == "figures":
            yield from ((Column(name), figure) for name, figure in value.items())
        elif key == "step_ms" and _is_group(value):
            for name, time in value.items():  # With spaces, a title can be folded.
                yield Column(f"{name.replace('_', ' ')}, ms"), time["median"]
        elif key in COLUMNS:
            yield COLUMNS[key], value


def _text(value: Any, column: Column) -> str:
    if isinstance(value, dict):
        return "{median} ({min}-{max})".format(**{k: _text(v, column) for k, v in value.items()})
    if value is None:
        return ""
    return format(value if column.unit == 1 else value / column.unit, column.format)


def _with_whiskers(value: Any) -> tuple[float, float, float]:
    if not isinstance(value, dict):
        return value, 0, 0
    return value["median"], value["median"] - value["min"], value["max"] - value["median"]

"""The result as a table and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from jagrec.bench.results import cell
from jagrec.support.plots import new_figure, save_figure

_FIGURES = {
    "step_ms": ("step, ms", ".1f"),
    "samples_per_second": ("samples a second", ",.0f"),
    "time_over_products": ("time over the products'", ".2f"),
    "speed_over_jagrec": ("speed over jagrec's", ".2f"),
    "speed_over_torchrec": ("speed over TorchRec's", ".2f"),
}


def tabulate(result: Mapping[str, Any]) -> Table:
    names = [name for name in _FIGURES if name in result["cases"][0]["contenders"]["jagrec"]]
    table = Table("Preset", "Contender", box=box.SIMPLE_HEAD, title=_title(result))
    table.caption = (
        "Medians of {} alternating rounds, with the range in brackets. Tuned: allocator "
        "{allocator}, OpenMP {openmp}, threads a rank: {threads}."
    ).format(result["rounds"], **result["cases"][0]["tuning"])
    for name in names:
        table.add_column(_FIGURES[name][0], justify="right")
    for case in result["cases"]:
        for contender, found in case["contenders"].items():
            table.add_row(case["name"], contender, *(cell(found[n], _FIGURES[n][1]) for n in names))
        table.add_section()
    return table


def plot(result: Mapping[str, Any], path: Path) -> None:
    cases = result["cases"]
    figure = new_figure(9, 0.6 + sum(1 + 0.3 * len(case["contenders"]) for case in cases))
    for axes, case in zip(figure.subplots(len(cases), squeeze=False)[:, 0], cases, strict=True):
        times = {name: found["step_ms"] for name, found in case["contenders"].items()}
        colours = [{"j": "#2563eb", "T": "#d97706"}.get(name[0], "#9ca3af") for name in times]
        whiskers = [[abs(t[end] - t["median"]) for t in times.values()] for end in ("min", "max")]
        axes.barh(list(times), [t["median"] for t in times.values()], xerr=whiskers, color=colours)
        axes.set(title=case["name"], xlabel="ms a step: median and range")
        axes.invert_yaxis()
    figure.suptitle(_title(result))
    save_figure(figure, path)


def _title(result: Mapping[str, Any]) -> str:
    kind = "random" if result["data"] == "random" else "real"
    text = "Training on {} data, in batches of {batch_size:,}, on {processor}, ranks: {ranks}"
    return text.format(kind, **result)

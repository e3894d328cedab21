"""A benchmark's result as a table and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from jagrec.plots import new_figure, save_figure

_CONTENDERS = {
    "fused": ("fused", "#2563eb"),
    "torchrec_fused": ("TorchRec fused", "#d97706"),
    "plain": ("plain", "#93c5fd"),
    "torchrec_plain": ("TorchRec plain", "#fcd34d"),
}
_RATIOS = {
    "fused_over_torchrec": "fused over TorchRec fused",
    "fused_over_plain": "fused over plain",
    "plain_over_torchrec": "plain over TorchRec plain",
}


def tabulate(result: Mapping[str, Any]) -> Table:
    contenders, ratios = _contenders(result), result["summary"]
    table = Table("Case", box=box.SIMPLE_HEAD, title=_title(result), caption=_caption(result))
    for title in [*(f"{_CONTENDERS[c][0]}, ms" for c in contenders), *map(_RATIOS.get, ratios)]:
        table.add_column(title or "", justify="right")
    table.add_column("fused, GB/s", justify="right")
    for case in result["cases"]:
        times = [f"{case['step_ms'][name]['median']:,.2f}" for name in contenders]
        speedups = ["{median:.2f}x ({min:.2f}-{max:.2f})".format(**case[ratio]) for ratio in ratios]
        table.add_row(
            case["name"], *times, *speedups, f"{case['fused_bytes_per_second'] / 1e9:.0f}"
        )
    table.add_section()
    for title, key in [("geometric mean", "geometric_mean"), ("least", "min")] if ratios else []:
        table.add_row(title, *[""] * len(contenders), *(f"{r[key]:.2f}x" for r in ratios.values()))
    return table


def plot(result: Mapping[str, Any], path: Path) -> None:
    cases, contenders = result["cases"], _contenders(result)
    figure = new_figure(9, 1.6 + 0.14 * len(cases) * (len(contenders) + 1))
    axes = figure.subplots()
    for i, name in enumerate(contenders):
        median, least, most = (
            np.array([case["step_ms"][name][key] for case in cases])
            for key in ("median", "min", "max")
        )
        title, colour = _CONTENDERS[name]
        places = np.arange(len(cases)) + 0.8 * ((i + 0.5) / len(contenders) - 0.5)
        whiskers = [median - least, most - median]
        axes.barh(places, median, 0.8 / len(contenders), xerr=whiskers, color=colour, label=title)
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
    axes.set(xscale="log", xlabel="ms a step: median and range", ylim=(len(cases) - 0.5, -0.5))
    figure.suptitle(_title(result))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)


def _contenders(result: Mapping[str, Any]) -> list[str]:
    return [name for name in _CONTENDERS if any(name in c["step_ms"] for c in result["cases"])]


def _title(result: Mapping[str, Any]) -> str:
    return "Forward, backward and update: {suite}, on {processor}, threads: {threads}".format(
        **result
    )


def _caption(result: Mapping[str, Any]) -> str:
    return (
        f"Medians of {result['rounds']} alternating rounds, with the range in brackets. "
        f"This machine copies {result['copy_bytes_per_second'] / 1e9:.0f} GB/s."
    )

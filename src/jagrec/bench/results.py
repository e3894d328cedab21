"""A benchmark's result as a table and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from jagrec.support.plots import new_figure, save_figure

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
_DATA_FIGURES = {
    "seconds": ("seconds", ".2f"),
    "rows_per_second": ("rows a second", ",.0f"),
    "jagrec_over_this": ("jagrec over this", ".1f"),
    "peak_megabytes": ("peak MB", ",.0f"),
    "table_rows": ("table rows", ","),
    "step_ms": ("step, ms", ".2f"),
    "waiting_percent": ("waiting, % of a step", ".2f"),
    "loading_percent": ("loading alone, % of a step", ".2f"),
}


def tabulate(result: Mapping[str, Any]) -> Table:
    contenders, ratios = _contenders(result), result["summary"]
    table = Table("Case", box=box.SIMPLE_HEAD, title=_title(result), caption=_caption(result))
    for title in [*(f"{_CONTENDERS[c][0]}, ms" for c in contenders), *map(_RATIOS.get, ratios)]:
        table.add_column(title or "", justify="right")
    for title in "fused, GB/s", "look-up alone, of a copy's GB/s":
        table.add_column(title, justify="right")
    for case in result["cases"]:
        times = [f"{case['step_ms'][name]['median']:,.2f}" for name in contenders]
        speedups = ["{median:.2f}x ({min:.2f}-{max:.2f})".format(**case[ratio]) for ratio in ratios]
        alone = case.get("look_up_bytes_per_second")
        share = cell(alone and alone / result["copy_bytes_per_second"], ".0%")
        rate = cell(case["fused_bytes_per_second"] / 1e9, ".0f")
        table.add_row(case["name"], *times, *speedups, rate, share)
    table.add_section()
    for title, key in [("geometric mean", "geometric_mean"), ("least", "min")] if ratios else []:
        table.add_row(title, *[""] * len(contenders), *(f"{r[key]:.2f}x" for r in ratios.values()))
    return table


def plot(result: Mapping[str, Any], path: Path) -> None:
    styles = {name: _CONTENDERS[name] for name in _contenders(result)}
    plot_times(result["cases"], styles, _title(result), path)


def tabulate_sharding(result: Mapping[str, Any]) -> Table:
    cases = result["cases"]
    contenders, figures = (
        list(dict.fromkeys(name for case in cases for name in case[part]))
        for part in ("step_ms", "figures")
    )
    caption = f"Medians of {result['rounds']} alternating rounds, with the range in brackets."
    table = Table("Case", box=box.SIMPLE_HEAD, title=_sharding_title(result))
    table.caption = caption if contenders else None
    for title in [*(f"{name}, ms" for name in contenders), *figures]:
        table.add_column(title, justify="right")
    for case in cases:
        times = [case["step_ms"].get(name, {}).get("median") for name in contenders]
        table.add_row(case["name"], *map(cell, [*times, *map(case["figures"].get, figures)]))
    return table


def plot_sharding(result: Mapping[str, Any], path: Path) -> None:
    title, cases = _sharding_title(result), [case for case in result["cases"] if case["step_ms"]]
    if cases:
        names = dict.fromkeys(name for case in cases for name in case["step_ms"])
        colours = zip(names, _CONTENDERS.values(), strict=False)
        plot_times(cases, {name: (name, colour) for name, (_, colour) in colours}, title, path)
        return
    found = {
        f"{case['name']}: {name}": value["median"] if isinstance(value, dict) else value
        for case in result["cases"]
        for name, value in case["figures"].items()
    }
    figure = new_figure(9, 1.2 + 0.4 * len(found))
    figure.subplots().barh(list(found)[::-1], list(found.values())[::-1], color="#2563eb")
    figure.suptitle(title)
    save_figure(figure, path)


def tabulate_data(result: Mapping[str, Any]) -> Table:
    figures = [name for name in _DATA_FIGURES if any(name in case for case in result["cases"])]
    table = Table("Case", box=box.SIMPLE_HEAD, title=_data_title(result))
    table.caption = f"Medians of {result['rounds']} rounds, with the range in brackets."
    for name in figures:
        table.add_column(_DATA_FIGURES[name][0], justify="right")
    for case in result["cases"]:
        table.add_row(case["name"], *(cell(case.get(n), _DATA_FIGURES[n][1]) for n in figures))
    return table


def plot_data(result: Mapping[str, Any], path: Path) -> None:
    name, cases = (
        "waiting_percent" if result["suite"] == "wait" else "rows_per_second",
        result["cases"],
    )
    figure = new_figure(9, 1.4 + 0.4 * len(cases))
    axes = figure.subplots()
    axes.barh(range(len(cases)), [case[name]["median"] for case in cases], color="#2563eb")
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases], parse_math=False)
    axes.set(xlabel=_DATA_FIGURES[name][0], ylim=(len(cases) - 0.5, -0.5))
    figure.suptitle(_data_title(result))
    save_figure(figure, path)


def _data_title(result: Mapping[str, Any]) -> str:
    return "Data: {suite}, on {processor}".format(**result)


def cell(value: Any, form: str = ",.2f") -> str:
    if isinstance(value, dict):
        return f"{value['median']:{form}} ({value['min']:{form}}-{value['max']:{form}})"
    return "" if value is None else format(value, form)


def _sharding_title(result: Mapping[str, Any]) -> str:
    text = (
        "Sharding: {suite}. {ranks} ranks with batches of {batch_size_per_rank}, threads: {threads}"
    )
    return result.get("title") or text.format(**result)


def plot_times(
    cases: list[Any],
    styles: Mapping[str, tuple[str, str]],
    title: str,
    path: Path,
    unit: str = "ms a step: median and range",
) -> None:
    figure = new_figure(9, 1.6 + 0.14 * len(cases) * (len(styles) + 1))
    axes = figure.subplots()
    for i, (name, (label, colour)) in enumerate(styles.items()):
        median, least, most = (
            np.array([case["step_ms"].get(name, {}).get(key, np.nan) for case in cases])
            for key in ("median", "min", "max")
        )
        places = np.arange(len(cases)) + 0.8 * ((i + 0.5) / len(styles) - 0.5)
        whiskers = [median - least, most - median]
        axes.barh(places, median, 0.8 / len(styles), xerr=whiskers, color=colour, label=label)
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
    axes.set(xscale="log", xlabel=unit, ylim=(len(cases) - 0.5, -0.5))
    figure.suptitle(title)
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

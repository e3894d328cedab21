"""Figures that go to a file. Matplotlib loads only when one is made."""

from pathlib import Path
from typing import Any

from jagrec.errors import InputError
from jagrec.files import publishing


def check_plot_path(path: Path | None) -> None:
    if path is None:
        return
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {path} has no known format. End it in .png, .svg or .pdf.")


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Any, path: Path) -> None:
    with publishing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower())

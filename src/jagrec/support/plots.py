"""Figures that go to a file. Matplotlib loads only when one is made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jagrec.support.errors import InputError
from jagrec.support.files import OutputFile


def plot_file(
    path: Path | None, overwrite: bool, inputs: Sequence[Path | None] = ()
) -> OutputFile | None:
    """The file that --plot names, checked before the work that it will show."""
    if path is None:
        return None
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {path} has no known format. End it in .png, .svg or .pdf.")
    output = OutputFile(path, "a plot", overwrite, inputs)
    output.check()
    return output


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Any, path: Path) -> None:
    """Save a figure in the format that the path's ending names."""
    figure.savefig(path, format=path.suffix[1:].lower())

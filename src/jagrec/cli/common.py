"""Arguments and output that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from jagrec.support.files import to_json

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw it, as PNG, SVG or PDF.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace FILE even if this command did not write it.")
]
Model = Annotated[Path, typer.Argument(help="A model's folder, or the RUN that holds it.")]
Data = Annotated[list[Path], typer.Argument(help="Files, folders or patterns.")]
Seen = Annotated[
    str,
    typer.Option(
        metavar="auto|exclude|allow",
        help="Whether lists may have items that the user has had. auto is as in training.",
    ),
]
Events = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Later rows, which count as events for the rows after them."),
]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in YAML. Flags win.")]

GENERATED_MODEL = "This model was trained on generated data."


def show(result: Any, rows: Mapping[str, str], as_json: bool) -> None:
    """Print a result on standard output: as JSON, or as a table of these rows."""
    if as_json:
        print(to_json(result))
        return
    table = Table(Column(style="bold"), Column(overflow="fold"), show_header=False, box=box.ROUNDED)
    for row in rows.items():
        table.add_row(*row)
    print_table(table)


def print_table(table: Table) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 240  # A pipe has no width to fold lines for.
    console.print(table)


def size_text(count: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"

from pathlib import Path
from typing import Annotated

import typer

from jagrec.cli.common import Json, show
from jagrec.files import is_stream

app = typer.Typer(help="Make data.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def generate(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Gzip if its name ends in .gz.")],
    rows: Annotated[int, typer.Option(min=1, help="How many rows.")] = 100_000,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="Draws other rows of the same signal.")
    ] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")] = False,
    as_json: Json = False,
) -> None:
    """Write a generated click log in Criteo's layout."""
    from jagrec.data import generated
    from jagrec.training.display import figure

    result = generated.write(out, rows, seed, overwrite)
    table = {
        "Data": "generated click log, not real data",
        "File": str(out),
        "Rows": f"{rows:,}",
        "Click rate": figure(result["click_rate"]),
        "Best reachable AUC": figure(result["best_reachable_auc"]),
    }
    if not is_stream(out):  # It may be standard output itself.
        show(result, table, as_json)

import sys
from pathlib import Path
from typing import Annotated

import typer

from jagrec.cli.common import GENERATED_MODEL, Data, Json, Model, show
from jagrec.files import is_stream


def predict(
    model: Model,
    data: Data,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="CSV, or Parquet if named so. By default, the screen."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COL", help="Carry a column along: label, int_0..12 or cat_0..25."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a click probability for each row, in input order. Labels may be absent."""
    import pyarrow as pa

    from jagrec.inference import scoring
    from jagrec.inference.click_model import ClickModel

    loaded = ClickModel.load(model)
    if loaded.trained_on_generated_data:
        typer.echo(GENERATED_MODEL, err=True)
    tables = scoring.predict(loaded, data, keep or [])
    if out is not None and str(out) != "-":
        rows = scoring.write_file(tables, out, data)
        if not is_stream(out):  # It may be standard output itself.
            show({"rows": rows, "out": str(out)}, {"Rows": f"{rows:,}", "File": str(out)}, as_json)
    elif as_json:
        show(pa.concat_tables(tables).to_pydict(), {}, as_json)
    else:
        scoring.write_csv(tables, sys.stdout)

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli.common import GENERATED_MODEL, Data, Json, Model, Overwrite, show
from jagrec.cli.flags import READING, ModelFactory, split_names, with_flags
from jagrec.data.config import ReadOptions
from jagrec.launch import launcher
from jagrec.support.files import OutputFile, is_stream


@with_flags(READING)
def predict(
    *,
    model: Model,
    data: Data,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="CSV, or Parquet if named so. By default, the screen."),
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COL,...", help="Carry these columns along.")
    ] = None,
    escape: Annotated[
        bool, typer.Option(help="In CSV, put an apostrophe before text that a spreadsheet runs.")
    ] = True,
    factory: ModelFactory = None,
    overwrite: Overwrite = False,
    flags: dict[str, Any],
    as_json: Json = False,
) -> None:
    """Write a prediction for each row, in input order. Labels may be absent."""
    launcher.tune()
    from jagrec.data.reading.sources import find_sources
    from jagrec.serving import outputs
    from jagrec.serving.model_folder import load_model

    options, loaded = ReadOptions().updated(flags), load_model(model, factory)
    if loaded.trained_on_generated_data:
        typer.echo(GENERATED_MODEL, err=True)
    sources, kept = find_sources(data), split_names(keep or [])
    tables = loaded.predict_files(sources, options, kept, outputs.is_parquet(out))
    if out is not None and str(out) != "-":
        inputs = [path for source in sources for path in (*source.paths, *source.side_files)]
        output = OutputFile(out, "a file of predictions", overwrite, inputs)
        rows, escaped = outputs.write_file(tables, output, escape)
        if not is_stream(out):  # It may be standard output itself.
            result = {"rows": rows, "out": str(out), "escaped_cells": escaped}
            show(result, {"Rows": f"{rows:,}", "File": str(out)}, as_json)
    elif as_json:
        outputs.write_json(tables, sys.stdout)
        return
    else:
        escaped = outputs.write_csv(tables, sys.stdout, escape).escaped_cells
    if escaped:
        warnings.warn(
            f"{escaped:,} of the kept cells got an apostrophe in front, since a spreadsheet would "
            "run them. To keep them as they are, pass --no-escape or write Parquet.",
            stacklevel=1,
        )

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli.common import GENERATED_MODEL, Data, Json, Model, show
from jagrec.cli.flags import READING, split_names, with_flags
from jagrec.data.config import ReadOptions
from jagrec.files import is_stream
from jagrec.training import launcher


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
    flags: dict[str, Any],
    as_json: Json = False,
) -> None:
    """Write a prediction for each row, in input order. Labels may be absent."""
    launcher.tune()
    from jagrec.data.reading.sources import find_sources
    from jagrec.inference import outputs, scoring
    from jagrec.inference.tabular_model import TabularModel

    options, loaded = ReadOptions().updated(flags), TabularModel.load(model)
    if loaded.trained_on_generated_data:
        typer.echo(GENERATED_MODEL, err=True)
    sources, kept = find_sources(data), split_names(keep or [])
    tables = scoring.predict(loaded, sources, options, kept, outputs.is_parquet(out))
    if out is not None and str(out) != "-":
        inputs = [path for source in sources for path in (*source.paths, *source.side_files)]
        rows = outputs.write_file(tables, out, inputs)
        if not is_stream(out):  # It may be standard output itself.
            show({"rows": rows, "out": str(out)}, {"Rows": f"{rows:,}", "File": str(out)}, as_json)
    elif as_json:
        outputs.write_json(tables, sys.stdout)
    else:
        outputs.write_csv(tables, sys.stdout)

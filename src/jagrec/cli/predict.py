from typing import Annotated, Any

import typer

from jagrec.cli import process
from jagrec.cli.common import GENERATED_MODEL, Data, Events, Json, Model, Overwrite
from jagrec.cli.flags import READING, ModelFactory, split_names, with_flags
from jagrec.cli.tables import Escape, Out, output_file, write_tables
from jagrec.data.config import ReadOptions
from jagrec.launch import launcher


@with_flags(READING)
def predict(
    *,
    model: Model,
    data: Data,
    out: Out = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COL,...", help="Carry these columns along.")
    ] = None,
    events: Events = None,
    escape: Escape = True,
    factory: ModelFactory = None,
    overwrite: Overwrite = False,
    flags: dict[str, Any],
    as_json: Json = False,
) -> None:
    """Write a prediction for each row, in input order. Labels may be absent."""
    launcher.tune()
    with process.importing():
        from jagrec.data.reading.sources import find_sources
        from jagrec.serving import outputs
        from jagrec.serving.model_folder import load_model

    options, loaded = ReadOptions().updated(flags), load_model(model, factory)
    if loaded.trained_on_generated_data:
        typer.echo(GENERATED_MODEL, err=True)
    sources, kept = find_sources(data), split_names(keep or [])
    fresh = find_sources(events or [])
    loaded = loaded.with_events(fresh, options) if fresh else loaded
    tables = loaded.predict_files(sources, options, kept, outputs.is_parquet(out))
    write_tables(
        tables,
        output_file(out, "a file of predictions", overwrite, [*sources, *fresh]),
        escape,
        as_json,
    )

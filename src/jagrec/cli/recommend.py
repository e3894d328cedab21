import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli import process
from jagrec.cli.common import Json, Model, Overwrite, Seen
from jagrec.cli.flags import READING, SKIPPING, with_flags
from jagrec.cli.tables import Escape, Out, output_file, write_tables
from jagrec.data.config import DataConfig, ReadOptions
from jagrec.launch import launcher

Top = Annotated[int, typer.Option(metavar="K", help="The length of each list.")]
Allowed = Annotated[
    Path | None, typer.Option("--items", metavar="FILE", help="Lists have only these items.")
]


@with_flags(READING | SKIPPING)
def recommend(
    *,
    model: Model,
    events: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Fresh events, whose users get lists. With none, the model's users do."
        ),
    ] = None,
    top: Top = 10,
    users: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Make lists for these users.")
    ] = None,
    allowed: Allowed = None,
    seen: Seen = "auto",
    exact: Annotated[bool, typer.Option("--exact", help="Do not use the model's index.")] = False,
    out: Out = None,
    escape: Escape = True,
    overwrite: Overwrite = False,
    flags: dict[str, Any],
    as_json: Json = False,
) -> None:
    """Write each user's best items. An unknown user gets what is popular now."""
    launcher.tune()
    with process.importing():
        from jagrec.data.events.listed import listed_in_file
        from jagrec.data.reading.bad_rows import BadRows
        from jagrec.data.reading.sources import find_sources
        from jagrec.serving.model_folder import load_model, retrieval_model
        from jagrec.tasks.retrieval.recommending import Recommender

    options, loaded = DataConfig().updated(flags), retrieval_model(load_model(model))
    of_lists = ReadOptions(encoding=options.encoding) if events else options
    items = listed_in_file(allowed, loaded.catalogue.items, of_lists) if allowed else None
    recommender, sources = Recommender.of(loaded, exact, items), find_sources(events or [])
    if sources:
        recommender = recommender.with_events(sources, options, BadRows(options.skip_bad_rows))
    audience = recommender.audience(
        listed_in_file(users, loaded.catalogue.users, of_lists) if users else None
    )
    if unknown := int((audience.histories.lengths == 0).sum()):
        message = f"{unknown:,} of the {len(audience.histories):,} users have no history"
        warnings.warn(f"{message}, and get what is popular now.", stacklevel=1)
    output = output_file(out, "a file of lists", overwrite, sources, users, allowed)
    write_tables(recommender.lists(audience, top, seen), output, escape, as_json)


def similar(
    model: Model,
    item: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="It may be repeated. By default, all.")
    ] = None,
    top: Top = 10,
    allowed: Allowed = None,
    out: Out = None,
    escape: Escape = True,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write the items that are most like each item."""
    launcher.tune()
    with process.importing():
        from jagrec.data.events.listed import listed_in_file, listed_values
        from jagrec.serving.model_folder import load_model, retrieval_model
        from jagrec.tasks.retrieval.recommending import Recommender

    loaded = retrieval_model(load_model(model))
    known = loaded.catalogue.items
    recommender = Recommender.of(
        loaded, True, listed_in_file(allowed, known, ReadOptions()) if allowed else None
    )
    tables = recommender.similar(listed_values(item, known, "--item") if item else None, top)
    write_tables(
        tables, output_file(out, "a file of lists", overwrite, (), allowed), escape, as_json
    )

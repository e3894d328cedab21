import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Column, Table

from jagrec.cli import process
from jagrec.cli.common import Config, Json, Overwrite, print_table, show, size_text
from jagrec.cli.flags import COLUMNS, PREPARING, with_flags
from jagrec.data import download as downloads
from jagrec.data.config import DataConfig
from jagrec.support.errors import InputError, printable
from jagrec.support.files import is_stream, to_json
from jagrec.support.progress import showing_progress
from jagrec.support.settings import read_settings
from jagrec.training.config import TrainConfig

app = typer.Typer(
    help="Inspect, prepare, generate or fetch data, or clear its cache.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Data = Annotated[list[Path] | None, typer.Argument(help="Files, folders or patterns.")]


@app.command()
@with_flags(COLUMNS)
def inspect(
    *,
    data: Data = None,
    config: Config = None,
    flags: dict[str, Any],
    rows: Annotated[int | None, typer.Option(min=1, help="Stop after about this many.")] = None,
    as_json: Json = False,
) -> None:
    """Show how each column will be read, and the rows that are bad."""
    with process.importing():
        from jagrec.data import inspection

    with showing_progress("Inspecting") as report:
        result = inspection.inspect(_settings(data, config, flags), rows, report)
    if as_json:
        print(to_json(result))
        return
    counts = Column("Distinct", justify="right"), Column("Missing", justify="right")
    table = Table("Column", "Read as", "Because of", *counts, "Examples", box=box.SIMPLE_HEAD)
    table.title = "{rows:,} rows of {format}".format(**result)
    table.caption = "Counts of distinct values beyond 4,096 are estimates."
    for column in result["columns"]:
        table.add_row(
            *(printable(column["name"]), column["kind"], column["reason"]),
            *(f"{column['distinct']:,}", f"{column['missing']:,}"),
            ", ".join(printable(text, 24) for text in column["examples"]),
        )
    print_table(table)


@app.command()
@with_flags(PREPARING)
def prepare(
    *,
    data: Data = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write, for 'train DIR'.")],
    config: Config = None,
    flags: dict[str, Any],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace other prepared data in DIR.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Convert files once, to the form that training maps. If interrupted, run it again."""
    with process.importing():
        from jagrec.data.preparing.prepare import prepare

    with showing_progress("Preparing") as report:
        prepared, how = prepare(_settings(data, config, flags), out, report, overwrite)
    for notice in prepared.metadata["notices"]:
        warnings.warn(notice, stacklevel=1)
    result: dict[str, Any] = {"out": str(out), "status": how, **prepared.summary()}
    table = {
        "Folder": f"{out} ({how})",
        "Rows": "{train_rows:,} training, {valid_rows:,} validation".format(**result),
        "Tables": f"{len(result['table_rows'])}, with {sum(result['table_rows'].values()):,} rows",
    }
    show(result, table, as_json)


@app.command()
def download(
    name: Annotated[str, typer.Argument(help=f"{', '.join(downloads.MOVIELENS)}, or criteo.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, the set's name.")
    ] = None,
    url: Annotated[
        str, typer.Option("--url", metavar="URL", help="The folder that has NAME.zip.")
    ] = downloads.MOVIELENS_URL,
    as_json: Json = False,
) -> None:
    """Fetch and unpack a MovieLens set, and show its terms. For Criteo, say where to get it."""
    folder = out or Path(name)
    downloads.check_downloadable(name, folder)
    typer.echo(downloads.TERMS, err=True)
    with showing_progress("Connecting", unit="bytes") as report:
        names = downloads.download(name, folder, url, lambda size: report("Fetching", size))
    result = {"name": name, "out": str(folder), "files": names}
    command = f"jagrec train {folder} --threshold 4 --out run"
    show(result, {"Files": printable(", ".join(names), 400), "To train": command}, as_json)


@app.command()
def generate(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Gzip if its name ends in .gz.")],
    rows: Annotated[
        int | None,
        typer.Option(min=1, help="How many rows.  [default: 100,000; of events, 20,000]"),
    ] = None,
    events: Annotated[
        bool, typer.Option("--events", help="A shop's log of customer, product and date, as CSV.")
    ] = False,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="Draws other rows of the same signal.")
    ] = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a generated click log in Criteo's layout, or an event log."""
    if events:
        from jagrec.data.events import shop

        result, figures = shop.write(out, rows or 20_000, seed, overwrite), {}
    else:
        from jagrec.data import generated
        from jagrec.tasks.task import figure

        result = generated.write(out, rows or 100_000, seed, overwrite)
        figures = {
            "Click rate": figure(result["click_rate"]),
            "Best reachable AUC": figure(result["best_reachable_auc"]),
        }
    table = {
        "Data": f"generated {'event' if events else 'click'} log, not real data",
        "File": str(out),
        "Rows": f"{result['rows']:,}",
        **figures,
    }
    if not is_stream(out):  # It may be standard output itself.
        show(result, table, as_json)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete all of it.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear the data that 'train' has prepared and keeps. It holds raw ids."""
    from jagrec.data.preparing.cache_folder import CacheFolder

    folder = CacheFolder.from_environment()
    result = folder.summary()
    if clear:
        before = result["bytes"]
        folder.clear()
        result = folder.summary()
        result["cleared_bytes"] = before - result["bytes"]
    entries, size = result["entries"], size_text(result["bytes"])
    rows = {"Folder": result["folder"], "Size": f"{size} of {size_text(folder.limit)}"}
    if clear:
        rows["Cleared"] = size_text(result["cleared_bytes"])
    for number, entry in enumerate(entries, 1):
        sources = printable(", ".join(entry["sources"] or ["unfinished"]), 120)
        rows[f"Entry {number}"] = f"{size_text(entry['bytes'])}: {sources}"
    show(result, rows, as_json)
    if clear and entries:
        raise InputError(
            f"{len(entries)} of the entries are being prepared by another process, or cannot be "
            "deleted. Clear the cache again once that has ended."
        )


def _settings(data: list[Path] | None, file: Path | None, flags: dict[str, Any]) -> DataConfig:
    """Return the data settings. The file may have settings for training too."""
    config = DataConfig() if file is None else TrainConfig().updated(read_settings(file), file)
    config = config.updated(flags | ({"data": data} if data else {}))
    if not config.data:
        raise InputError("there is no DATA. Name a file, a folder or a pattern.")
    return DataConfig.within(config)

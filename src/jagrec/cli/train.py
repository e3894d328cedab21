from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli.common import Config, Json, show
from jagrec.cli.flags import TRAINING, with_flags
from jagrec.training import launcher
from jagrec.training.run_folder import RunFolder
from jagrec.training.settling import settle_config


@with_flags(TRAINING)
def train(
    *,
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Files, folders, patterns or prepared data. With none, a log is generated."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write the run to.")],
    config: Config = None,
    flags: dict[str, Any],
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in RUN.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in RUN.")] = False,
    as_json: Json = False,
) -> None:
    """Train a model, and keep the one with the best validation loss. It runs under torchrun too."""
    flags |= {"data": data} if data else {}
    if not launcher.is_a_rank():
        RunFolder(out).check_usable(resume, overwrite)
        settings = settle_config(RunFolder(out), config, flags, resume)
        if settings.nproc > 1:
            launcher.check_shareable([config, *settings.data, *settings.valid])
            raise typer.Exit(launcher.run_again(settings.nproc))
    from jagrec.training import display, run

    try:
        metrics = run.train(out, config, flags, resume, overwrite)
    except run.Interrupted as stop:
        if launcher.is_first_rank():
            typer.echo(stop, err=True)
        raise typer.Exit(128 + stop.signal_number) from None
    if launcher.is_first_rank():
        places = {"Model": str(out / "model"), "Report": str(out / "report.html")}
        show(metrics, display.summarise(metrics) | places, as_json)

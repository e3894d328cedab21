from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli.common import Json, show
from jagrec.training import launcher
from jagrec.training.config import TrainConfig
from jagrec.training.run_folder import RunFolder
from jagrec.training.settling import settle_config


def _flag(text: str, setting: str | None = None, metavar: str | None = None) -> Any:
    """An option whose default is a setting's, so that a config file can take its place."""
    default = f"  [default: {getattr(TrainConfig(), setting)}]" if setting else ""
    return typer.Option(help=text + default, metavar=metavar, show_default=False)


def train(
    out: Annotated[Path, _flag("The folder to write the run to.", metavar="RUN")],
    data: Annotated[
        list[Path] | None,
        typer.Argument(help="Files in Criteo's layout. With none, a click log is generated."),
    ] = None,
    config: Annotated[Path | None, _flag("Settings in YAML. Flags win.", metavar="FILE")] = None,
    model: Annotated[str | None, _flag("The architecture.", "model")] = None,
    valid: Annotated[
        list[Path] | None, _flag("Validate on this file, and split nothing off.", metavar="FILE")
    ] = None,
    valid_fraction: Annotated[
        float | None, _flag("The share of rows to validate on.", "valid_fraction")
    ] = None,
    split: Annotated[str | None, _flag("Which rows those are.", "split", "tail|random")] = None,
    epochs: Annotated[int | None, _flag("The most passes over the data.", "epochs")] = None,
    patience: Annotated[
        int | None,
        _flag("Stop after this many validations with no new best; 0 for never.", "patience"),
    ] = None,
    batch_size: Annotated[int | None, _flag("By default 16 to 2048, by the data's size.")] = None,
    lr: Annotated[
        float | None, _flag("The MLPs' learning rate. The tables' follows it.", "lr")
    ] = None,
    seed: Annotated[int | None, _flag("Fixes the weights, split and order.", "seed")] = None,
    device: Annotated[str | None, _flag("Where to train.", "device")] = None,
    checkpoint_every: Annotated[
        int | None, _flag("Save at least this often.", "checkpoint_every", "STEPS")
    ] = None,
    nproc: Annotated[int | None, _flag("Processes to shard over, on this host.", "nproc")] = None,
    sharding: Annotated[
        str | None, _flag("A strategy for all tables, or a plan's file.", "sharding", "NAME|FILE")
    ] = None,
    timeout: Annotated[
        float | None, _flag("End the job if a rank is silent this long.", "timeout", "SECONDS")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in RUN.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in RUN.")] = False,
    as_json: Json = False,
) -> None:
    """Train a model, and keep the one with the best validation loss. It runs under torchrun too."""
    given = {name: value for name, value in locals().items() if value not in (None, [])}
    flags = {name: value for name, value in given.items() if name in vars(TrainConfig())}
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

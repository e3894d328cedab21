import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli import process
from jagrec.cli.common import Json, show
from jagrec.cli.flags import TRAINING, USUAL, with_flags
from jagrec.cli.launching import DryRun, Hostfile, NumaNodes, become_a_rank
from jagrec.launch import launcher
from jagrec.support.errors import InputError
from jagrec.training.resolve_config import resolve_config
from jagrec.training.run_folder import RunFolder

_TARGET_MISSED = 3


def _usual(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel=USUAL)


@with_flags(
    TRAINING,
    usual=["label", "user", "item", "time", "from_run", "model", "epochs", "nproc"],
)
def train(
    *,
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Files, folders, patterns or prepared data. With none, a log is generated."
        ),
    ] = None,
    out: Annotated[Path, _usual("--out", "The folder to write the run to.", "RUN")],
    flags: dict[str, Any],
    config: Annotated[
        Path | None, _usual("--config", "Settings in YAML. Flags override them.", "FILE")
    ] = None,
    resume: Annotated[bool, _usual("--resume", "Continue the run in RUN.")] = False,
    overwrite: Annotated[bool, _usual("--overwrite", "Replace the run in RUN.")] = False,
    numa_nodes: NumaNodes = None,
    hostfile: Hostfile = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Train a model, and keep the one that validates best. It runs under torchrun and srun."""
    if dry_run and as_json:
        raise InputError("--dry-run prints lines of text. Leave out --json.")
    launcher.load_libraries()
    flags |= {"data": data} if data else {}
    nproc, inputs = None, []
    if not launcher.is_a_rank():
        settings = resolve_config(RunFolder(out), config, flags, resume)
        RunFolder(out).check_usable(resume, overwrite, settings.from_run)
        inputs = [config, *settings.data, *settings.valid]
        # The count in an earlier run's settings was for other hardware than --numa-nodes names.
        nproc = settings.nproc if "nproc" in flags or not numa_nodes else None
        nproc = nproc or (None if settings.device == "cpu" else 1)
    become_a_rank(nproc, numa_nodes, hostfile, dry_run, inputs)
    with process.importing():
        from jagrec.launch.train import Request, train_in_job
        from jagrec.tasks.task import figure
        from jagrec.training.signals import Interrupted

    try:
        run = train_in_job(Request(flags, config, resume, overwrite), out)
    except Interrupted as stop:
        again = ["jagrec", "train", "--out", str(out), "--resume"]
        own_model = flags.get("model") if ":" in flags.get("model", "") else None
        repeated = {"--model": own_model, "--numa-nodes": numa_nodes, "--hostfile": hostfile}
        again += [word for flag, value in repeated.items() if value for word in (flag, str(value))]
        if launcher.is_first_rank():
            typer.echo(f"{stop} To continue: {shlex.join(again)}", err=True)
        raise typer.Exit(128 + stop.signal_number) from None
    if launcher.is_first_rank():
        places = {"Model": str(out / "model"), "Report": str(out / "report.html")}
        show(run.metrics, run.summary | places, as_json)
    if (target := run.metrics.get("target")) and not target["reached"]:
        if launcher.is_first_rank():
            highest = figure(target["highest_auc"])
            typer.echo(f"AUC {target['auc']} was not reached. The highest was {highest}.", err=True)
        raise typer.Exit(_TARGET_MISSED)

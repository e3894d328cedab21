import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from jagrec.cli.common import Config, Json, show
from jagrec.cli.flags import TRAINING, with_flags
from jagrec.cli.launching import DryRun, Hostfile, NumaNodes, become_a_rank
from jagrec.launch import launcher
from jagrec.support.errors import InputError
from jagrec.training.resolve_config import resolve_config
from jagrec.training.run_folder import RunFolder

_TARGET_MISSED = 3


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
    numa_nodes: NumaNodes = None,
    hostfile: Hostfile = None,
    dry_run: DryRun = False,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in RUN.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in RUN.")] = False,
    as_json: Json = False,
) -> None:
    """Train a model, and keep the one with the best validation loss. It runs under torchrun too."""
    if dry_run and as_json:
        raise InputError("--dry-run prints lines of text. Leave out --json.")
    launcher.load_libraries()
    flags |= {"data": data} if data else {}
    nproc, inputs = None, []
    if not launcher.is_a_rank():
        RunFolder(out).check_usable(resume, overwrite)
        settings = resolve_config(RunFolder(out), config, flags, resume)
        inputs = [config, *settings.data, *settings.valid]
        # The count in an earlier run's settings was for other hardware than these flags name.
        nproc = flags.get("nproc") if numa_nodes else settings.nproc
        nproc = nproc or (None if settings.device == "cpu" else 1)
    become_a_rank(nproc, numa_nodes, hostfile, dry_run, inputs)
    from jagrec.training import display, run

    try:
        metrics = run.train(out, config, flags, resume, overwrite)
    except run.Interrupted as stop:
        if launcher.is_first_rank():
            placing = {"--numa-nodes": numa_nodes, "--hostfile": hostfile}
            again = [f"{flag} {shlex.quote(str(v))}" for flag, v in placing.items() if v]
            typer.echo(" ".join([str(stop), *again]), err=True)
        raise typer.Exit(128 + stop.signal_number) from None
    if launcher.is_first_rank():
        places = {"Model": str(out / "model"), "Report": str(out / "report.html")}
        show(metrics, display.summarise(metrics) | places, as_json)
    if (target := metrics.get("target")) and not target["reached"]:
        if launcher.is_first_rank():
            highest = display.figure(target["highest_auc"])
            typer.echo(f"AUC {target['auc']} was not reached. The highest was {highest}.", err=True)
        raise typer.Exit(_TARGET_MISSED)

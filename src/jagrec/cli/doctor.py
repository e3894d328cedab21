from typing import Annotated

import typer

from jagrec.cli.common import Json, show
from jagrec.cli.launching import DryRun, Hostfile, Nproc, NumaNodes, become_a_rank
from jagrec.launch import launcher


def doctor(
    nproc: Nproc = None,
    device: Annotated[str, typer.Option(help="Where to run the training check.")] = "cpu",
    numa_nodes: NumaNodes = None,
    hostfile: Hostfile = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Show versions, hardware and tuning, and check sharded training. Works under torchrun."""
    launcher.load_libraries()
    become_a_rank(nproc or (None if device == "cpu" else 1), numa_nodes, hostfile, dry_run)
    from jagrec.bench import doctor

    findings = doctor.examine(device)
    if launcher.is_first_rank():
        show(findings, doctor.describe(findings), as_json)
    raise typer.Exit(0 if findings["ok"] else 1)

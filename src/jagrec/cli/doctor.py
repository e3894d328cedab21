from typing import Annotated

import typer

from jagrec.cli.common import Json, show
from jagrec.training import launcher


def doctor(
    nproc: Annotated[int, typer.Option(min=1, help="Processes for the training check.")] = 1,
    device: Annotated[str, typer.Option(help="Where to run it.")] = "cpu",
    as_json: Json = False,
) -> None:
    """Show versions and hardware, and check a small sharded training run. Works under torchrun."""
    if nproc > 1 and not launcher.is_a_rank():
        raise typer.Exit(launcher.run_again(nproc))
    from jagrec.bench import doctor

    findings = doctor.examine(device)
    if launcher.is_first_rank():
        show(findings, doctor.describe(findings), as_json)
    raise typer.Exit(0 if findings["ok"] else 1)

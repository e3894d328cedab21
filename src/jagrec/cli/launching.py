"""The flags of commands that run as a job."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from jagrec.launch import launcher
from jagrec.machine.numa import parse_list
from jagrec.support.errors import InputError, quoted

_option = functools.partial(typer.Option, rich_help_panel="Hardware and ranks")
Nproc = Annotated[
    int | None, _option(min=1, help="Ranks on each host. By default, one for each NUMA node.")
]
NumaNodes = Annotated[
    str | None, _option(metavar="N,...", help="Use only these NUMA nodes' cores and memory.")
]
Hostfile = Annotated[
    Path | None, _option(metavar="FILE", help="Run on these hosts, over ssh. One a line.")
]
DryRun = Annotated[
    bool, _option("--dry-run", help="Print the ranks' places, or the ssh commands, and stop.")
]


def become_a_rank(
    nproc: int | None,
    numa_nodes: str | None = None,
    hostfile: Path | None = None,
    dry_run: bool = False,
    inputs: Iterable[Path | str | None] = (),
) -> None:
    """Return in a process that has to do the work. One that launches ranks exits as they do."""
    status = launcher.start(nproc, parse_nodes(numa_nodes), hostfile, dry_run, inputs)
    if status is not None:
        raise typer.Exit(status)


def parse_nodes(text: str | None) -> list[int] | None:
    if text is None:
        return None
    runs = [run.strip() for run in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,4}(-[0-9]{1,4})?", run) and parse_list(run) for run in runs):
        raise InputError(f"--numa-nodes is {quoted(text)}, and must be like 2,3 or 0-3.")
    return parse_list(text)

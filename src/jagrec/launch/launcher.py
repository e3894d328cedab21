"""Run this same command as the ranks of a job, each in its place. It does not import torch."""

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jagrec.launch import hosts
from jagrec.launch.supervising import Member, follow_supervisor, supervise
from jagrec.machine import libraries, tuning
from jagrec.machine.numa import format_list, read_host
from jagrec.machine.placement import default_ranks, places
from jagrec.support.errors import InputError
from jagrec.support.files import is_stream

STORE_VARIABLE = "JAGREC_STORE_FILE"  # On one host ranks meet in a file, and need no free port.


class Launch(NamedTuple):
    nproc: int | None = None  # On each host. By default, one for each NUMA node.
    numa_nodes: Sequence[int] | None = None
    hostfile: Path | None = None
    dry_run: bool = False


def is_a_rank() -> bool:
    is_one_of_several = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return is_one_of_several or "TORCHELASTIC_RUN_ID" in os.environ


def is_first_rank() -> bool:
    return not is_a_rank() or os.environ["RANK"] == "0"


def is_ours() -> bool:
    return STORE_VARIABLE in os.environ


def load_libraries() -> None:
    """It may start the command over, so it comes before any input is read."""
    if tuning.is_enabled() and "torch" not in sys.modules and not is_ours():
        libraries.restart_with_libraries()


def tune(numa_nodes: Sequence[int] | None = None) -> None:
    """A program that imported torch, and then called the command line, keeps its own settings."""
    if "torch" not in sys.modules or is_a_rank() or numa_nodes:
        tuning.tune_process(numa_nodes)


def start(launch: Launch, inputs: Iterable[Path | str | None] = ()) -> int | None:
    """The exit status of the job; or None in a process that is now tuned, and does the work."""
    if is_a_rank():
        if not is_ours() and (launch.hostfile or launch.dry_run):
            raise InputError("torchrun has started the ranks. Leave out --hostfile and --dry-run.")
        if is_ours():
            follow_supervisor()
        tune(launch.numa_nodes)
        return None
    pipes = [path for path in inputs if path is not None and is_stream(Path(path))]
    among = hosts.place_among_hosts()
    if launch.hostfile is not None and among is None:
        refuse_pipes(pipes)
        return _run_on_hosts(hosts.read_hostfile(launch.hostfile), launch.dry_run)
    host = read_host()
    nproc = launch.nproc or default_ranks(host, launch.numa_nodes)
    if pipes and not launch.nproc:
        nproc = 1
    shares = places(host, nproc, launch.numa_nodes)
    if nproc > 1:
        refuse_pipes(pipes)
    if launch.dry_run:
        for rank, (cpus, nodes, threads) in enumerate(shares):
            own = os.environ.get("MKL_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
            place = tuning.describe_place(format_list(cpus), format_list(nodes), own or threads)
            print(f"rank {rank}: {place}")
        return 0
    if nproc == 1 and (among is None or len(among[1]) == 1):
        if among is not None:
            follow_supervisor()
        tune(launch.numa_nodes)
        return None
    return _run_here(nproc, *among or (0, []))


def variables_of_rank(rank: int, nproc: int, folder: str) -> dict[str, str]:
    """For a job on this host alone, whose ranks meet in `folder`."""
    return {
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME")
        or ("lo0" if sys.platform == "darwin" else "lo"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(nproc)),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        STORE_VARIABLE: str(Path(folder, "store")),
    }


def _run_here(nproc: int, position: int, addresses: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="jagrec-") as folder:
        ranks = [variables_of_rank(rank, nproc, folder) for rank in range(nproc)]
        if addresses:
            follow_supervisor()
        if len(addresses) > 1:
            interface = os.environ.get("GLOO_SOCKET_IFNAME") or hosts.interface_towards(
                addresses[1 if position == 0 else 0]
            )
            for rank, variables in enumerate(ranks):
                del variables["GLOO_SOCKET_IFNAME"]
                variables |= {"GLOO_SOCKET_IFNAME": interface} if interface else {}
                # Until the ranks have met, and know how many the other hosts have.
                variables["RANK"] = str(position * nproc + rank)
                variables["WORLD_SIZE"] = str(len(addresses) * nproc)
        where = f" of {addresses[position]}" if addresses else ""
        return supervise([Member(f"rank {r}{where}", _command(), v) for r, v in enumerate(ranks)])


def _run_on_hosts(addresses: list[str], dry_run: bool) -> int:
    commands = hosts.ssh_commands(addresses, [w for w in _command() if w != "--dry-run"])
    if dry_run:
        print("\n".join(map(shlex.join, commands)))
        return 0
    if not shutil.which("ssh"):
        raise InputError("--hostfile needs ssh, which is not installed. Or use torchrun.")
    pairs = zip(addresses, commands, strict=True)
    return supervise([Member(f"host {a}", command, {}, is_remote=True) for a, command in pairs])


def _command() -> list[str]:
    return [sys.executable, "-P", "-m", "jagrec", *sys.argv[1:]]


def refuse_pipes(paths: Iterable[Path | str]) -> None:
    for path in paths:
        if is_stream(Path(path)):
            raise InputError(f"{path} is a pipe, and every rank has to read it. Give a file.")

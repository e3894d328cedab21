"""Run the current command again as the ranks of a job. Importing it does not import torch."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from jagrec.launch import hosts
from jagrec.launch.workers import STORE_VARIABLE, Worker, rank_variables
from jagrec.machine import binding, libraries, tuning
from jagrec.machine.numa import format_list, read_host
from jagrec.machine.placement import default_ranks, places
from jagrec.machine.processes import IS_UNIX, follow_launcher
from jagrec.support.errors import InputError
from jagrec.support.files import is_stream, job_folder


def is_a_rank() -> bool:
    """Whether a launcher, ours, torchrun or srun, has started this process as a rank."""
    is_one_of_several = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return is_one_of_several or "TORCHELASTIC_RUN_ID" in os.environ


def is_first_rank() -> bool:
    return not is_a_rank() or os.environ["RANK"] == "0"


def is_ours() -> bool:
    """Whether jagrec's own launcher has started this process as a rank."""
    return STORE_VARIABLE in os.environ


def load_libraries() -> None:
    """Preload a faster malloc and OpenMP. It may restart the command, so call it first."""
    if tuning.is_enabled() and "torch" not in sys.modules and not is_ours():
        libraries.restart_with_libraries()


def tune(numa_nodes: Sequence[int] | None = None) -> None:
    """Tune this process, unless a program that had imported torch called the command line."""
    if "torch" not in sys.modules or is_a_rank() or numa_nodes:
        tuning.tune_process(numa_nodes)


def start(
    nproc: int | None,
    numa_nodes: Sequence[int] | None,
    hostfile: Path | None,
    dry_run: bool,
    inputs: Iterable[Path | str | None],
) -> int | None:
    """Start the job's ranks, unless this process is one or can do the work alone.

    Returns the job's exit status, or None in a process that is tuned and has to do the work.
    """
    if is_a_rank():
        if not is_ours() and (hostfile or dry_run):
            raise InputError(
                "torchrun or srun has started the ranks. Leave out --hostfile and --dry-run."
            )
        if is_ours():
            follow_launcher()
        tune(numa_nodes)
        return None
    pipes = [path for path in inputs if path is not None and is_stream(Path(path))]
    among = hosts.place_among_hosts()
    if hostfile is not None and among is None:
        refuse_pipes(pipes)
        return _run_on_hosts(hosts.read_hostfile(hostfile), dry_run)
    host = read_host()
    nproc = nproc or (1 if pipes else default_ranks(host, numa_nodes))
    shares = places(host, nproc, numa_nodes)
    if nproc > 1:
        refuse_pipes(pipes)
    if dry_run:
        for rank, (cpus, nodes, threads) in enumerate(shares):
            own = os.environ.get("MKL_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
            place = tuning.describe_place(format_list(cpus), format_list(nodes), own or threads)
            print(f"rank {rank}: {place}")
        return 0
    if among is not None:
        follow_launcher()
    if nproc == 1 and (among is None or len(among[1]) == 1):
        tune(numa_nodes)
        return None
    return _run_here(nproc, *among or (0, []))


def run_workers(workers: Sequence[Worker]) -> list[int | None]:
    """Run the workers to their end. See `elastic.run_workers`."""
    with binding.keeping_affinity():  # Under OMP_PROC_BIND, torch's import pins us to one core.
        from jagrec.launch import elastic
    return elastic.run_workers(workers)


def _run_job(workers: Sequence[Worker]) -> int:
    """Run the workers, explain the failures that they could not, and return the exit status."""
    job_status = 0
    for worker, status in zip(workers, run_workers(workers), strict=True):
        if failure := worker.describe_failure(status):
            print(f"error: {failure}", file=sys.stderr)
            status = 1
        if status:
            job_status = max(job_status, status if status > 0 else 128 - status)
    return job_status


def _run_here(nproc: int, position: int, addresses: list[str]) -> int:
    """Run this host's ranks. `addresses` are the hostfile's, and this host has `position`."""
    where = f" of {addresses[position]}" if addresses else ""
    with job_folder() as folder:
        workers = []
        for rank in range(nproc):
            variables = rank_variables(rank, nproc, folder)
            if len(addresses) > 1:
                del variables["GLOO_SOCKET_IFNAME"], variables["NCCL_SOCKET_IFNAME"]
                variables |= hosts.interface_variables(addresses[1 if position == 0 else 0])
                # Until the ranks have met, and know how many the other hosts have.
                variables["RANK"] = str(position * nproc + rank)
                variables["WORLD_SIZE"] = str(len(addresses) * nproc)
            workers.append(Worker(f"rank {rank}{where}", _command(), variables))
        return _run_job(workers)


def _run_on_hosts(addresses: list[str], dry_run: bool) -> int:
    commands = hosts.ssh_commands(addresses, [w for w in _command() if w != "--dry-run"])
    if dry_run:
        print("\n".join(map(shlex.join, commands)))
        return 0
    if not IS_UNIX:
        raise InputError("--hostfile needs Linux or macOS.")
    if not shutil.which("ssh"):
        raise InputError("--hostfile needs ssh, which is not installed. Or use torchrun.")
    pairs = zip(addresses, commands, strict=True)
    return _run_job([Worker(f"host {a}", command, {}, is_remote=True) for a, command in pairs])


def _command() -> list[str]:
    return [sys.executable, "-P", "-m", "jagrec", *sys.argv[1:]]


def refuse_pipes(paths: Iterable[Path | str]) -> None:
    for path in paths:
        if is_stream(Path(path)):
            raise InputError(f"{path} is a pipe, and every rank has to read it. Give a file.")

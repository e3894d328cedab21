"""Take part in the job that torchrun, srun or jagrec's launcher has started this process for."""

import contextlib
import datetime
import functools
import os
import socket
from collections.abc import Iterator

import torch
from torch import distributed as dist

from jagrec.comm.communicator import Communicator
from jagrec.comm.devices import device_for
from jagrec.comm.process_groups import LONGEST_TIMEOUT, connecting, destroy_groups
from jagrec.launch import hosts, launcher, slurm
from jagrec.launch.workers import STORE_VARIABLE
from jagrec.support.errors import InputError, RankError

_LEAST_START_SECONDS = 120  # Ranks take unequal times to import torch.


def is_in_a_job() -> bool:
    """Whether this process is a rank already: a launcher's, or by a process group of its own."""
    if _has_process_group():
        return True
    slurm.adopt_step()
    return launcher.is_a_rank()


def local_size() -> int:
    """The number of ranks on this host, as the launcher gave it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launcher.is_a_rank() else 1


@contextlib.contextmanager
def connected(device_name: str, timeout: float) -> Iterator[Communicator]:
    """Connect to the job's other ranks, if there are any, and select this rank's device.

    A process group that the program has already made is used, and left open.
    """
    if _has_process_group():
        yield _communicator_on(device_name, timeout)
        return
    if not launcher.is_a_rank() or os.environ["WORLD_SIZE"] == "1":
        device_for(device_name)
        yield Communicator.single_process()
        return
    if device_name.startswith("cuda:") and local_size() > 1:
        raise InputError(f"ranks cannot share {device_name}. Pass --device cuda, for one each.")
    _init_process_group(device_name.startswith("cuda") and dist.is_nccl_available(), timeout)
    try:
        yield _communicator_on(device_name, timeout)
    except RankError:
        raise  # Closing the groups could wait for the rank that failed.
    except BaseException:
        destroy_groups()
        raise
    destroy_groups()


def launchers(comm: Communicator) -> tuple[set[str], bool]:
    """A name for each of the job's torchrun agents, and whether one has restarted its ranks."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    name = run_id and "/".join([socket.gethostname(), str(os.getppid()), *run_id.split()])
    found = comm.all_gather_object((name, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))
    return {name for name, _ in found if name}, any(restarts for _, restarts in found)


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _communicator_on(device_name: str, timeout: float) -> Communicator:
    comm = Communicator(timeout=timeout)
    with comm.fail_together("choosing a device"):
        if (device := device_for(device_name)).type == "cuda":
            torch.cuda.set_device(device)
    return comm


def _init_process_group(over_nccl: bool, timeout: float) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    limit = datetime.timedelta(seconds=min(max(timeout, _LEAST_START_SECONDS), LONGEST_TIMEOUT))
    with connecting(rank, size):
        store: dist.Store
        if launcher.is_ours() and (among := hosts.place_among_hosts()) and len(among[1]) > 1:
            store, rank, size = _meet_hosts(among[0], len(among[1]), limit)
        elif launcher.is_ours():
            store = dist.FileStore(os.environ[STORE_VARIABLE], size)
        else:
            store = _store_at_master_address(limit)
            store = dist.PrefixStore(f"jagrec-{_attempt(store, rank)}", store)
        backend = "nccl" if over_nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)


@functools.cache
def _store_at_master_address(limit: datetime.timedelta) -> dist.Store:
    """It stays open: under srun rank 0 serves it, and others may be a call of `train` ahead."""
    return next(dist.rendezvous("env://", timeout=limit))[0]


def _meet_hosts(
    position: int, count: int, limit: datetime.timedelta
) -> tuple[dist.Store, int, int]:
    """The store, this rank and the job's size. Each host has chosen its own number of ranks."""
    address, local = os.environ["MASTER_ADDR"], int(os.environ["LOCAL_RANK"])
    port, serves = int(os.environ["MASTER_PORT"]), position == local == 0
    store = dist.TCPStore(address, port, None, serves, limit, wait_for_workers=False)
    store.set(f"jagrec-host-{position}", str(local_size()))
    sizes = [int(store.get(f"jagrec-host-{other}")) for other in range(count)]
    os.environ["GROUP_RANK"] = str(position)  # As torchrun tells a rank its host.
    return store, sum(sizes[:position]) + local, sum(sizes)


def _attempt(store: dist.Store, rank: int) -> str:
    """A name for this start of the job, which all its ranks agree on.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and its agents do
    not all count the same restarts. So each rank asks rank 0, under a key that is new.
    """
    if rank > 0:
        question = store.add("jagrec-questions", 1)
        return store.get(f"jagrec-answer-{question}").decode()
    name = str(store.add("jagrec-attempts", 1))
    for _ in range(int(os.environ["WORLD_SIZE"]) - 1):
        store.set(f"jagrec-answer-{store.add('jagrec-answers', 1)}", name)
    return name

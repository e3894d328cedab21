"""A launcher's worker processes: local ranks, or ssh to the launchers of other hosts."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jagrec.machine.network import LOOPBACK, interface_towards
from jagrec.machine.processes import describe_crash

STORE_VARIABLE = "JAGREC_STORE_FILE"  # On one host ranks meet in a file, and need no free port.
_NOT_FOUND, _SSH_FAILED = (126, 127), 255


class Worker(NamedTuple):
    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    is_remote: bool = False

    def describe_failure(self, status: int | None) -> str | None:
        """Explain an exit status with which the worker cannot have given a message of its own."""
        if self.is_remote and status == _SSH_FAILED:
            return f"{self.name} cannot be reached by ssh with no password, or was lost."
        if self.is_remote and status in _NOT_FOUND:
            return (
                f"{self.name} did not find this Python. It needs the same installation at the "
                "same path."
            )
        crash = describe_crash(status or 0)
        return crash and f"{self.name} {crash}"


def rank_variables(rank: int, nproc: int, folder: str) -> dict[str, str]:
    """The environment of a rank in a job on this host alone, whose ranks meet in `folder`."""
    loopback = interface_towards(LOOPBACK) or ""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or loopback,
        "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME") or loopback,
        STORE_VARIABLE: str(Path(folder, "store")),
    }

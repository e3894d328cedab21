"""A launcher's worker processes: local ranks, or ssh to the launchers of other hosts."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

STORE_VARIABLE = "JAGREC_STORE_FILE"  # On one host ranks meet in a file, and need no free port.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
HELLO = b"\0"  # The first byte on a control pipe. Each later one is the number of a signal.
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
        if status is None or status >= 0 or -status in STOP_SIGNALS:
            return None
        hint = " If nobody sent it, memory ran out." if status == -signal.SIGKILL else ""
        return f"{self.name} died by {signal.Signals(-status).name}.{hint}"


def rank_variables(rank: int, nproc: int, folder: str) -> dict[str, str]:
    """The environment of a rank in a job on this host alone, whose ranks meet in `folder`."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or loopback,
        "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME") or loopback,
        STORE_VARIABLE: str(Path(folder, "store")),
    }


def follow_launcher() -> None:
    """In a worker: take the launcher's signals, and end with it, even if it gets SIGKILL.

    Both come through the control pipe on standard input, since that also crosses ssh.
    """

    def watch() -> None:
        has_launcher = False  # It has none if a person ran a command that --dry-run printed.
        with contextlib.suppress(OSError):
            while byte := os.read(0, 1):
                has_launcher |= byte == HELLO
                if byte[0] in STOP_SIGNALS:
                    os.kill(os.getpid(), byte[0])
        if has_launcher:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

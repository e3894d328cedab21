"""Run this same command as several ranks on this host. It does not import torch."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from jagrec.errors import InputError
from jagrec.files import is_stream

STORE_VARIABLE = "JAGREC_STORE_FILE"  # The ranks meet in a file, so no port has to be free.
_GRACE_SECONDS = 10  # For the others to say why they stop, once one rank has failed.


def is_a_rank() -> bool:
    is_one_of_several = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return is_one_of_several or "TORCHELASTIC_RUN_ID" in os.environ


def is_first_rank() -> bool:
    return not is_a_rank() or os.environ["RANK"] == "0"


def is_ours() -> bool:
    return STORE_VARIABLE in os.environ


def check_shareable(paths: Iterable[Path | str | None]) -> None:
    for path in paths:
        if path is not None and is_stream(Path(path)):
            raise InputError(f"{path} is a pipe, and every rank has to read it. Give a file.")


def run_again(nproc: int) -> int:
    """Returns the job's exit status. No rank outlives this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with tempfile.TemporaryDirectory(prefix="jagrec-") as folder:
        environment = {
            "OMP_NUM_THREADS": str(max((cores or 1) // nproc, 1)),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            **os.environ,
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(nproc)),
            STORE_VARIABLE: str(Path(folder, "store")),
        }
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank in map(str, range(nproc)):
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", "jagrec", *sys.argv[1:]],
                        env={**environment, "RANK": rank, "LOCAL_RANK": rank},
                        stdin=subprocess.PIPE,  # See end_with_launcher.
                        start_new_session=True,  # Or Ctrl-C would reach each rank twice.
                    )
                )
            return _supervise(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()


def end_with_launcher() -> None:
    """In a rank. Its standard input closes when the launcher ends, even by SIGKILL."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _supervise(ranks: Sequence["subprocess.Popen[bytes]"]) -> int:
    def pass_on(number: int, _: object) -> None:
        for process in ranks:
            process.send_signal(number)

    def suspend(*_: object) -> None:
        pass_on(signal.SIGSTOP, None)
        os.kill(os.getpid(), signal.SIGSTOP)
        pass_on(signal.SIGCONT, None)

    previous = {n: signal.signal(n, pass_on) for n in (signal.SIGINT, signal.SIGTERM)}
    if hasattr(signal, "SIGTSTP"):
        previous[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, suspend)
    try:
        deadline = None
        while None in (statuses := [process.poll() for process in ranks]):
            if any(statuses):
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                if time.monotonic() > deadline:
                    break
            time.sleep(0.05)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    ended = [status for status in statuses if status]
    for rank, status in enumerate(statuses):
        if status is not None and status < 0 and -status not in previous:
            hint = " If nobody sent it, memory ran out." * (status == -signal.SIGKILL)
            name = signal.Signals(-status).name
            print(f"error: rank {rank} died by {name}.{hint}", file=sys.stderr)
    stops = [128 - status if -status in previous else status for status in ended]
    return max([1, *stops]) if ended else 0

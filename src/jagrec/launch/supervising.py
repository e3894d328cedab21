"""Run the processes of a job, pass signals on to them, and end them together."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_GRACE_SECONDS = 10  # For the others to say why they stop, once one has failed.
_STOPS = (signal.SIGINT, signal.SIGTERM)
_HELLO, _SSH_FAILED = b"\0", 255


class Member(NamedTuple):
    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    is_remote: bool = False  # Signals reach it as bytes on its standard input.


def supervise(members: Sequence[Member]) -> int:
    """Returns the job's exit status. No member outlives this process."""
    running: list[subprocess.Popen[bytes]] = []
    try:
        for member in members:
            running.append(
                subprocess.Popen(
                    member.command,
                    bufsize=0,
                    env={**os.environ, **member.variables},
                    stdin=subprocess.PIPE,  # See follow_supervisor.
                    start_new_session=True,  # Or Ctrl-C would reach each one twice.
                )
            )
            _write(running[-1], _HELLO)
        return _verdict(members, _wait(members, running))
    finally:
        for process in running:
            process.kill()
            process.communicate()


def follow_supervisor() -> None:
    """In a member. Its standard input closes when the supervisor ends, even by SIGKILL."""

    def watch() -> None:
        is_supervised = False  # It is not, if a person ran a command that --dry-run printed.
        with contextlib.suppress(OSError):
            while byte := os.read(0, 1):
                is_supervised |= byte == _HELLO
                if byte[0] in _STOPS:
                    os.kill(os.getpid(), byte[0])
        if is_supervised:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _wait(
    members: Sequence[Member], running: Sequence["subprocess.Popen[bytes]"]
) -> list[int | None]:
    def pass_on(number: int, _: object) -> None:
        for member, process in zip(members, running, strict=True):
            if member.is_remote:
                _write(process, bytes([number]))
            else:
                process.send_signal(number)

    def suspend(*_: object) -> None:
        pass_on(signal.SIGSTOP, None)
        os.kill(os.getpid(), signal.SIGSTOP)
        pass_on(signal.SIGCONT, None)

    previous = {number: signal.signal(number, pass_on) for number in _STOPS}
    if hasattr(signal, "SIGTSTP"):
        previous[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, suspend)
    try:
        deadline = None
        while None in (statuses := [process.poll() for process in running]):
            if any(statuses):
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                if time.monotonic() > deadline:
                    break
            time.sleep(0.05)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return statuses


def _verdict(members: Sequence[Member], statuses: Sequence[int | None]) -> int:
    ended = []
    for member, status in zip(members, statuses, strict=True):
        if not status:
            continue
        if member.is_remote and status in (126, 127, _SSH_FAILED):
            fault = "did not find this Python. It needs the same installation at the same path"
            if status == _SSH_FAILED:
                fault = "cannot be reached by ssh with no password, or was lost"
            print(f"error: {member.name} {fault}.", file=sys.stderr)
            status = 1
        elif status < 0 and -status not in _STOPS:
            hint = " If nobody sent it, memory ran out." * (status == -signal.SIGKILL)
            name = signal.Signals(-status).name
            print(f"error: {member.name} died by {name}.{hint}", file=sys.stderr)
        ended.append(128 - status if -status in _STOPS else status)
    return max([1, *ended]) if ended else 0


def _write(process: "subprocess.Popen[bytes]", message: bytes) -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(message)

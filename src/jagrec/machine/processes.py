"""Signals, forks, and the channel through which a launcher controls a worker.

The channel is a named pipe on the worker's standard input, since that also crosses ssh. Windows
has no such pipes, so there it is a file, which the worker polls.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import psutil

IS_UNIX = hasattr(os, "mkfifo")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
KILL = signal.Signals.__members__.get("SIGKILL", signal.SIGTERM)
_HELLO = 0  # The first byte on a channel. Each later one is the number of a signal.
_FILE_VARIABLE, _POLL_SECONDS = "JAGREC_CONTROL_FILE", 0.1


class Channel(NamedTuple):
    """How to start a worker so that it can `follow_launcher`, and how to signal it."""

    command: Sequence[str]
    variables: Mapping[str, str]
    descriptor: int

    def send(self, number: int) -> None:
        os.write(self.descriptor, bytes([number]))


@contextlib.contextmanager
def open_channel(path: str, command: Sequence[str]) -> Iterator[Channel]:
    variables = {}
    if hasattr(os, "mkfifo"):
        os.mkfifo(path)
        command = ["/bin/sh", "-c", 'exec "$@" < "$0"', path, *command]
    else:
        variables[_FILE_VARIABLE] = f"{os.getpid()} {path}"
    # To open a pipe only for writing would wait for the worker.
    channel = Channel(command, variables, os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    try:
        channel.send(_HELLO)
        yield channel
    finally:
        os.close(channel.descriptor)


def follow_launcher() -> None:
    """In a worker: take the launcher's signals, and end with it, even if it is killed."""
    if sys.platform == "win32":  # The console would send each Ctrl-C a second time.
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)
    follow = _follow_file if _FILE_VARIABLE in os.environ else _follow_pipe
    threading.Thread(target=follow, daemon=True).start()


def _follow_pipe() -> None:
    has_launcher = False  # It has none if a person ran a command that --dry-run printed.
    with contextlib.suppress(OSError):
        while byte := os.read(0, 1):
            has_launcher |= byte[0] == _HELLO
            if byte[0] in STOP_SIGNALS:
                os.kill(os.getpid(), byte[0])
    if has_launcher:
        os._exit(1)


def _follow_file() -> None:
    pid, path = os.environ[_FILE_VARIABLE].split(" ", 1)
    with contextlib.suppress(OSError, psutil.Error), open(path, "rb", buffering=0) as file:
        launcher = psutil.Process(int(pid))
        while launcher.is_running():
            for number in filter(STOP_SIGNALS.__contains__, file.read()):
                signal.raise_signal(number)  # On Windows, os.kill would end the process.
            time.sleep(_POLL_SECONDS)
    os._exit(1)


@contextlib.contextmanager
def restoring_handlers() -> Iterator[Callable[[int, Any], object]]:
    """Yield `signal.signal`, or a function that does nothing in a thread that gets no signals."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda number, handler: None
        return
    previous = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield signal.signal
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def suspend_together(handle: Callable[[int, Any], object], pids: Sequence[int]) -> None:
    """Make Ctrl-Z stop these processes too, until this one is continued."""
    if sys.platform == "win32" or not IS_UNIX:
        return

    def suspend(*_: object) -> None:
        for number, receivers in (signal.SIGSTOP, [*pids, os.getpid()]), (signal.SIGCONT, pids):
            for pid in receivers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    handle(signal.SIGTSTP, suspend)


def describe_crash(status: int) -> str | None:
    """How a process with this exit status died, unless it ended itself or was asked to."""
    if status > 255:
        return f"crashed with the Windows error {status:#x}."
    if status >= 0 or -status in STOP_SIGNALS:
        return None
    hint = " If nobody sent it, memory ran out." if status == -KILL else ""
    return f"died by {signal.Signals(-status).name}.{hint}"


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)

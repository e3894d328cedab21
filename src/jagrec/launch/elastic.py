"""Run the worker processes of a job under torch.distributed.elastic, and end them together.

Elastic starts the workers, each in a session of its own, monitors them, copies their output to a
notebook, and kills what is left. Its agent (torchrun) is not used: it would open a TCP store on
every interface for a local job, and kill ranks that take over 30 s to save after Ctrl-C.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, SubprocessContext

from jagrec.launch.workers import HELLO, STOP_SIGNALS, Worker

_GRACE_SECONDS = 10  # For the others to say why they stop, once one has failed.
# Elastic's workers share our standard input, and each needs a control pipe of its own there.
_WITH_STDIN = ("-c", 'exec "$@" < "$0"')


class _WorkerGroup(SubprocessContext):
    """Elastic's process group, which here waits for the others when one worker fails."""

    statuses: list[int | None]  # None for a worker that had to be killed.

    def close(self, *_: Any, **__: Any) -> None:
        """Elastic calls this when all workers have ended, or one has failed."""
        processes = [handler.proc for handler in self.subprocess_handlers.values()]
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        self.statuses = [process.poll() for process in processes]
        self.kill()

    def kill(self) -> None:
        super().close(signal.SIGKILL)


def run_workers(workers: Sequence[Worker]) -> list[int | None]:
    """Run the workers to their end, and pass Ctrl-C, SIGTERM and Ctrl-Z on to them.

    Returns their exit statuses, with None for those that were killed after another had failed.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="jagrec-"))
        paths = [os.path.join(folder, f"control-{index}") for index in range(len(workers))]
        pipes = [stack.enter_context(_control_pipe(path)) for path in paths]
        # A notebook shows what is written to sys.stderr, and not to its file descriptor.
        tee = Std.NONE if sys.stderr is sys.__stderr__ else Std.ALL
        group = _WorkerGroup(
            name="jagrec",
            entrypoint="/bin/sh",
            args={i: (*_WITH_STDIN, paths[i], *w.command) for i, w in enumerate(workers)},
            envs={i: {"PYTHONUNBUFFERED": "1", **w.variables} for i, w in enumerate(workers)},
            logs_specs=DefaultLogsSpecs(folder, tee=tee),
            log_line_prefixes=dict.fromkeys(range(len(workers)), ""),
        )

        def pass_on(number: int, _: object) -> None:
            for pipe in pipes:
                os.write(pipe, bytes([number]))

        def suspend(*_: object) -> None:
            local = [pid for index, pid in group.pids().items() if not workers[index].is_remote]
            _send(signal.SIGSTOP, [*local, os.getpid()])
            _send(signal.SIGCONT, local)

        stack.enter_context(_without_elastics_log())
        stack.callback(group.kill)
        # Elastic's own handlers are not kept: with them a job under nohup would end at SIGHUP.
        with _restoring_handlers(*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT):
            group.start()
        with _restoring_handlers(*STOP_SIGNALS, signal.SIGTSTP) as handle:
            for number in STOP_SIGNALS:
                handle(number, pass_on)
            handle(signal.SIGTSTP, suspend)
            group.wait(period=0.05)
        return group.statuses


@contextlib.contextmanager
def _control_pipe(path: str) -> Iterator[int]:
    """A named pipe for `workers.follow_launcher` to read."""
    os.mkfifo(path)
    pipe = os.open(path, os.O_RDWR)  # To open it only for writing would wait for the worker.
    try:
        os.write(pipe, HELLO)
        yield pipe
    finally:
        os.close(pipe)


@contextlib.contextmanager
def _restoring_handlers(*numbers: int) -> Iterator[Callable[[int, Any], object]]:
    """Yields `signal.signal`, or a function that does nothing in a thread that gets no signals."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda number, handler: None
        return
    previous = {number: signal.getsignal(number) for number in numbers}
    try:
        yield signal.signal
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def _without_elastics_log() -> Iterator[None]:
    """A failure gets one message, which is the worker's or the launcher's."""
    logger = logging.getLogger(SubprocessContext.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _send(number: int, pids: Sequence[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

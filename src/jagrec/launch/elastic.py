"""Run the worker processes of a job under torch.distributed.elastic, and end them together.

Elastic starts the workers, each in a session of its own, monitors them, copies their output to a
notebook, and kills what is left. Its agent (torchrun) is not used: it would open a TCP store on
every interface for a local job, and kill ranks that take over 30 s to save after Ctrl-C.
"""

import contextlib
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, SubprocessContext

from jagrec.launch.workers import Worker
from jagrec.machine import processes
from jagrec.support.files import job_folder

_GRACE_SECONDS = 10  # For the others to say why they stop, once one has failed.


class _WorkerGroup(SubprocessContext):
    """Elastic's process group, which here waits for the others when one worker fails."""

    statuses: list[int | None]  # None for a worker that had to be killed.

    def close(self, *_: Any, **__: Any) -> None:
        """Elastic calls this when all workers have ended, or one has failed."""
        running = [handler.proc for handler in self.subprocess_handlers.values()]
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        self.statuses = [process.poll() for process in running]
        self.kill()

    def kill(self) -> None:
        super().close(processes.KILL)


def run_workers(workers: Sequence[Worker]) -> list[int | None]:
    """Run the workers to their end, and pass Ctrl-C, SIGTERM and Ctrl-Z on to them.

    Returns their exit statuses, with None for those that were killed after another had failed.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(job_folder())
        channels, envs = [], {}
        for i, worker in enumerate(workers):
            path = os.path.join(folder, f"control-{i}")
            channels.append(stack.enter_context(processes.open_channel(path, worker.command)))
            envs[i] = {"PYTHONUNBUFFERED": "1", **worker.variables, **channels[i].variables}
        # A notebook shows what is written to sys.stderr, and not to its file descriptor.
        tee = Std.NONE if sys.stderr is sys.__stderr__ else Std.ALL
        group = _WorkerGroup(
            name="jagrec",
            entrypoint=channels[0].command[0],
            args={i: tuple(channel.command[1:]) for i, channel in enumerate(channels)},
            envs=envs,
            logs_specs=DefaultLogsSpecs(folder, tee=tee),
            log_line_prefixes=dict.fromkeys(range(len(workers)), ""),
        )

        def pass_on(number: int, _: object) -> None:
            for channel in channels:
                channel.send(number)

        stack.enter_context(_without_elastics_log())
        # It closes their logs, which Windows cannot delete while they are open.
        stack.callback(lambda: group.subprocess_handlers.clear())
        stack.callback(group.kill)
        # Elastic's own handlers are not kept: with them a job under nohup would end at SIGHUP.
        with processes.restoring_handlers():
            group.start()
        with processes.restoring_handlers() as handle:
            for number in processes.STOP_SIGNALS:
                handle(number, pass_on)
            local = [pid for i, pid in group.pids().items() if not workers[i].is_remote]
            processes.suspend_together(handle, local)
            group.wait(period=0.05)
        return group.statuses


@contextlib.contextmanager
def _without_elastics_log() -> Iterator[None]:
    """A failure gets one message, which is the worker's or the launcher's."""
    logger = logging.getLogger(SubprocessContext.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled

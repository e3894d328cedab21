"""The threads and streams on which a pipeline works ahead."""

import contextlib
import ctypes
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from jagrec.comm.communicator import Communicator
from jagrec.machine import system
from jagrec.support import torch_compat


class Worker:
    """Runs work on a thread, and on CUDA a stream. The work is complete when its future is."""

    def __init__(self, device: torch.device, is_inline: bool = False) -> None:
        self._thread = None if is_inline else ThreadPoolExecutor(1, "jagrec-worker", _use_one_core)
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        if self._thread is None:
            done: Future[Any] = Future()
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)
            return done
        stream = self._stream
        if stream is not None:
            # The stream may reuse the memory of earlier batches, so their steps have to be over.
            stream.wait_stream(torch.cuda.current_stream(self._device))

        def run() -> Any:
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                result = work()
            if stream is not None:
                stream.synchronize()
            return result

        return self._thread.submit(run)


def gains_nothing_from_a_thread(comm: Communicator, device: torch.device) -> bool:
    """Return whether there is no link to wait for and no spare core, so routing is best inline."""
    if comm.size == 1 or device.type != "cpu":
        return device.type == "cpu"
    threads = comm.size * torch.get_num_threads()
    return comm.needs_no_network() and threads >= system.usable_cpus()


def _use_one_core() -> None:
    """Limit this thread to one core. A second team of OpenMP threads would slow the step down."""
    torch.get_num_threads()  # PyTorch sets a thread's count at its first use.
    for library in None, torch_compat.CORE_LIBRARY:  # A preloaded OpenMP, and PyTorch's own.
        with contextlib.suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(library).omp_set_num_threads(1)

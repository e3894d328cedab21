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
from jagrec.support.devices import is_gpu, stream_of


class Worker:
    """Runs work on a thread, and on a GPU on a stream. Its result is ready after `join`."""

    def __init__(self, device: torch.device, is_inline: bool = False) -> None:
        self._thread = None
        if not is_inline:
            self._thread = ThreadPoolExecutor(1, "jagrec-worker", _start_thread, (device,))
        self._device, self._stream = device, torch.Stream(device) if is_gpu(device) else None

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        if self._thread is None:
            done: Future[Any] = Future()
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)
            return done
        if (stream := self._stream) is None:
            return self._thread.submit(work)
        # The stream may reuse the memory of earlier batches, so their steps have to be over.
        stream.wait_stream(stream_of(self._device))

        def run() -> Any:
            with stream:
                return work()

        return self._thread.submit(run)

    def join(self) -> None:
        """Have the caller's stream wait for the work whose futures are done. The host does not."""
        if self._stream is not None:
            stream_of(self._device).wait_stream(self._stream)


def gains_nothing_from_a_thread(comm: Communicator, device: torch.device) -> bool:
    """Return whether there is no link to wait for and no spare core, so routing is best inline."""
    if comm.size == 1 or device.type != "cpu":
        return device.type == "cpu"
    threads = comm.size * torch.get_num_threads()
    return comm.needs_no_network() and threads >= system.usable_cpus()


def _start_thread(device: torch.device) -> None:
    """Limit this thread to one core. A second team of OpenMP threads would slow the step down."""
    if is_gpu(device):  # Or every rank would make a context on the first GPU.
        torch.accelerator.set_device_index(device.index)
    torch.get_num_threads()  # PyTorch sets a thread's count at its first use.
    for library in None, torch_compat.CORE_LIBRARY:  # A preloaded OpenMP, and PyTorch's own.
        with contextlib.suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(library).omp_set_num_threads(1)

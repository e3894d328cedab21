"""Run a driver's tasks on PyTorch's own threads.

A second pool would compete with PyTorch's for the cores, ignore torch.set_num_threads, and bring
its own trouble with Python threads and fork. So Numba's is never started.
"""

import ctypes
import functools
import time
import warnings
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jagrec.kernels.cpu.compiler import compile_kernel
from jagrec.kernels.cpu.language import call_with_words, fetch_and_add, part, span_at
from jagrec.machine.processes import at_fork
from jagrec.support import torch_compat
from jagrec.support.errors import PerformanceWarning

# Waking a thread costs about as much as moving this many bytes.
BYTES_PER_WORKER = 1 << 19
# On a busy machine a launch may wait a whole time slice, for a thread that then finds no task left.
# Once such waits add up, short work stays on one thread for a while. Rare ones are forgotten.
_STALL_SECONDS, _MOST_STALLED_SECONDS, _HARMLESS_SHARE = 1e-3, 0.01, 0.15
_SHORT_WORK_BYTES, _PAUSE_SECONDS = 1 << 24, 0.3

# A job is int64 words: this header, the driver's arguments, and a counter for each worker.
_DRIVER, _TASKS, _WORKERS, _WORDS, _FAILED, _CAME_LATE, _HEADER = range(7)
_COUNTER_WORDS = 8  # A cache line each.

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
Argument = Tensor | int | list[int]  # A list is `spans_of` some tensors.
_forked = False
_stalled = _last_stall = _paused_until = 0.0


class Driver:
    """A kernel `function(task, tasks, worker, *arguments)` that runs once for each task.

    It is compiled at its first run.
    """

    def __init__(self, function: Callable[..., bool], parameters: str) -> None:
        self._function, self._signature = function, parameters

    @functools.cached_property
    def _compiled(self) -> tuple[int, int, Any]:
        """The addresses of the kernel and of its worker, and the worker as a Python callable."""
        kernel = compile_kernel(self._function, f"int64 int64 int64 {self._signature}")
        worker = _compile_worker(self._signature)
        return kernel, worker, _Worker(worker)

    def run(self, tasks: int, workers: int, *arguments: Argument) -> bool:
        """Whether all tasks succeeded. Tensors must be contiguous, and become spans."""
        kernel, worker, call_worker = self._compiled
        words = [kernel, tasks, workers, 0, 0, 0]
        for argument in arguments:
            if isinstance(argument, int):
                words.append(argument)
            elif isinstance(argument, list):
                words += argument
            else:
                words += (argument.data_ptr(), argument.nbytes)
        words[_WORDS] = len(words)
        job = array("q", words)
        job.frombytes(bytes(8 * _COUNTER_WORDS * workers))
        address = job.buffer_info()[0]
        if workers == 1:
            call_worker(0, 1, address)
            return not job[_FAILED]
        started = time.perf_counter()
        if _parallel_for()(0, workers, 1, worker, address) != 0:
            raise RuntimeError("PyTorch could not start its threads.")
        if job[_CAME_LATE] and tasks >= workers:
            _pause_if_stalled(started)
        return not job[_FAILED]

    def complete(self, tasks: int, workers: int, *arguments: Argument) -> None:
        """`run`, for a driver that has no reason to fail."""
        if not self.run(tasks, workers, *arguments):
            raise RuntimeError("a jagrec kernel failed on a checked batch. This is a bug.")


def spans_of(*tensors: Tensor) -> list[int]:
    """Arguments that are prepared once. The caller keeps the tensors alive."""
    return [word for tensor in tensors for word in (tensor.data_ptr(), tensor.nbytes)]


def driver(parameters: str) -> Callable[[Callable[..., bool]], Driver]:
    """Make a function a Driver. `parameters` are the types of its arguments after the third."""
    return functools.partial(Driver, parameters=parameters)


def count_workers(work_bytes: int) -> int:
    """How many threads work of this size is worth."""
    if work_bytes < 2 * BYTES_PER_WORKER:
        return 1
    if work_bytes < _SHORT_WORK_BYTES and time.perf_counter() < _paused_until:
        return 1
    workers = min(torch.get_num_threads(), work_bytes // BYTES_PER_WORKER)
    if workers > 1 and _forked:
        warnings.warn(
            "the kernels use one thread in this process, since OpenMP's threads do not survive "
            "fork. Start processes with 'spawn', or call torch.set_num_threads(1).",
            PerformanceWarning,
            stacklevel=1,
        )
        return 1
    return workers


def _pause_if_stalled(started: float) -> None:
    global _stalled, _last_stall, _paused_until
    if (now := time.perf_counter()) - started > _STALL_SECONDS:
        _stalled = max(_stalled - _HARMLESS_SHARE * (started - _last_stall), 0)
        _stalled, _last_stall = _stalled + min(now - started, _MOST_STALLED_SECONDS / 2), now
        if _stalled > _MOST_STALLED_SECONDS:
            _paused_until = now + _PAUSE_SECONDS


@functools.cache
def _parallel_for() -> Any:
    """torch_parallel_for, from the stable C interface that PyTorch has had since 2.10."""
    candidates = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")
    libraries = [path for path in candidates if path.suffix in (".so", ".dylib", ".dll")]
    function = ctypes.CDLL(
        str(libraries[0]) if libraries else torch_compat.CORE_LIBRARY
    ).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    function.restype = ctypes.c_int32
    return function


def _note_fork() -> None:
    global _forked
    _forked = True


at_fork(after_in_child=_note_fork)


@functools.cache
def _compile_worker(parameters: str) -> int:
    def work(worker: int, _end: int, address: int) -> bool:
        header = span_at(address, _HEADER, "int64")
        tasks, workers, words = header[_TASKS], header[_WORKERS], header[_WORDS]
        job = span_at(address, words + workers * _COUNTER_WORDS, "int64")
        arguments = part(job, _HEADER, words)
        # Each worker starts on its own run of tasks, whose rows its cache holds from the last
        # call, and then helps the others.
        is_idle = True
        for turn in range(workers):
            owner = (worker + turn) % workers
            first, end = tasks * owner // workers, tasks * (owner + 1) // workers
            while True:
                task = first + fetch_and_add(job, words + owner * _COUNTER_WORDS)
                if task >= end:
                    break
                is_idle = False
                if not call_with_words(job[_DRIVER], (task, tasks, worker), arguments, parameters):
                    job[_FAILED] = 1
        if is_idle:
            job[_CAME_LATE] = 1
        return True

    return compile_kernel(work, "int64 int64 int64")

"""Time contenders in alternating rounds, so that a noisy machine slows them all alike."""

import ctypes
import itertools
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from jagrec.engine.ranks import Ranks

_LEAST_ROUND_SECONDS = 0.1
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def alternate(
    steps: Mapping[str, Callable[[int], None]],
    batches: int,
    rounds: int,
    ranks: Ranks | None = None,
) -> dict[str, list[float]]:
    """Milliseconds a step, for each round. A round is whole passes over the batches.

    Ranks start each round together, and its time is that of the slowest.
    """
    job, passes = ranks or Ranks.alone(), {}

    def seconds(step: Callable[[int], None], count: int) -> float:
        job.meet("starting a round")
        return float(job.floats("ending a round", [_seconds(step, batches, count)]).max())

    for name, step in steps.items():
        step(0)  # Compiles kernels and allocates state.
        passes[name] = math.ceil(_LEAST_ROUND_SECONDS / (batches * seconds(step, 2)))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds):
        for name in reversed(list(steps)) if turn % 2 else steps:
            times[name].append(1000 * seconds(steps[name], batches * passes[name]))
    return times


def alternate_on_stream(
    names: Sequence[str],
    step: Callable[[str, Any], None],
    stream: Iterator[Any],
    warm_up: int,
    batches: int,
    rounds: int,
) -> dict[str, list[float]]:
    """`alternate`, for contenders that learn from their batches, and so must not see one twice."""
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(-1, rounds):
        fresh = list(itertools.islice(stream, warm_up if turn < 0 else batches))
        for name in reversed(names) if turn % 2 else names:
            started = time.perf_counter()
            for batch in fresh:
                step(name, batch)
            times[name].append(1000 * (time.perf_counter() - started) / batches)
    return {name: taken[1:] for name, taken in times.items()}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def ratio(slow: Sequence[float], fast: Sequence[float]) -> dict[str, float]:
    """Round by round, so that both sides of each ratio met the same noise."""
    return spread([a / b for a, b in zip(slow, fast, strict=True)])


def copy_bandwidth() -> float:
    """Bytes read plus bytes written a second, by the fastest of some uncached copies."""
    source, target = torch.ones(1 << 27), torch.zeros(1 << 27)
    return 2 * source.nbytes / min(_seconds(lambda _: target.copy_(source), 1, 1) for _ in range(7))


def keep_freed_memory() -> bool:
    """Stop glibc from returning memory to the system. Returns whether that could be done.

    Contenders that allocate their outputs and gradients afresh then take no page faults for them,
    which is their best set-up. jagrec's fused collection recycles its buffers anyway.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def processor_name() -> str:
    return system_fact("cpuinfo", "model name") or platform.processor() or platform.machine()


def available_bytes() -> float:
    kibibytes = system_fact("meminfo", "MemAvailable")
    return int(kibibytes.split()[0]) * 1024 if kibibytes else math.inf


def resident_bytes(peak: bool) -> int | None:
    kibibytes = system_fact("self/status", "VmHWM" if peak else "VmRSS")
    return int(kibibytes.split()[0]) * 1024 if kibibytes else None


def system_fact(file: str, name: str) -> str | None:
    path = Path("/proc", file)
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def _seconds(step: Callable[[int], object], batches: int, count: int) -> float:
    started = time.perf_counter()
    for i in range(count):
        step(i % batches)
    return (time.perf_counter() - started) / count

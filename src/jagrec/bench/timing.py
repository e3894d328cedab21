"""Time contenders in alternating rounds, so that a noisy machine slows them all alike."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from jagrec.comm.communicator import Communicator
from jagrec.machine import system

_LEAST_ROUND_SECONDS = 0.1


def alternate(
    steps: Mapping[str, Callable[[int], None]],
    batches: int,
    rounds: int,
    ranks: Communicator | None = None,
) -> dict[str, list[float]]:
    """Milliseconds a step, for each round. A round is whole passes over the batches.

    Ranks start each round together, and its time is that of the slowest.
    """
    job, passes = ranks or Communicator.alone(), {}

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
            started = _now()
            for batch in fresh:
                step(name, batch)
            times[name].append(1000 * (_now() - started) / batches)
    return {name: taken[1:] for name, taken in times.items()}


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else system.processor_name()


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written a second, by the fastest of some uncached copies."""
    source, target = torch.ones(2, 1 << 27, device=device)
    return 2 * source.nbytes / min(_seconds(lambda _: target.copy_(source), 1, 1) for _ in range(7))


def _seconds(step: Callable[[int], object], batches: int, count: int) -> float:
    started = _now()
    for i in range(count):
        step(i % batches)
    return (_now() - started) / count


def _now() -> float:
    """Once a GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()

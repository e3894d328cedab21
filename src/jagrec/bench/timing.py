"""Time the contenders' steps in this process."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from jagrec.bench.harness import alternate
from jagrec.bench.workloads import BATCHES
from jagrec.comm.communicator import Communicator
from jagrec.machine import system

Step = Callable[[Any], object]  # Takes a batch, or the number of one.
_LEAST_ROUND_SECONDS = 0.1


def time_steps(
    steps: Mapping[str, Step], rounds: int, comm: Communicator | None = None
) -> dict[str, list[float]]:
    """Return each round's milliseconds a step. A round is whole passes over the batches' numbers.

    Ranks start each round together, and its time is that of the slowest.
    """
    comm, counts = comm or Communicator.single_process(), {}

    def slowest_ms(step: Step, count: int) -> float:
        comm.sync("starting a round")
        own = ms_each(step, [number % BATCHES for number in range(count)])
        return float(comm.all_gather_floats("ending a round", [own]).max())

    for name, step in steps.items():
        step(0)  # Compiles kernels and allocates state.
        pass_seconds = BATCHES * slowest_ms(step, 2) / 1000
        counts[name] = BATCHES * math.ceil(_LEAST_ROUND_SECONDS / pass_seconds)
    return alternate(steps, rounds, lambda name: slowest_ms(steps[name], counts[name]))


def time_on_stream(
    steps: Mapping[str, Step], stream: Iterable[Any], warm_up: int, batches: int, rounds: int
) -> dict[str, list[float]]:
    """`time_steps` for contenders that learn from their batches, and so must not see one twice."""
    streams = dict(zip(steps, itertools.tee(stream, len(steps)), strict=True))

    def fresh(name: str, count: int) -> list[Any]:
        return list(itertools.islice(streams[name], count))

    for name, step in steps.items():
        for batch in fresh(name, warm_up):
            step(batch)
    return alternate(steps, rounds, lambda name: ms_each(steps[name], fresh(name, batches)))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else system.processor_name()


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written a second, by the fastest of some uncached copies."""
    source, target = torch.ones(2, 1 << 27, device=device)
    return 2 * source.nbytes / min(ms_each(target.copy_, [source]) for _ in range(7)) * 1000


def ms_each(step: Step, batches: Sequence[Any]) -> float:
    started = _now()
    for batch in batches:
        step(batch)
    return 1000 * (_now() - started) / len(batches)


def _now() -> float:
    """The time, once a GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()

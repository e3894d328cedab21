"""What all benchmarks share: choosing cases, alternating rounds, and statistics."""

import contextlib
import gc
import importlib.metadata
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jagrec.launch import launcher
from jagrec.machine import allocator, system
from jagrec.support.errors import InputError, quoted
from jagrec.support.version import __version__

Record = dict[str, Any]  # Plain data, as in --json.
Key = TypeVar("Key")
Value = TypeVar("Value")


def say(line: str) -> None:
    """Print a line of progress."""
    if launcher.is_first_rank():
        print(line, file=sys.stderr, flush=True)


def select(cases: Mapping[str, Value], only: str | None) -> dict[str, Value]:
    """Return the cases that have `only` in their name."""
    chosen = {name: case for name, case in cases.items() if (only or "").lower() in name.lower()}
    if not chosen:
        example = quoted(next(iter(cases)))
        raise InputError(f"no case has {quoted(only or '')} in its name. One is {example}.")
    return chosen


def announced(cases: Mapping[str, Value]) -> Iterator[tuple[str, Value]]:
    """Yield each case, after naming it and giving the last one's memory back to the system."""
    for number, (name, case) in enumerate(cases.items(), 1):
        gc.collect()
        allocator.release_freed_memory()
        say(f"[{number}/{len(cases)}] {name}")
        yield name, case


def alternate(
    contenders: Iterable[Key], rounds: int, measure: Callable[[Key], Value]
) -> dict[Key, list[Value]]:
    """Measure each contender once a round, back and forth, so that noise slows them all alike."""
    found: dict[Key, list[Value]] = {contender: [] for contender in contenders}
    for number in range(rounds):
        for contender in reversed(found) if number % 2 else found:
            found[contender].append(measure(contender))
    return found


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def spreads(times: Mapping[str, Sequence[float]]) -> dict[str, dict[str, float]]:
    return {name: spread(values) for name, values in times.items()}


def ratio(slow: Sequence[float], fast: Sequence[float]) -> dict[str, float]:
    """Return the spread of the per-round ratios. Pairing by round cancels much of the noise."""
    return spread([a / b for a, b in zip(slow, fast, strict=True)])


def new_result(suite: str, rounds: int, cases: list[Record], **conditions: Any) -> Record:
    """Return a benchmark's JSON document: what it ran on, and its cases."""
    versions = {"jagrec": __version__, **{name: version_of(name) for name in ("torch", "torchrec")}}
    header = {"suite": suite, "processor": system.processor_name(), "rounds": rounds}
    return {**header, "versions": versions, **conditions, "cases": cases}


def version_of(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None

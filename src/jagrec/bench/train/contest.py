"""Start the contenders, and give them turns. It does not import torch, and only ever waits."""

import contextlib
import importlib.metadata
import json
import math
import os
import selectors
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from jagrec.bench.figures import ratio, spread
from jagrec.launch import launcher
from jagrec.launch.workers import rank_variables
from jagrec.machine import libraries, system, tuning
from jagrec.machine.numa import read_host
from jagrec.machine.placement import default_ranks, usable_nodes
from jagrec.support.errors import InputError
from jagrec.training.config import TrainConfig

OURS, PRODUCTS = "jagrec", "matrix products alone"
_LEAST_ROUND_SECONDS = 0.4
_PAUSE_SECONDS = 0.02  # For the last contender's threads to stop spinning.
_RATE = 0.01  # A preset's own would blow up on a few batches that come again and again.
_RANDOM_TABLE_ROWS = 300_000


class Choices(NamedTuple):
    precisions: Sequence[str]
    compiled: bool
    compares: bool  # With an untuned process, and with TorchRec.
    nproc: int | None
    numa_nodes: Sequence[int] | None
    rounds: int
    trace: Path | None


class _Entry(NamedTuple):
    """The processes of one job."""

    names: Mapping[str, str]  # By the kind of step.
    settings: Mapping[str, Any] = {}
    is_tuned: bool = True


def run(
    presets: Sequence[str], flags: Mapping[str, Any], choices: Choices, say: Callable[[str], None]
) -> dict[str, Any]:
    if launcher.is_a_rank():
        raise InputError("this benchmark starts its own ranks. Pass --nproc, without torchrun.")
    if choices.trace and len(presets) > 1:
        raise InputError("--profile writes one trace. Choose one --preset.")
    usable_nodes(host := read_host(), choices.numa_nodes)
    choices = choices._replace(nproc=choices.nproc or default_ranks(host, choices.numa_nodes))
    shared = {"lr": _RATE, "batch_size": 2048, "warmup_steps": 0, "decay_steps": 0}
    shared |= {} if flags.get("data") else {"table_rows": _RANDOM_TABLE_ROWS}
    configs = [TrainConfig().updated({"preset": preset, **shared, **flags}) for preset in presets]
    for config in configs:
        config.check_consistent()
        launcher.refuse_pipes(config.data)
        if (config.batch_size or 0) < (choices.nproc or 0):
            raise InputError("--batch-size is below --nproc, so a rank would have no samples.")
    entries = _entries(choices, has_data=bool(flags.get("data")))
    return {
        "processor": system.processor_name(),
        "ranks": choices.nproc,
        "batch_size": configs[0].batch_size,
        "data": configs[0].data or "random",
        "rounds": choices.rounds,
        "versions": {name: _version_of(name) for name in ("jagrec", "torch", "torchrec")},
        "cases": [_measure(config, entries, choices, say) for config in configs],
    }


def _entries(choices: Choices, has_data: bool) -> list[_Entry]:
    entries = [_Entry({"library": OURS, "products": PRODUCTS, "torch.mm": "the same by torch.mm"})]
    entries += [_Entry({"trainer": "jagrec train"})] * has_data
    for precision in dict.fromkeys(["fp32", *choices.precisions]):
        name = OURS if precision == "fp32" else f"{OURS}, {precision}"
        settings = TrainConfig().updated({"precision": precision})
        chosen = {"precision": settings.precision}
        entries += [_Entry({"library": name}, chosen)] * (precision != "fp32")
        if choices.compiled:
            entries.append(_Entry({"library": f"{name}, compiled"}, chosen | {"compile": True}))
    if choices.compares:
        entries.append(_Entry({"library": f"{OURS}, untuned"}, is_tuned=False))
    if choices.compares and _version_of("torchrec"):
        entries.append(_Entry({"torchrec": "TorchRec"}, is_tuned=False))
        entries.append(_Entry({"torchrec": "TorchRec, tuned"}))
    return entries


def _measure(
    config: TrainConfig, entries: Sequence[_Entry], choices: Choices, say: Callable[[str], None]
) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        turns: dict[str, tuple[_Job, str]] = {}
        jobs = []
        for entry in entries:
            say(f"{config.preset}: starting {next(iter(entry.names.values()))}")
            free = system.available_bytes()
            jobs.append(job := stack.enter_context(_started(entry, config, choices)))
            for kind in job.found["kinds"]:
                turns[entry.names[kind] + " (emulated)" * job.found["is_emulated"]] = job, kind
            if entry is not entries[-1] and 2 * system.available_bytes() < free:
                raise InputError(
                    "memory would not hold every contender's tables. Lower --table-rows, or pass "
                    "--no-compare."
                )

        def seconds(name: str, steps: int) -> float:
            time.sleep(_PAUSE_SECONDS)
            return max(turns[name][0].ask({"kind": turns[name][1], "steps": steps}))

        counts = {name: math.ceil(_LEAST_ROUND_SECONDS / seconds(name, 2)) for name in turns}
        times: dict[str, list[float]] = {name: [] for name in turns}
        for turn in range(choices.rounds):
            for name in reversed(turns) if turn % 2 else turns:
                times[name].append(seconds(name, counts[name]))
        if choices.trace:  # Of the variant that was asked for last.
            variants = [j for j, e in zip(jobs, entries, strict=True) if e.settings]
            [jobs[0], *variants][-1].ask({"trace": str(choices.trace.absolute())})
    case = {"name": config.preset, **{key: jobs[0].found[key] for key in ("table_rows", "tuning")}}
    return case | {"contenders": _figures(times, config.batch_size or 0)}


def _figures(times: Mapping[str, list[float]], samples: int) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "step_ms": spread([1000 * seconds for seconds in taken]),
            "samples_per_second": spread([samples / seconds for seconds in taken]),
            "time_over_products": ratio(taken, times[PRODUCTS]),
            "speed_over_jagrec": ratio(times[OURS], taken),
        }
        | ({"speed_over_torchrec": ratio(times["TorchRec"], taken)} if "TorchRec" in times else {})
        for name, taken in times.items()
    }


class _Job:
    def __init__(self, ranks: Sequence["subprocess.Popen[bytes]"]) -> None:
        self._ranks = ranks
        self.found: dict[str, Any] = {}

    def ask(self, order: Mapping[str, Any]) -> list[Any]:
        """The ranks' answers, as they come: one that fails would leave the others waiting."""
        answers: dict[int, Any] = {}
        with selectors.DefaultSelector() as waiting:
            for rank, process in enumerate(self._ranks):
                assert process.stdin is not None
                assert process.stdout is not None
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(json.dumps(order).encode() + b"\n")
                waiting.register(process.stdout, selectors.EVENT_READ, (rank, process.stdout))
            while waiting.get_map():
                rank, pipe = waiting.select()[0][0].data
                waiting.unregister(pipe)
                if not (line := pipe.readline()):
                    raise InputError("a contender died. If memory ran out, lower --table-rows.")
                if isinstance(answer := json.loads(line), dict) and "error" in answer:
                    raise InputError(answer["error"])
                answers[rank] = answer
        return [answers[rank] for rank in sorted(answers)]


@contextlib.contextmanager
def _started(entry: _Entry, config: TrainConfig, choices: Choices) -> Iterator[_Job]:
    is_tuned, nproc = entry.is_tuned and tuning.is_enabled(), choices.nproc or 1
    variables = os.environ | (
        libraries.preloading(os.environ) if is_tuned else {tuning.SWITCH: "off"}
    )
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="jagrec-") as folder:
        try:
            for rank in range(nproc):
                own = rank_variables(rank, nproc, folder) if nproc > 1 else {}
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", "jagrec.bench.train.worker"],
                        bufsize=0,
                        env=variables | own,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                    )
                )
            job, settings = _Job(ranks), asdict(replace(config, **entry.settings))
            order = {"config": settings, "kinds": [*entry.names], "numa_nodes": choices.numa_nodes}
            job.found = job.ask(order)[0]
            yield job
        finally:
            for process in ranks:
                process.kill()
                process.communicate()


def _version_of(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None

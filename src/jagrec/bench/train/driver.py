"""`jagrec bench train`: start each contender's processes, and give them turns."""

import contextlib
import math
import multiprocessing.connection
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from jagrec.bench.harness import Record, alternate, new_result, ratio, say, spread, version_of
from jagrec.bench.report import Report
from jagrec.launch import launcher
from jagrec.launch.workers import rank_variables
from jagrec.machine import system, tuning
from jagrec.machine.numa import read_host
from jagrec.machine.placement import default_ranks, usable_nodes
from jagrec.machine.processes import IS_UNIX
from jagrec.support.errors import InputError
from jagrec.support.files import job_folder
from jagrec.support.settings import flag
from jagrec.training.config import PRECISIONS, TrainConfig

_OURS, _PRODUCTS, _LIMIT = "jagrec", "matrix products alone", "products and bare look-ups"
_LEAST_ROUND_SECONDS = 0.4
_PAUSE_SECONDS = 0.02  # For the last contender's threads to stop spinning.
# A preset's own rate would blow up on a few batches that come again and again.
_SETTINGS = {"lr": 0.01, "batch_size": 2048, "warmup_steps": 0, "decay_steps": 0}
_RANDOM_TABLE_ROWS = 300_000
_WITHOUT_FILES = ("data", "table_rows", "table_dtype", "batch_size")


class Options(NamedTuple):
    presets: Sequence[str]
    precisions: Sequence[str]
    compile: bool
    compare: bool  # With an untuned process, and with TorchRec.
    nproc: int | None
    numa_nodes: Sequence[int] | None
    rounds: int
    trace: Path | None


class _Job(NamedTuple):
    """A set of ranks, which times one or more kinds of step."""

    names: Mapping[str, str]  # By the kind of step.
    settings: Mapping[str, Any] = {}
    is_tuned: bool = True


def run(flags: Mapping[str, Any], options: Options) -> Report:
    if not IS_UNIX:
        raise InputError("this benchmark needs Linux or macOS.")
    if launcher.is_a_rank():
        raise InputError("this benchmark starts its own ranks. Pass --nproc, with no launcher.")
    if not flags["data"] and (unused := [name for name in flags if name not in _WITHOUT_FILES]):
        raise InputError(f"{flag(unused[0])} is for files, and no DATA was given.")
    presets = options.presets or ["kaggle", "mlperf-v1"]
    if options.trace and len(presets) > 1:
        raise InputError("--profile writes one trace. Choose one --preset.")
    usable_nodes(host := read_host(), options.numa_nodes)
    options = options._replace(nproc=options.nproc or default_ranks(host, options.numa_nodes))
    shared = _SETTINGS if flags["data"] else {**_SETTINGS, "table_rows": _RANDOM_TABLE_ROWS}
    chosen = [
        {"model": "dlrm"} if preset == "default" else {"preset": preset} for preset in presets
    ]
    configs = [TrainConfig().updated({**preset, **shared, **flags}) for preset in chosen]
    for config in configs:
        config.check_consistent()
        launcher.refuse_pipes(config.data)
        if (config.batch_size or 0) < (options.nproc or 0):
            raise InputError("--batch-size is below --nproc, so a rank would have no samples.")
    jobs = _jobs(options, has_data=bool(flags["data"]))
    cases = [_measure(config, jobs, options) for config in configs]
    data = configs[0].data or "random"
    sizes = {"ranks": options.nproc, "batch_size": configs[0].batch_size}
    suite = "files" if flags["data"] else "random batches"
    note = "Tuned: allocator {allocator}, OpenMP {openmp}, threads a rank: {threads}."
    result = new_result(suite, options.rounds, cases, **sizes, data=data)
    return Report("Training", result, note=note.format(**cases[0]["tuning"]))


def _jobs(options: Options, has_data: bool) -> list[_Job]:
    limits = {"products": _PRODUCTS, "torch.mm": "the same by torch.mm", "limit": _LIMIT}
    jobs = [_Job({"library": _OURS, **limits})]
    if has_data:
        jobs.append(_Job({"trainer": "jagrec train"}))
    precisions = PRECISIONS if options.precisions == ["all"] else options.precisions
    for precision in dict.fromkeys(["fp32", *precisions]):
        name = _OURS if precision == "fp32" else f"{_OURS}, {precision}"
        settings = {"precision": TrainConfig().updated({"precision": precision}).precision}
        if precision != "fp32":
            jobs.append(_Job({"library": name}, settings))
        if options.compile:
            jobs.append(_Job({"library": f"{name}, compiled"}, settings | {"compile": True}))
    if options.compare:
        jobs.append(_Job({"library": f"{_OURS}, untuned"}, is_tuned=False))
    if options.compare and version_of("torchrec"):
        jobs.append(_Job({"torchrec": "TorchRec"}, is_tuned=False))
        jobs.append(_Job({"torchrec": "TorchRec, tuned"}))
    return jobs


def _measure(config: TrainConfig, jobs: Sequence[_Job], options: Options) -> Record:
    case: Record = {"name": config.preset or "default"}
    turns: dict[str, tuple[list[Connection], str]] = {}
    with contextlib.ExitStack() as stack:
        for job in jobs:
            say(f"{case['name']}: starting {next(iter(job.names.values()))}")
            free = system.available_bytes()
            ranks = stack.enter_context(_started(options.nproc or 1, job.is_tuned))
            ready = _ask(ranks, config.updated(job.settings), [*job.names], options.numa_nodes)[0]
            for kind in ready["kinds"]:
                name = job.names[kind]
                turns[f"{name} (emulated)" if ready["is_emulated"] else name] = ranks, kind
            if job is jobs[0]:
                case |= {"table_rows": ready["table_rows"], "tuning": ready["tuning"]}
            if job is jobs[0] or job.settings:
                traced = ranks  # The variant that was asked for last.
            if job is not jobs[-1] and 2 * system.available_bytes() < free:
                raise InputError(
                    "memory would not hold every contender's tables. Lower --table-rows, or pass "
                    "--no-compare."
                )

        def seconds(name: str, steps: int) -> float:
            time.sleep(_PAUSE_SECONDS)
            return max(_ask(*turns[name], steps))

        counts = {name: math.ceil(_LEAST_ROUND_SECONDS / seconds(name, 2)) for name in turns}
        times = alternate(turns, options.rounds, lambda name: seconds(name, counts[name]))
        if options.trace:
            _ask(traced, "trace", str(options.trace.absolute()))
    samples = config.batch_size or 0
    return case | {"contenders": {name: _figures(name, times, samples) for name in times}}


def _figures(name: str, times: Mapping[str, list[float]], samples: int) -> Record:
    figures = {
        "step_ms": spread([1000 * seconds for seconds in times[name]]),
        "samples_per_second": spread([samples / seconds for seconds in times[name]]),
        "time_over_products": ratio(times[name], times[_PRODUCTS]),
        "time_over_limit": ratio(times[name], times[_LIMIT]),
        "speed_over_jagrec": ratio(times[_OURS], times[name]),
    }
    if "TorchRec" in times:
        figures["speed_over_torchrec"] = ratio(times["TorchRec"], times[name])
    return figures


def _ask(ranks: list[Connection], *request: Any) -> list[Any]:
    """Return the ranks' answers. They are read as they come, since a failure stalls the others."""
    answers: dict[Any, Any] = {}
    try:
        for rank in ranks:
            rank.send(request)
        while waiting := [rank for rank in ranks if rank not in answers]:
            ready: Any = multiprocessing.connection.wait(waiting)[0]
            answers[ready] = ready.recv()
            if isinstance(answers[ready], InputError):
                raise answers[ready]
    except (EOFError, ConnectionError):
        raise InputError("a contender died. If memory ran out, lower --table-rows.") from None
    return [answers[rank] for rank in ranks]


@contextlib.contextmanager
def _started(nproc: int, is_tuned: bool) -> Iterator[list[Connection]]:
    variables = os.environ | (tuning.child_variables() if is_tuned else {tuning.SWITCH: "off"})
    with job_folder() as folder, contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(nproc):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "jagrec.bench.train.worker"],
                    env=variables | rank_variables(rank, nproc, folder),
                    stdin=theirs.fileno(),
                    stdout=2,  # Libraries print, and standard output is for the result.
                )
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append(stack.enter_context(ours))
        yield ranks

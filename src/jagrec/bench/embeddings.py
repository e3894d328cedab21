"""`jagrec bench embeddings`: run a suite, and gather its figures."""

import gc
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagrec.bench import timing, workloads
from jagrec.bench.contenders import build_steps, load_torchrec, versions
from jagrec.bench.figures import ratio, spread
from jagrec.bench.workloads import Workload
from jagrec.errors import InputError
from jagrec.machine import allocator, facts

# Each ratio is the first one's time over the second one's, so above 1 favours the second.
RATIOS = {
    "fused_over_torchrec": ("torchrec_fused", "fused"),
    "fused_over_plain": ("plain", "fused"),
    "plain_over_torchrec": ("torchrec_plain", "plain"),
}


def choose_workloads(suite: str, full: bool, only: str | None) -> list[Workload]:
    if full and suite != "scaling":
        raise InputError("--full belongs to --suite scaling. The other suites always run whole.")
    suites = {
        "dlrm": workloads.dlrm_suite,
        "growth": workloads.growth_suite,
        "scaling": lambda: workloads.scaling_suite(full),
        "shapes": workloads.shapes_suite,
    }
    cases = suites[suite]()
    chosen = [case for case in cases if (only or "").lower() in label(case).lower()]
    if not chosen:
        raise InputError(
            f"no case of {suite} has {only!r} in its name. One is '{label(cases[0])}'."
        )
    return chosen


def label(workload: Workload) -> str:
    return f"{workload.name}, {workload.optimizer}"


def run(
    suite: str,
    cases: Sequence[Workload],
    threads: int,
    rounds: int,
    plain: bool,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    torch.set_num_threads(threads)
    keeps_memory, peer = allocator.keep_freed_memory(), load_torchrec()
    if peer is None:
        announce("TorchRec is not installed, so jagrec runs alone.")
    result: dict[str, Any] = {
        "suite": suite,
        "processor": facts.processor_name(),
        "threads": threads,
        "rounds": rounds,
        "versions": versions(),
        "allocator_keeps_freed_memory": keeps_memory,
        "copy_bytes_per_second": timing.copy_bandwidth(),
        "cases": [],
        "skipped": [],
    }
    for number, case in enumerate(cases, 1):
        gc.collect()
        allocator.release_freed_memory()
        # Each fused collection has a copy; the plain ones have one, a gradient and temporaries.
        copies = (2 if peer else 1) + (0 if not plain else 2.5 if case.optimizer == "sgd" else 4.5)
        if copies * case.table_bytes > facts.available_bytes():
            result["skipped"].append(label(case))
            announce(f"Skipping {label(case)}: it needs {copies * case.table_bytes / 1e9:.0f} GB.")
            continue
        announce(f"[{number}/{len(cases)}] {label(case)}")
        result["cases"].append(_measure(case, rounds, plain))
    result["summary"] = {
        ratio: {"geometric_mean": statistics.geometric_mean(found), "min": min(found)}
        for ratio in RATIOS
        if (found := [case[ratio]["median"] for case in result["cases"] if ratio in case])
    }
    return result


def _measure(workload: Workload, rounds: int, plain: bool) -> dict[str, Any]:
    batches = workload.batches()
    times = timing.alternate(build_steps(workload, batches, plain), len(batches), rounds)
    moved = workload.bytes_moved(*batches[0])
    case: dict[str, Any] = {
        "name": label(workload),
        "ids_per_step": len(batches[0][0]),
        "table_bytes": workload.table_bytes,
        "step_ms": {name: spread(values) for name, values in times.items()},
        "fused_bytes_per_second": moved / statistics.median(times["fused"]) * 1000,
    }
    for name, (slow, fast) in RATIOS.items():
        if slow in times:
            case[name] = ratio(times[slow], times[fast])
    return case

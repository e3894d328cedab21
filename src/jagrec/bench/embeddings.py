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
from jagrec.machine import allocator, system
from jagrec.support.errors import InputError

# Each ratio is the first one's time over the second one's, so above 1 favours the second.
RATIOS = {
    "fused_over_torchrec": ("torchrec_fused", "fused"),
    "fused_over_plain": ("plain", "fused"),
    "plain_over_torchrec": ("torchrec_plain", "plain"),
}


def choose_workloads(suite: str, full: bool, only: str | None) -> list[Workload]:
    suites = {
        "bandwidth": workloads.bandwidth_suite,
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
    device: torch.device,
    rounds: int,
    plain: bool,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    keeps_memory, peer = allocator.keep_freed_memory(), device.type == "cpu" and load_torchrec()
    if peer is None:
        announce("TorchRec is not installed, so jagrec runs alone.")
    result: dict[str, Any] = {
        "suite": suite,
        "processor": timing.name_of(device),
        "threads": torch.get_num_threads(),
        "rounds": rounds,
        "versions": versions(),
        "allocator_keeps_freed_memory": keeps_memory,
        "copy_bytes_per_second": timing.copy_bandwidth(device),
        "cases": [],
        "skipped": [],
    }
    for number, case in enumerate(cases, 1):
        gc.collect()
        allocator.release_freed_memory()
        # Each fused collection has a copy; the plain ones have one, a gradient and temporaries.
        copies = (2 if peer else 1) + (0 if not plain else 2.5 if case.optimizer == "sgd" else 4.5)
        if copies * case.table_bytes > _free_bytes(device):
            result["skipped"].append(label(case))
            announce(f"Skipping {label(case)}: it needs {copies * case.table_bytes / 1e9:.0f} GB.")
            continue
        announce(f"[{number}/{len(cases)}] {label(case)}")
        result["cases"].append(_measure(case, rounds, plain, device))
    result["summary"] = {
        ratio: {"geometric_mean": statistics.geometric_mean(found), "min": min(found)}
        for ratio in RATIOS
        if (found := [case[ratio]["median"] for case in result["cases"] if ratio in case])
    }
    return result


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return system.available_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _measure(workload: Workload, rounds: int, plain: bool, device: torch.device) -> dict[str, Any]:
    batches = workload.batches()
    times = timing.alternate(build_steps(workload, batches, plain, device), len(batches), rounds)
    moved = workload.bytes_moved(*batches[0])
    case: dict[str, Any] = {
        "name": label(workload),
        "ids_per_step": len(batches[0][0]),
        "table_bytes": workload.table_bytes,
        "step_ms": {name: spread(values) for name, values in times.items()},
        "fused_bytes_per_second": moved / statistics.median(times["fused"]) * 1000,
    }
    if "look_up" in times and len(workload.dims) == 1:
        read = workload.bytes_looked_up(batches[0][0])
        case["look_up_bytes_per_second"] = read / statistics.median(times["look_up"]) * 1000
    for name, (slow, fast) in RATIOS.items():
        if slow in times:
            case[name] = ratio(times[slow], times[fast])
    return case

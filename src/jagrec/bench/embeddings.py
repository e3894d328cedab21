"""`jagrec bench embeddings`: a training step of plain and fused collections."""

import statistics

import torch

from jagrec.bench import offload, timing, workloads
from jagrec.bench.contenders import build_steps, has_fbgemm, load_torchrec
from jagrec.bench.harness import Record, announced, new_result, ratio, say, select, spreads
from jagrec.bench.report import Report
from jagrec.bench.workloads import Workload
from jagrec.comm.devices import device_for
from jagrec.machine import allocator, system
from jagrec.support.errors import InputError

_SUITES = {
    "bandwidth": workloads.bandwidth_suite,
    "dlrm": workloads.dlrm_suite,
    "growth": workloads.growth_suite,
    "limit": workloads.limit_suite,
    "scaling": workloads.scaling_suite,
    "shapes": workloads.shapes_suite,
}
# Each ratio is the first one's time over the second one's, so above 1 favours the second.
_RATIOS = {
    "fused_over_torchrec": ("torchrec_fused", "fused"),
    "fused_over_fbgemm": ("fbgemm", "fused"),
    "time_over_bare_loop": ("fused", "bare_loop"),
    "autograd_over_bare_loop": ("bare_in_autograd", "bare_loop"),
    "fused_over_plain": ("plain", "fused"),
    "plain_over_torchrec": ("torchrec_plain", "plain"),
}


def run(
    suite: str,
    full: bool,
    only: str | None,
    plain: bool,
    threads: int | None,
    device_name: str,
    rounds: int,
) -> Report:
    if full and suite != "scaling":
        raise InputError("--full belongs to --suite scaling. The other suites always run whole.")
    if (device := device_for(device_name)).type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(threads or torch.get_num_threads())
    if suite == "offload":
        return offload.run(only, device, rounds)
    every = workloads.scaling_suite(full=True) if full else _SUITES[suite]()
    chosen = select({f"{case.name}, {case.optimizer}": case for case in every}, only)
    keeps_memory, peer = allocator.keep_freed_memory(), device.type == "cpu" and load_torchrec()
    if peer is None:
        say("TorchRec is not installed, so jagrec runs alone.")
    copied, cases, skipped = timing.copy_bandwidth(device), [], []
    for name, workload in announced(chosen):
        copies = 2.0 if peer or has_fbgemm(device) else 1.0  # One for each fused collection.
        copies += device.type == "cpu"  # The bare loop's.
        if plain:  # They share one, with a gradient and the optimizer's temporaries.
            copies += 2.5 if workload.optimizer == "sgd" else 4.5
        if copies * workload.table_bytes > _free_bytes(device):
            skipped.append(name)
            say(f"Skipped: it needs {copies * workload.table_bytes / 1e9:.0f} GB.")
        else:
            cases.append({"name": name, **_measure(workload, rounds, plain, device)})
    summary = {
        name: {"geometric_mean": statistics.geometric_mean(found), "min": min(found)}
        for name in _RATIOS
        if (found := [case[name]["median"] for case in cases if name in case])
    }
    last_rows = [
        {"name": title, **{name: found[key] for name, found in summary.items()}}
        for title, key in (("geometric mean", "geometric_mean"), ("least", "min"))
        if summary
    ]
    result = new_result(
        suite,
        rounds,
        cases,
        processor=timing.device_name(device),
        threads=torch.get_num_threads(),
        allocator_keeps_freed_memory=keeps_memory,
        copy_bytes_per_second=copied,
        skipped=skipped,
        summary=summary,
    )
    note = f"This machine copies {copied / 1e9:.0f} GB/s."
    return Report("Forward, backward and update", result, note=note, last_rows=last_rows)


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return system.available_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _measure(workload: Workload, rounds: int, plain: bool, device: torch.device) -> Record:
    batches = workload.batches()
    times = timing.time_steps(build_steps(workload, batches, plain, device), rounds)
    moved = workload.bytes_moved(*batches[0])
    case: Record = {
        "ids_per_step": len(batches[0][0]),
        "table_bytes": workload.table_bytes,
        "step_ms": spreads(times),
        **{name: ratio(times[a], times[b]) for name, (a, b) in _RATIOS.items() if a in times},
        "fused_bytes_per_second": moved / statistics.median(times["fused"]) * 1000,
    }
    if len(workload.dims) == 1:
        read = workload.bytes_looked_up(batches[0][0])
        case["look_up_bytes_per_second"] = read / statistics.median(times["look_up"]) * 1000
    return case

"""`jagrec bench embeddings --suite offload`: tables beyond memory, and the price of a cache."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from jagrec import CacheAlgorithm, CacheParams, EmbeddingLocation, KeyedJaggedTensor
from jagrec.bench import contenders, timing
from jagrec.bench.harness import Record, announced, new_result, ratio, select, spreads
from jagrec.bench.report import Report
from jagrec.bench.workloads import OPTIMIZERS, Workload, dlrm_rows
from jagrec.machine import allocator, system
from jagrec.tables.offload.scratch import default_folder, free_bytes

_CACHE_BYTES = 3e9  # Of the huge tables.
_TURNOVER = 1.5  # They are timed once this many times a cache's rows have been touched.
_ZIPF_DIVISOR, _ZIPF_SHARE, _ZIPF_WARM_UP = 32, 0.1, 500
_STEPS_A_ROUND = 20
_MANAGED: Record = {"location": EmbeddingLocation.MANAGED}


def run(only: str | None, device: torch.device, rounds: int) -> Report:
    every: dict[str, Callable[[torch.device, int], Record]] = {
        "halved, MANAGED_CACHING": partial(_huge, 2, True),
        "full size, MANAGED": partial(_huge, 1, False),
        "full size, MANAGED_CACHING": partial(_huge, 1, True),
    }
    # One case for each location, since files that are written at once slow each other down.
    places = {kind.name: _cached(_ZIPF_SHARE, kind) for kind in CacheAlgorithm}
    for optimizer in OPTIMIZERS:
        for name, where in (places | {"MANAGED": _MANAGED}).items():
            every[f"Zipf ids, {optimizer}, {name}"] = partial(
                _compared_with_memory, optimizer, where
            )
    chosen = select(every, only)
    allocator.keep_freed_memory()
    cases = [{"name": name, **measure(device, rounds)} for name, measure in announced(chosen)]
    machine = {"processor": timing.device_name(device), "threads": torch.get_num_threads()}
    result = new_result("offload", rounds, cases, **machine, folder=default_folder())
    return Report("DLRM tables", result)


def _huge(divisor: int, caches: bool, device: torch.device, rounds: int) -> Record:
    """Time tables beyond memory on uniform ids. That is the worst case: most rows are new."""
    workload = Workload("", dlrm_rows(divisor), [128], 64, [64])
    share = min(_CACHE_BYTES / workload.table_bytes, 1)
    new_a_step = 64 * 64 * max(sum(rows > 10**7 for rows in workload.rows), 1)
    warm_up = round(_TURNOVER * share * sum(workload.rows) / new_a_step)
    batches, free, started = _stream(workload, device), free_bytes(None), time.perf_counter()
    step = _step(workload, device, **(_cached(share) if caches else _MANAGED))
    step(next(batches))
    ready, resident = time.perf_counter() - started, 0
    for batch in itertools.islice(batches, warm_up):
        step(batch)
        resident = max(resident, system.resident_bytes(peak=False) or 0)
    times = timing.time_on_stream({"offloaded": step}, batches, 0, _STEPS_A_ROUND, rounds)
    figures = {
        "tables, GB": workload.table_bytes / 1e9,
        "to the first step's end, s": ready,
        "most resident, GB": max(resident, system.resident_bytes(peak=False) or 0) / 1e9,
        "on disk, GB": (free - free_bytes(None)) / 1e9,
    }
    return {"step_ms": spreads(times), "figures": figures}


def _compared_with_memory(
    optimizer: str, where: Record, device: torch.device, rounds: int
) -> Record:
    workload = Workload("", dlrm_rows(_ZIPF_DIVISOR), [128], 2048, [1], optimizer, zipf=True)
    steps = {"offloaded": _step(workload, device, **where), "in memory": _step(workload, device)}
    batches = _stream(workload, device)
    times = timing.time_on_stream(steps, batches, _ZIPF_WARM_UP, _STEPS_A_ROUND, rounds)
    figures = {
        "tables, GB": workload.table_bytes / 1e9,
        "over memory": ratio(times["offloaded"], times["in memory"]),
    }
    return {"step_ms": spreads(times), "figures": figures}


def _cached(share: float, algorithm: CacheAlgorithm | None = None) -> Record:
    cache = CacheParams(algorithm, share)
    return {"location": EmbeddingLocation.MANAGED_CACHING, "cache_params": cache}


def _stream(workload: Workload, device: torch.device) -> Iterator[KeyedJaggedTensor]:
    """Yield batches that never repeat, since a cache would hold repeated ones whole."""
    for seed in itertools.count():
        yield from (features.to(device) for features in workload.features(seed))


def _step(workload: Workload, device: torch.device, **where: Any) -> timing.Step:
    module = contenders.fused_collection(workload, device, **where)
    gradient = torch.randn(workload.batch_size, 128 * len(workload.rows), device=device) / 1000
    return lambda batch: module(batch).values().backward(gradient)

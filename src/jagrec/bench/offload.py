"""`jagrec bench embeddings --suite offload`: tables beyond memory, and the price of a cache."""

import functools
import gc
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import jagrec
from jagrec import CacheAlgorithm, CacheParams, EmbeddingLocation
from jagrec.bench import contenders, timing
from jagrec.bench.figures import ratio, spread
from jagrec.bench.workloads import Workload, dlrm_rows
from jagrec.machine import allocator, system
from jagrec.support.errors import InputError
from jagrec.tables.offload.scratch import default_folder, free_bytes

_CACHE_BYTES = 3e9  # Of the huge tables.
_TURNOVER = 1.5  # They are timed once this many times a cache's rows have been touched.
_ZIPF_DIVISOR, _ZIPF_SHARE, _ZIPF_WARM_UP = 32, 0.1, 500
_STEPS_A_ROUND = 20


def run(
    only: str | None, device: torch.device, rounds: int, announce: Callable[[str], None]
) -> dict[str, Any]:
    cases: dict[str, Callable[[], dict[str, Any]]] = {
        "halved, MANAGED_CACHING": lambda: _huge(2, True, device, rounds),
        "full size, MANAGED": lambda: _huge(1, False, device, rounds),
        "full size, MANAGED_CACHING": lambda: _huge(1, True, device, rounds),
    }
    # One at a time beside memory: files that are written at once slow each other down.
    places = {kind.name: _cached(_ZIPF_SHARE, kind) for kind in CacheAlgorithm}
    for optimizer, (name, where) in itertools.product(
        ("sgd", "rowwise_adagrad"), (places | {"MANAGED": _MANAGED}).items()
    ):
        case = functools.partial(_beside_memory, optimizer, where, device, rounds)
        cases[f"Zipf ids, {optimizer}, {name}"] = case
    if not (names := [name for name in cases if (only or "").lower() in name.lower()]):
        raise InputError(f"no case has {only!r} in its name. They are: {'; '.join(cases)}.")
    allocator.keep_freed_memory()
    found = []
    for name in names:
        gc.collect()
        allocator.release_freed_memory()
        announce(name)
        found.append({"name": name, **cases[name]()})
    threads = torch.get_num_threads()
    return {
        "title": f"Offloaded DLRM tables, on {timing.name_of(device)}, threads: {threads}",
        "suite": "offload",
        "folder": default_folder(),
        "rounds": rounds,
        "versions": contenders.versions(),
        "cases": found,
    }


def _huge(divisor: int, caches: bool, device: torch.device, rounds: int) -> dict[str, Any]:
    """Uniform ids, the worst case: in the large tables nearly each is a first touch."""
    workload = Workload("", dlrm_rows(divisor), [128], 64, [64])
    share = min(_CACHE_BYTES / workload.table_bytes, 1)
    new_a_step = sum(min(64 * 64, rows * (rows > 10**7)) for rows in workload.rows) or 64 * 64
    batches, free, started = _stream(workload, device), free_bytes(None), time.perf_counter()
    step = _step(workload, device, **(_cached(share) if caches else _MANAGED))
    step(next(batches))
    ready, resident = time.perf_counter() - started, 0
    for batch in itertools.islice(
        batches, round(_TURNOVER * share * sum(workload.rows) / new_a_step)
    ):
        step(batch)
        resident = max(resident, system.resident_bytes(peak=False) or 0)
    times = timing.alternate_on_stream(
        [""], lambda _, b: step(b), batches, 0, _STEPS_A_ROUND, rounds
    )
    return {
        "step_ms": {"offloaded": spread(times[""])},
        "figures": {
            "tables, GB": workload.table_bytes / 1e9,
            "to the first step's end, s": ready,
            "most resident, GB": max(resident, system.resident_bytes(peak=False) or 0) / 1e9,
            "on disk, GB": (free - free_bytes(None)) / 1e9,
        },
    }


def _beside_memory(
    optimizer: str, where: dict[str, Any], device: torch.device, rounds: int
) -> dict[str, Any]:
    workload = Workload("", dlrm_rows(_ZIPF_DIVISOR), [128], 2048, [1], optimizer, zipf=True)
    steps = {"offloaded": _step(workload, device, **where), "in memory": _step(workload, device)}
    stream = _stream(workload, device)
    times = timing.alternate_on_stream(
        list(steps), lambda name, b: steps[name](b), stream, _ZIPF_WARM_UP, _STEPS_A_ROUND, rounds
    )
    figures: dict[str, Any] = {"tables, GB": workload.table_bytes / 1e9}
    figures["over memory"] = ratio(times["offloaded"], times["in memory"])
    return {"step_ms": {name: spread(taken) for name, taken in times.items()}, "figures": figures}


_MANAGED: dict[str, Any] = {"location": EmbeddingLocation.MANAGED}


def _cached(share: float, algorithm: CacheAlgorithm | None = None) -> dict[str, Any]:
    cache = CacheParams(algorithm, share)
    return {"location": EmbeddingLocation.MANAGED_CACHING, "cache_params": cache}


def _stream(workload: Workload, device: torch.device) -> Iterator[jagrec.KeyedJaggedTensor]:
    """No batch comes twice, or a cache would hold them all."""
    for seed in itertools.count():
        for ids, lengths in workload.batches(seed):
            yield jagrec.KeyedJaggedTensor(workload.keys, ids, lengths=lengths).to(device)


def _step(workload: Workload, device: torch.device, **where: Any) -> Callable[[Any], None]:
    module = contenders.declare(workload, device, **where)
    gradient = torch.randn(workload.batch_size, 128 * len(workload.rows), device=device) / 1000
    return lambda batch: module(batch).values().backward(gradient)

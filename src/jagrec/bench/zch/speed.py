"""How fast ids are mapped, and what that adds to a training step."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import jagrec
from jagrec.bench import contenders, timing
from jagrec.bench.harness import Record, new_result, ratio, say, spread
from jagrec.bench.report import Report
from jagrec.bench.zch.model import Learner, Shape
from jagrec.data.values.hashing import mixed
from jagrec.machine import allocator

SLOTS, IDS_A_BATCH, WARM_UP_BATCHES = 1_000_000, 65_536, 100
# How many distinct ids there are. With the second, the map is full and evicts all the time.
POPULATIONS = {"ids that fit": 800_000, "endless ids": 2**40}
MODELS = {
    "a small DCNv2": Shape(dim=16, bottom=[512, 256, 64], top=[512, 256], cross_layers=2, rank=64),
    "MLPerf's DCNv2": Shape(
        dim=128, bottom=[512, 256], top=[1024, 1024, 512, 256], cross_layers=3, rank=512
    ),
}
TABLES, TABLE_ROWS, SAMPLES = 26, 50_000, 2048
_TTL, _BUCKETS = 10, 8


def run(rounds: int) -> Report:
    allocator.keep_freed_memory()
    cases = []
    for name, population in POPULATIONS.items():
        say(f"Mapping {name}")
        cases += _mapping(name, population, rounds)
    for model, shape in MODELS.items():
        for name, population in POPULATIONS.items():
            say(f"Training {model} on {name}")
            cases += _training(f"{model}, {name}", shape, population * TABLE_ROWS // SLOTS, rounds)
    result = new_result("speed", rounds, cases, threads=torch.get_num_threads())
    return Report("Id maps in training", result, plotted="ms")


def _zipf_batches(population: int, size: int) -> Iterator[Tensor]:
    """Yield batches in which the k-th id has a share of about 1 / k. No batch repeats."""
    random = np.random.default_rng(0)
    while True:
        ranks = (population ** random.random(size)).astype(np.uint64)
        yield torch.from_numpy((mixed(ranks) >> np.uint64(2)).view(np.int64))


def _mapping(name: str, population: int, rounds: int) -> list[Record]:
    """Time the maps alone. TorchRec's multi-probe map is left out, since it cannot train."""
    policy, ttl = jagrec.HashZchEvictionPolicyName, jagrec.HashZchEvictionConfig(["f"], _TTL)
    lengths = torch.ones(IDS_A_BATCH, dtype=torch.int32)

    def step_of(id_map: Any, library: contenders.Library = jagrec) -> timing.Step:
        def step(ids: Tensor) -> None:
            id_map({"f": library.JaggedTensor(ids, lengths=lengths)})
            id_map.evict()

        return step

    def multi_probe(eviction: Any) -> nn.Module:
        options: Any = {"eviction_policy_name": eviction, "eviction_config": eviction and ttl}
        return jagrec.HashZchManagedCollisionModule(
            SLOTS, "cpu", _BUCKETS, **options, clock="steps"
        )

    def sorted_map(home: Any) -> nn.Module:
        device = torch.device("cpu")
        return home.MCHManagedCollisionModule(SLOTS, device, home.LFU_EvictionPolicy(), 1)

    steps = {
        "MPZCH": step_of(multi_probe(None)),
        "MPZCH, TTL": step_of(multi_probe(policy.SINGLE_TTL_EVICTION)),
        "MPZCH, LRU": step_of(multi_probe(policy.LRU_EVICTION)),
        "growing": step_of(jagrec.GrowingIdMap(1024, max_rows=SLOTS)),
        "growing, TTL": step_of(jagrec.GrowingIdMap(1024, ttl=_TTL)),
        "growing, from 3 uses": step_of(jagrec.GrowingIdMap(1024, min_count=3, max_rows=SLOTS)),
        "sorted": step_of(sorted_map(jagrec)),
    }
    if torchrec := contenders.load_torchrec():
        steps["TorchRec's sorted"] = step_of(sorted_map(torchrec.modules.mc_modules), torchrec)
    source = _zipf_batches(population, IDS_A_BATCH)
    times = timing.time_on_stream(steps, source, WARM_UP_BATCHES, 10, rounds)
    peer = times.get("TorchRec's sorted")
    return [
        {
            "name": f"{name}: {title}",
            "ms": spread(taken),
            "million_ids_per_second": spread([IDS_A_BATCH / 1000 / ms for ms in taken]),
            "speed_over_mpzch": ratio(times["MPZCH, LRU"], taken),
            **({"over_torchrec": ratio(peer, taken)} if peer else {}),
        }
        for title, taken in times.items()
    ]


def _training(name: str, shape: Shape, population: int, rounds: int) -> list[Record]:
    """Time whole steps with a map, and without one on ids that are row numbers already."""
    keys, dense = [f"t{i}" for i in range(TABLES)], torch.randn(SAMPLES, 13)
    plain = Learner(shape, keys, 13, TABLE_ROWS, None)
    mapped = Learner(shape, keys, 13, TABLE_ROWS, "mpzch", ttl=_TTL, clock="steps")
    lengths, labels = torch.ones(TABLES * SAMPLES, dtype=torch.int32), torch.rand(SAMPLES).round()

    def batch_of(ids: Tensor) -> jagrec.Batch:
        return jagrec.Batch(dense, jagrec.KeyedJaggedTensor(keys, ids, lengths=lengths), labels)

    source = _zipf_batches(population, TABLES * SAMPLES)
    for ids in itertools.islice(source, WARM_UP_BATCHES):
        mapped.tables.id_maps(batch_of(ids).sparse_features)
    pairs = ((batch_of(ids % TABLE_ROWS), batch_of(ids)) for ids in source)
    steps = {"no map": lambda pair: plain.step(pair[0]), "MPZCH": lambda pair: mapped.step(pair[1])}
    # Turns of one step, since the difference is smaller than the machine's drift.
    times = timing.time_on_stream(steps, pairs, 2, 1, rounds * max(256 // shape.dim, 1))
    cases = [{"name": f"{name}: {title}", "ms": spread(taken)} for title, taken in times.items()]
    cases[1]["over_no_map"] = ratio(times["MPZCH"], times["no map"])
    return cases

"""How fast ids are mapped, and what that adds to a training step."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagrec
from jagrec.bench import contenders, timing
from jagrec.bench.figures import ratio, spread
from jagrec.bench.zch.training import Learner, Shape
from jagrec.data.values.hashing import mixed
from jagrec.machine import allocator, system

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


def run(rounds: int, announce: Callable[[str], None]) -> dict[str, Any]:
    allocator.keep_freed_memory()
    cases = []
    for name, population in POPULATIONS.items():
        announce(f"Mapping {name}")
        cases += _mapping(name, population, rounds)
    for (model, shape), (name, population) in itertools.product(
        MODELS.items(), POPULATIONS.items()
    ):
        announce(f"Training {model} on {name}")
        cases += _training(f"{model}, {name}", shape, population * TABLE_ROWS // SLOTS, rounds)
    return {
        "suite": "speed",
        "processor": system.processor_name(),
        "threads": torch.get_num_threads(),
        "rounds": rounds,
        "versions": contenders.versions(),
        "cases": cases,
    }


def _zipf_batches(population: int, size: int) -> Iterator[Tensor]:
    """The k-th id has a share of about 1 / k. No batch repeats, so new ids keep arriving."""
    random = np.random.default_rng(0)
    while True:
        ranks = (population ** random.random(size)).astype(np.uint64)
        yield torch.from_numpy((mixed(ranks) >> np.uint64(2)).view(np.int64))


def _mapping(name: str, population: int, rounds: int) -> list[dict[str, Any]]:
    """A round is the same new batches for every map. TorchRec's multi-probe map cannot train."""
    policy, ttl = jagrec.HashZchEvictionPolicyName, jagrec.HashZchEvictionConfig(["f"], _TTL)

    def multi_probe(eviction: Any) -> tuple[Any, Any]:
        options: Any = {"eviction_policy_name": eviction, "eviction_config": eviction and ttl}
        return jagrec, jagrec.HashZchManagedCollisionModule(
            SLOTS, "cpu", _BUCKETS, **options, clock="steps"
        )

    maps = {
        "MPZCH": multi_probe(None),
        "MPZCH, TTL": multi_probe(policy.SINGLE_TTL_EVICTION),
        "MPZCH, LRU": multi_probe(policy.LRU_EVICTION),
    }
    for title, library in ("sorted", jagrec), ("TorchRec's sorted", contenders.load_torchrec()):
        if library is not None:
            options = SLOTS, torch.device("cpu"), library.LFU_EvictionPolicy(), 1
            maps[title] = library, library.MCHManagedCollisionModule(*options)
    source, lengths = (
        _zipf_batches(population, IDS_A_BATCH),
        torch.ones(IDS_A_BATCH, dtype=torch.int32),
    )

    def step(title: str, ids: Tensor) -> None:
        library, id_map = maps[title]
        id_map({"f": library.JaggedTensor(ids, lengths=lengths)})
        id_map.evict()

    times = timing.alternate_on_stream(list(maps), step, source, WARM_UP_BATCHES, 10, rounds)
    peer = times.get("TorchRec's sorted")
    return [
        {
            "name": f"{name}: {title}",
            "ms": spread(taken),
            "million_ids_per_second": spread([IDS_A_BATCH / 1000 / ms for ms in taken]),
            **({"over_torchrec": ratio(peer, taken)} if peer else {}),
        }
        for title, taken in times.items()
    ]


def _training(name: str, shape: Shape, population: int, rounds: int) -> list[dict[str, Any]]:
    """Whole steps. Without a map, the ids arrive as rows."""
    keys, dense = [f"t{i}" for i in range(TABLES)], torch.randn(SAMPLES, 13)
    learners = {
        "no map": Learner(shape, keys, 13, TABLE_ROWS, None),
        "MPZCH": Learner(shape, keys, 13, TABLE_ROWS, "mpzch", ttl=_TTL, clock="steps"),
    }
    lengths, labels = torch.ones(TABLES * SAMPLES, dtype=torch.int32), torch.rand(SAMPLES).round()

    def batches(ids: Tensor) -> dict[str, jagrec.Batch]:
        features = (
            jagrec.KeyedJaggedTensor(keys, x, lengths=lengths) for x in (ids % TABLE_ROWS, ids)
        )
        return {
            title: jagrec.Batch(dense, f, labels)
            for title, f in zip(learners, features, strict=True)
        }

    source = map(batches, _zipf_batches(population, TABLES * SAMPLES))
    for batch in itertools.islice(source, WARM_UP_BATCHES):
        learners["MPZCH"].tables.id_maps(batch["MPZCH"].sparse_features)

    def step(title: str, batch: dict[str, jagrec.Batch]) -> None:
        learners[title].step(batch[title])

    # Turns of one step, since the difference is smaller than the machine's drift.
    turns = rounds * max(256 // shape.dim, 1)
    times = timing.alternate_on_stream(list(learners), step, source, 2, 1, turns)
    return [
        {
            "name": f"{name}: {title}",
            "ms": spread(taken),
            **({"over_no_map": ratio(taken, times["no map"])} if title != "no map" else {}),
        }
        for title, taken in times.items()
    ]

"""`jagrec bench sharding`: the suites, each of which every rank of a job runs."""

import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import jagrec
from jagrec.bench import contenders, timing, workloads
from jagrec.bench.figures import ratio, spread
from jagrec.bench.workloads import Workload
from jagrec.comm.communicator import Communicator
from jagrec.engine.tickets import with_tickets
from jagrec.launch import job
from jagrec.machine import allocator, system
from jagrec.planning import declared
from jagrec.planning.costs import loads_under
from jagrec.planning.planner import make_plan
from jagrec.support.errors import InputError
from jagrec.tables.sharded import pieces_of

Case = dict[str, Any]
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class _Bench:
    ranks: Communicator
    batch_size: int
    rounds: int
    only: str
    announce: Callable[[str], None]

    def wants(self, name: str) -> bool:
        gc.collect()
        allocator.release_freed_memory()
        if self.only.lower() in name.lower() and self.ranks.rank == 0:
            self.announce(name)
        return self.only.lower() in name.lower()

    def time(self, steps: dict[str, contenders.Step]) -> dict[str, list[float]]:
        return timing.alternate(steps, workloads.BATCHES, self.rounds, self.ranks)

    def planner(self, workload: Workload, kinds: list[str] | None) -> Callable[[Any], Any]:
        bags = zip(workload.keys, itertools.cycle(workload.bag_sizes), strict=False)
        wanted = {k: jagrec.ParameterConstraints(kinds, pooling_factors=[n]) for k, n in bags}
        planner = jagrec.EmbeddingShardingPlanner(batch_size=self.batch_size, constraints=wanted)
        return planner.collective_plan


def run(
    suite: str, batch_size: int, rounds: int, only: str, announce: Callable[[str], None]
) -> dict[str, Any]:
    with job.connected("cpu", _TIMEOUT_SECONDS) as ranks:
        if ranks.size < 2:
            raise InputError("this benchmark needs at least two ranks.")
        if suite != "memory":
            allocator.keep_freed_memory()
        return measure(ranks, suite, batch_size, rounds, only, announce)


def measure(
    ranks: Communicator,
    suite: str,
    batch_size: int,
    rounds: int,
    only: str,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    suites = {
        "strategies": _strategies,
        "planner": _planner,
        "pipeline": _pipeline,
        "memory": _memory,
    }
    cases = list(suites[suite](_Bench(ranks, batch_size, rounds, only, announce)))
    if not cases:
        raise InputError(f"no case of {suite} has {only!r} in its name.")
    return {
        "suite": suite,
        "processor": system.processor_name(),
        "ranks": ranks.size,
        "threads": torch.get_num_threads(),
        "batch_size_per_rank": batch_size,
        "rounds": rounds,
        "versions": contenders.versions(),
        "cases": cases,
    }


def _strategies(bench: _Bench) -> Iterator[Case]:
    """Forward, backward and update, beside TorchRec under the same plan."""
    for workload in workloads.sharding_suite(bench.batch_size):
        for kind in "table_wise", "row_wise", "column_wise":
            if bench.wants(name := f"{kind}, {workload.name}, {workload.optimizer}"):
                yield {"name": name, **_beside_torchrec(bench, workload, kind)}


def _beside_torchrec(bench: _Bench, workload: Workload, kind: str) -> Case:
    batches = workload.batches(bench.ranks.rank)
    plan = bench.planner(workload, [kind])(contenders.declare(workload))
    steps = {
        "jagrec": contenders.sharded_step(workload, batches, plan),
        "jagrec on gloo alone": contenders.sharded_step(workload, batches, plan, False),
    }
    if contenders.load_torchrec():
        steps["TorchRec"] = contenders.torchrec_sharded_step(workload, batches, plan)
    times, figures = bench.time(steps), {}
    if peer := times.get("TorchRec"):
        figures["over TorchRec"] = ratio(peer, times["jagrec"])
        figures["on gloo alone"] = ratio(peer, times["jagrec on gloo alone"])
    return {"step_ms": _spreads(times), "figures": figures}


def _planner(bench: _Bench) -> Iterator[Case]:
    """The planner's pick against plans that a person might write, and its speed on a large job."""
    for workload in workloads.sharding_suite(bench.batch_size)[1::2]:
        if bench.wants(f"plans, {workload.name}"):
            yield from _against_other_plans(bench, workload)
    if bench.wants(name := "1,000 tables on 128 ranks"):
        random = np.random.default_rng(0)
        tables = [
            {
                "name": f"t{i}",
                "num_embeddings": int(10 ** random.uniform(1, 8)),
                "embedding_dim": int(random.choice([16, 32, 64, 128, 256])),
                "pooling_factors": [10 ** random.uniform(0, 2)],
            }
            for i in range(1000)
        ]
        demands = declared.demands_of(tables, name, {"optimizer": "rowwise_adagrad"})
        topology, seconds = jagrec.Topology(128, "cuda", 80 * 10**9, local_world_size=8), []
        for _ in range(bench.rounds):
            started = time.perf_counter()
            plan = make_plan(demands, topology, bench.batch_size)
            seconds.append(time.perf_counter() - started)
        ms = loads_under(demands, list(plan.plan[""].values()), topology, bench.batch_size).ms.sum(
            0
        )
        figures = {
            "seconds to plan": spread(seconds),
            "busiest over mean": ms.max() / ms.mean(),
        }
        yield {"name": name, "step_ms": {}, "figures": figures}


def _against_other_plans(bench: _Bench, workload: Workload) -> Iterator[Case]:
    size, batches = bench.ranks.size, workload.batches(bench.ranks.rank)

    def written(place: Callable[[int, int], Any]) -> jagrec.ShardingPlan:
        tables = enumerate(workload.tables)
        return jagrec.ShardingPlan({"": {name: place(t, rows) for t, (name, rows, _) in tables}})

    def whole_on(rank: int) -> dict[str, Any]:
        return {"sharding_type": "table_wise", "ranks": [rank]}

    others = {
        "table_wise, in turn": written(lambda t, _: whole_on(t % size)),
        "table_wise, all on rank 0": written(lambda *_: whole_on(0)),
        "row_wise": written(lambda *_: "row_wise"),
        "row_wise, partial sums": written(
            lambda *_: {"sharding_type": "row_wise", "returns": "sums"}
        ),
        "row_wise, rows": written(lambda *_: {"sharding_type": "row_wise", "returns": "rows"}),
        "column_wise": written(lambda *_: "column_wise"),
        "data_parallel": written(lambda *_: "data_parallel"),
        "small data_parallel, large row_wise": written(
            lambda _, rows: "row_wise" if rows > 10_000 else "data_parallel"
        ),
        "small data_parallel, large table_wise": written(
            lambda t, rows: whole_on(t % size) if rows > 10_000 else "data_parallel"
        ),
    }
    # Two at a time, since each has its own copy of the tables.
    pick = contenders.sharded_step(
        workload, batches, bench.planner(workload, None)(contenders.declare(workload))
    )
    for name, plan in others.items():
        gc.collect()
        times = bench.time(
            {"this plan": contenders.sharded_step(workload, batches, plan), "the pick": pick}
        )
        figures = {"pick's time over this": ratio(times["the pick"], times["this plan"])}
        yield {"name": f"{workload.name}: {name}", "step_ms": _spreads(times), "figures": figures}


def _pipeline(bench: _Bench) -> Iterator[Case]:
    """A small DLRM in the plain loop, in the pipeline, and on batches that were routed before."""
    if not bench.wants(name := "DLRM of dimension 16"):
        return
    workload = Workload(name, workloads.dlrm_rows(128), [16], bench.batch_size, [1])
    dlrm = jagrec.DLRM(contenders.declare(workload), 13, [64, 16], [64, 1])
    model = jagrec.DistributedModelParallel(jagrec.DLRMTrain(dlrm))
    dense = dict(jagrec.in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.SGD(dense.values(), lr=workloads.LEARNING_RATE)
    engine: Any = dlrm.sparse_arch.embedding_bag_collection.engine
    fresh, routed = [], []
    for ids, lengths in workload.batches(bench.ranks.rank):
        numbers, labels = torch.randn(bench.batch_size, 13), torch.randint(2, (bench.batch_size,))
        features = jagrec.KeyedJaggedTensor(workload.keys, ids, lengths=lengths)
        fresh.append(jagrec.Batch(numbers, features, labels))
        routed.append(jagrec.Batch(numbers, with_tickets(features), labels))
        engine.route_ahead(routed[-1].sparse_features, engine.store.ranks)

    def step(batch: jagrec.Batch) -> None:
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()

    pipeline, endless = (
        jagrec.TrainPipelineSparseDist(model, optimizer, "cpu"),
        itertools.cycle(fresh),
    )
    times = bench.time(
        {
            "plain loop": lambda i: step(fresh[i]),
            "pipeline": lambda _: pipeline.progress(endless),
            "routed before": lambda i: step(routed[i]),
        }
    )
    plain, piped, floor = (statistics.median(found) for found in times.values())
    figures = {"share of routing hidden": (plain - piped) / (plain - floor)}
    yield {"name": name, "step_ms": _spreads(times), "figures": figures}


def _memory(bench: _Bench) -> Iterator[Case]:
    """The most that a rank holds while it starts, steps and saves, and loads under another plan."""
    workload, ranks = workloads.sharding_suite(bench.batch_size)[1], bench.ranks
    if not bench.wants(f"start-up, save and load, {workload.name}"):
        return
    if (before := system.resident_bytes(peak=False)) is None:
        raise InputError("this suite reads /proc, and so needs Linux.")
    with tempfile.TemporaryDirectory(dir=Path.cwd() if ranks.rank == 0 else None) as mine:
        folder = Path(ranks.gather(mine)[0], "checkpoint")
        for name, kind in (
            ("row_wise: start, step, save", "row_wise"),
            ("column_wise: load", "column_wise"),
        ):
            gc.collect()
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            plan = jagrec.ShardingPlan({"": dict.fromkeys(workload.keys, kind)})
            model = jagrec.DistributedModelParallel(contenders.declare(workload), plan=plan)
            if kind == "row_wise":
                ids, lengths = workload.batches(ranks.rank)[0]
                features = jagrec.KeyedJaggedTensor(workload.keys, ids, lengths=lengths)
                model(features).values().sum().backward()
                jagrec.save_checkpoint(folder, model)
            else:
                jagrec.load_checkpoint(folder, model)
            held = [
                t for p, state in model.fused_optimizer.state.items() for t in (p, *state.values())
            ]
            share = sum(piece.nbytes for tensor in held for piece, _ in pieces_of(tensor))
            sizes = [share, (system.resident_bytes(peak=True) or 0) - before]
            share, peak = max(ranks.gather(sizes), key=lambda found: found[1] - found[0])
            figures = {"share, MB": share / 1e6, "peak beyond the imports, MB": peak / 1e6}
            yield {"name": name, "step_ms": {}, "figures": figures}
            del model, held


def _spreads(times: dict[str, list[float]]) -> dict[str, dict[str, float]]:
    return {name: spread(values) for name, values in times.items()}

"""`jagrec bench sharding`: the suites, each of which every rank of a job runs."""

import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import jagrec
from jagrec.bench import contenders, timing, workloads
from jagrec.bench.harness import Record, announced, new_result, ratio, select, spread, spreads
from jagrec.bench.report import Report
from jagrec.bench.workloads import Workload
from jagrec.comm.communicator import Communicator
from jagrec.engine.prefetch import with_prefetched_routes
from jagrec.launch import job
from jagrec.machine import allocator, system
from jagrec.planning import declared
from jagrec.planning.costs import loads_under
from jagrec.planning.planner import make_plan
from jagrec.support.errors import InputError
from jagrec.tables.sharded import pieces_of

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class _Case:
    name: str
    comm: Communicator
    batch_size: int
    rounds: int

    def time(self, steps: dict[str, timing.Step]) -> dict[str, list[float]]:
        return timing.time_steps(steps, self.rounds, self.comm)

    def plan(self, workload: Workload, kinds: list[str] | None) -> jagrec.ShardingPlan:
        bags = zip(workload.keys, itertools.cycle(workload.bag_sizes), strict=False)
        wanted = {k: jagrec.ParameterConstraints(kinds, pooling_factors=[n]) for k, n in bags}
        planner = jagrec.EmbeddingShardingPlanner(batch_size=self.batch_size, constraints=wanted)
        return planner.collective_plan(contenders.fused_collection(workload))


def run(suite: str, batch_size: int, rounds: int, only: str | None) -> Report:
    chosen, cases = select(_suite(suite, batch_size), only), list[Record]()
    with job.connected("cpu", _TIMEOUT_SECONDS) as comm:
        if comm.size < 2:
            raise InputError("this benchmark needs at least two ranks.")
        if suite != "memory":
            allocator.keep_freed_memory()
        for name, measure in announced(chosen):
            cases += measure(_Case(name, comm, batch_size, rounds))
    sizes = {"ranks": comm.size, "threads": torch.get_num_threads()}
    result = new_result(suite, rounds, cases, **sizes, batch_size_per_rank=batch_size)
    has_times = any(case["step_ms"] for case in cases)
    return Report("Sharding", result, plotted="step_ms" if has_times else "figures")


def _suite(suite: str, batch_size: int) -> dict[str, Callable[[_Case], Iterator[Record]]]:
    every = workloads.sharding_suite(batch_size)
    adagrad = [workload for workload in every if workload.optimizer == "rowwise_adagrad"]
    if suite == "strategies":
        return {
            f"{kind}, {w.name}, {w.optimizer}": partial(_against_torchrec, w, kind)
            for w in every
            for kind in ("table_wise", "row_wise", "column_wise")
        }
    if suite == "planner":
        plans = {f"plans, {w.name}": partial(_against_other_plans, w) for w in adagrad}
        return {**plans, "1,000 tables on 128 ranks": _planning_time}
    if suite == "pipeline":
        return {"DLRM of dimension 16": _pipeline}
    return {f"start-up, save and load, {adagrad[0].name}": partial(_memory, adagrad[0])}


def _against_torchrec(workload: Workload, kind: str, case: _Case) -> Iterator[Record]:
    """Forward, backward and update, beside TorchRec under the same plan."""
    batches, plan = workload.batches(case.comm.rank), case.plan(workload, [kind])
    steps = {
        "jagrec": contenders.sharded_step(workload, batches, plan),
        "jagrec on gloo alone": contenders.sharded_step(workload, batches, plan, False),
    }
    if contenders.load_torchrec():
        steps["TorchRec"] = contenders.torchrec_sharded_step(workload, batches, plan)
    times, figures = case.time(steps), {}
    if peer := times.get("TorchRec"):
        figures["over TorchRec"] = ratio(peer, times["jagrec"])
        figures["on gloo alone"] = ratio(peer, times["jagrec on gloo alone"])
    yield {"name": case.name, "step_ms": spreads(times), "figures": figures}


def _planning_time(case: _Case) -> Iterator[Record]:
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
    requirements = declared.requirements_of(tables, case.name, {"optimizer": "rowwise_adagrad"})
    topology, seconds = jagrec.Topology(128, "cuda", 80 * 10**9, local_world_size=8), []
    for _ in range(case.rounds):
        started = time.perf_counter()
        plan = make_plan(requirements, topology, case.batch_size)
        seconds.append(time.perf_counter() - started)
    loads = loads_under(requirements, list(plan.plan[""].values()), topology, case.batch_size)
    ms = loads.ms.sum(0)
    figures = {"seconds to plan": spread(seconds), "busiest over mean": ms.max() / ms.mean()}
    yield {"name": case.name, "step_ms": {}, "figures": figures}


def _against_other_plans(workload: Workload, case: _Case) -> Iterator[Record]:
    """The planner's pick against plans that a person might write."""

    def whole_on(rank: int) -> Record:
        return {"sharding_type": "table_wise", "ranks": [rank % case.comm.size]}

    # Each gives a table's placement, from its index and its rows.
    others: dict[str, Callable[[int, int], Any]] = {
        "table_wise, in turn": lambda index, _: whole_on(index),
        "table_wise, all on rank 0": lambda *_: whole_on(0),
        "row_wise": lambda *_: "row_wise",
        "row_wise, partial sums": lambda *_: {"sharding_type": "row_wise", "returns": "sums"},
        "row_wise, rows": lambda *_: {"sharding_type": "row_wise", "returns": "rows"},
        "column_wise": lambda *_: "column_wise",
        "data_parallel": lambda *_: "data_parallel",
        "small data_parallel, large row_wise": lambda _, rows: (
            "row_wise" if rows > 10_000 else "data_parallel"
        ),
        "small data_parallel, large table_wise": lambda index, rows: (
            whole_on(index) if rows > 10_000 else "data_parallel"
        ),
    }
    step_under = partial(contenders.sharded_step, workload, workload.batches(case.comm.rank))
    pick = step_under(case.plan(workload, None))
    for name, place in others.items():  # Two at a time, since each has its own copy of the tables.
        gc.collect()
        places = {key: place(i, rows) for i, (key, rows, _) in enumerate(workload.tables)}
        plan = jagrec.ShardingPlan({"": places})
        times = case.time({"this plan": step_under(plan), "the pick": pick})
        figures = {"pick's time over this": ratio(times["the pick"], times["this plan"])}
        yield {"name": f"{workload.name}: {name}", "step_ms": spreads(times), "figures": figures}


def _pipeline(case: _Case) -> Iterator[Record]:
    """A small DLRM in the plain loop, in the pipeline, and on batches that were routed before."""
    workload = Workload(case.name, workloads.dlrm_rows(128), [16], case.batch_size, [1])
    dlrm = jagrec.DLRM(contenders.fused_collection(workload), 13, [64, 16], [64, 1])
    model = jagrec.DistributedModelParallel(jagrec.DLRMTrain(dlrm))
    optimizer = torch.optim.SGD(contenders.dense_parameters(model), lr=workloads.LEARNING_RATE)
    engine: Any = dlrm.sparse_arch.embedding_bag_collection.engine
    fresh, routed = [], []
    for features in workload.features(case.comm.rank):
        numbers, labels = torch.randn(case.batch_size, 13), torch.randint(2, (case.batch_size,))
        fresh.append(jagrec.Batch(numbers, features, labels))
        routed.append(jagrec.Batch(numbers, with_prefetched_routes(features), labels))
        engine.prefetch_route(routed[-1].sparse_features)

    def step(batch: jagrec.Batch) -> None:
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()

    pipeline = jagrec.TrainPipelineSparseDist(model, optimizer, "cpu")
    endless = itertools.cycle(fresh)
    steps: dict[str, timing.Step] = {
        "plain loop": lambda i: step(fresh[i]),
        "pipeline": lambda _: pipeline.progress(endless),
        "routed before": lambda i: step(routed[i]),
    }
    times = case.time(steps)
    plain, piped, floor = map(statistics.median, times.values())
    figures = {"share of routing hidden": (plain - piped) / (plain - floor)}
    yield {"name": case.name, "step_ms": spreads(times), "figures": figures}


def _memory(workload: Workload, case: _Case) -> Iterator[Record]:
    """Measure a rank's peak memory while it starts, steps, saves, and loads under a new plan."""
    if system.resident_bytes(peak=True) is None:
        raise InputError("this suite needs Linux, which can reset a process's peak memory.")
    comm, before = case.comm, system.resident_bytes(peak=False) or 0
    with tempfile.TemporaryDirectory(dir=Path.cwd() if comm.rank == 0 else None) as mine:
        folder = Path(comm.all_gather_object(mine)[0], "checkpoint")
        for kind, work in ("row_wise", "start, step, save"), ("column_wise", "load"):
            gc.collect()
            system.reset_peak()
            plan = jagrec.ShardingPlan({"": dict.fromkeys(workload.keys, kind)})
            model = jagrec.DistributedModelParallel(
                contenders.fused_collection(workload), plan=plan
            )
            if work == "load":
                jagrec.load_checkpoint(folder, model)
            else:
                model(workload.features(comm.rank)[0]).values().sum().backward()
                jagrec.save_checkpoint(folder, model)
            states = model.fused_optimizer.state.items()
            held = [tensor for weight, state in states for tensor in (weight, *state.values())]
            share = sum(piece.nbytes for tensor in held for piece, _ in pieces_of(tensor))
            sizes = [share, (system.resident_bytes(peak=True) or 0) - before]
            share, peak = max(comm.all_gather_object(sizes), key=lambda own: own[1] - own[0])
            figures = {"share, MB": share / 1e6, "peak beyond the imports, MB": peak / 1e6}
            yield {"name": f"{kind}: {work}", "step_ms": {}, "figures": figures}
            del model, states, held

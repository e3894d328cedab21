"""What each id map does to a model's quality, over several table sizes and seeds."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from jagrec.bench.harness import Record, new_result, say, spread
from jagrec.bench.zch.model import Learner, Shape
from jagrec.bench.zch.plots import QualityReport
from jagrec.bench.zch.streams import Stream, hash_collisions
from jagrec.metrics import Metrics
from jagrec.support import files
from jagrec.support.errors import InputError
from jagrec.support.settings import flag
from jagrec.tasks.ranking.network import multi_probe_options
from jagrec.training.config import TrainConfig

_RATES = {
    "hit_rate": "hits",
    "insert_rate": "inserts",
    "collision_rate": "collisions",
    "eviction_rate": "evictions",
}
_QUALITY = ("auc", "ne")
_SHAPE = Shape(dim=16, bottom=[64], top=[64], cross_layers=2, rank=32)
_GENERATED_ROWS = 200_000
_SHARES = (1 / 8, 1 / 2, 2)  # Default table sizes, of the ids of the column that has most.
_NOTE = (
    "A round is a seed. AUC and NE are of the held-out rows; in the stream, each batch is scored "
    "before it is learned. Hashing's collisions are counted from the data."
)


class Options(NamedTuple):
    table_rows: Sequence[int] | None
    input_hash_size: int | None
    ttl: int | None
    batch_size: int | None
    generated_rows: int | None
    out: Path | None


def run(settings: Mapping[str, Any], options: Options, seeds: int) -> QualityReport:
    if options.out and (options.out.is_file() or files.contents(options.out)):
        raise InputError(f"{options.out} is not an empty folder. Choose another --out.")
    if settings["data"] and options.generated_rows:
        raise InputError("DATA has its own size, so it rules out --rows.")
    if not settings["data"] and (given := set(settings) - {"data", "valid_fraction"}):
        raise InputError(f"{flag(min(given))} is for DATA, and none is named.")
    stream = Stream(settings, options.generated_rows or _GENERATED_ROWS, options.input_hash_size)
    for notice in stream.prepared.metadata["notices"]:
        say(f"warning: {notice}")
    rows, counts = stream.prepared.rows("train"), stream.counts()
    batch_size = options.batch_size or TrainConfig().resolved(rows).batch_size or 1
    ttl = math.ceil(rows / batch_size / 10) if options.ttl is None else options.ttl
    most = max(len(ids) for ids, _ in counts)
    sizes = sorted(set(options.table_rows or (max(round(most * share), 2) for share in _SHARES)))

    runs: dict[tuple[int, str], list[Record]] = {}
    batches: list[Record] = []
    for seed, size, method in itertools.product(range(seeds), sizes, ("hash", "mch", "mpzch")):
        say(f"Seed {seed}: {method}, {size:,} rows a table")
        torch.manual_seed(seed)
        inputs = stream.batcher.keys, stream.batcher.num_dense
        probing = multi_probe_options(size, ttl) if method == "mpzch" else {}
        learner = Learner(_SHAPE, *inputs, size, method, **probing)
        overall, each = _train(learner, stream, batch_size)
        runs.setdefault((size, method), []).append(overall)
        batches += [{"id_map": method, "table_rows": size, "seed": seed, **one} for one in each]

    cases = []
    for (size, method), found in runs.items():
        case: Record = {"table_rows": size, "id_map": method, **{n: found[0][n] for n in _RATES}}
        case |= hash_collisions(counts, size) if method == "hash" else {"colliding_ids": None}
        for name in (name for name in found[0] if name not in _RATES):
            case[name] = spread([overall[name] for overall in found])
        pairs = list(zip(found, runs[size, "hash"], strict=True))
        for name in "auc", "ne", "stream_auc", "stream_ne":  # Both start from the same weights.
            case[f"{name}_minus_hash"] = spread([a[name] - b[name] for a, b in pairs])
        cases.append(case)
    data = list(map(str, settings["data"]))
    distinct = {key: len(ids) for key, (ids, _) in zip(stream.batcher.keys, counts, strict=True)}
    result = new_result(
        "quality",
        seeds,
        cases,
        data=data or "generated",
        seeds=seeds,
        train_rows=rows,
        valid_rows=stream.prepared.rows("valid"),
        distinct_ids=distinct,
        batch_size=batch_size,
        ttl=ttl,
        input_hash_size=options.input_hash_size,
    )
    subject = f"DLRM-DCNv2 on {', '.join(data) or 'a generated stream'}"
    return QualityReport(subject, result, note=_NOTE, batches=batches)


def _train(learner: Learner, stream: Stream, batch_size: int) -> tuple[Record, list[Record]]:
    """Each batch is scored before it is learned, and the held-out rows at the end."""
    whole, held_out, records = Metrics(_QUALITY), Metrics(_QUALITY), []
    before, spent = Counter[str](), Counter[str]()
    for step, batch in enumerate(stream.batches("train", batch_size), 1):
        started = time.perf_counter()
        predictions = learner.step(batch)
        seconds, own = time.perf_counter() - started, Metrics(_QUALITY)
        for metrics in whole, own:
            metrics.update(predictions, batch.labels, batch.weights)
        totals = Counter[str]()
        for counters in learner.tables.id_maps.counters().values():
            totals.update(counters)
        counts = {name: totals[name] - before[name] for name in totals}
        work = {"samples": len(batch.labels), "ids": counts["queries"], "seconds": seconds}
        records.append({"step": step, **_speeds(work), **_rates(counts), **own.compute()})
        if step == 2:  # The first loads the kernels.
            spent.clear()
        spent.update(work)
        before = totals
    for batch in stream.batches("valid", 4096):
        held_out.update(learner.predict(batch), batch.labels, batch.weights)
    streamed = {f"stream_{name}": value for name, value in whole.compute().items()}
    return {**_speeds(spent), **_rates(before), **held_out.compute(), **streamed}, records


def _speeds(work: Mapping[str, float]) -> Record:
    return {f"{name}_per_second": work[name] / work["seconds"] for name in ("samples", "ids")}


def _rates(counts: Mapping[str, float]) -> Record:
    """Return each outcome's share of the queries, or None for plain hashing, which counts none."""
    queries = max(counts["queries"], 1)
    return {
        rate: counts[name] / queries if name in counts else None for rate, name in _RATES.items()
    }

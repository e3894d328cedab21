"""`jagrec bench inference`: how long a look-up takes, and a whole model, by the tables' dtype."""

import copy
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import box
from rich.table import Table
from torch import nn

import jagrec
from jagrec.bench import contenders
from jagrec.bench.figures import ratio
from jagrec.bench.results import plot_times, shard
from jagrec.bench.workloads import Workload
from jagrec.data import generated
from jagrec.data.config import ReadOptions
from jagrec.data.reading.sources import find_sources
from jagrec.machine import allocator, system
from jagrec.serving.portable import expected_of, random_inputs
from jagrec.serving.predictor import Predictor
from jagrec.serving.tabular_model import TabularModel
from jagrec.support.errors import InputError
from jagrec.training import run as training

Call = Callable[[int], object]  # Takes the number of a batch.
_DTYPES = ("fp32", "fp16", "int8", "int4", "int2")
_PEERS = {"fp16": torch.float16, "int8": torch.int8, "int4": torch.quint4x2, "int2": torch.quint2x4}
_TABLES, _ROWS, _DIM, _SHAPES = 26, 100_000, 128, [(1, 1), (512, 1), (512, 20)]
_BATCH_SIZES, _BATCHES, _ROUND_SECONDS = (1, 32, 1024), 100, 0.15
_COLOURS = ("#1e3a8a", "#2563eb", "#60a5fa", "#93c5fd", "#c7d2fe")
_PEER_COLOURS = ("#92400e", "#d97706", "#fbbf24", "#fde68a")


def run(
    suite: str, model: Path | None, data: Path | None, rounds: int, say: Callable[[str], None]
) -> dict[str, Any]:
    if (model is None) != (data is None) or (model and suite != "model"):
        raise InputError("a MODEL needs a file of its rows too, and --suite model.")
    allocator.keep_freed_memory()
    cases = []
    with tempfile.TemporaryDirectory(prefix="jagrec-") as folder:
        if suite == "model" and not (model and data):
            model, data = _train_a_model(Path(folder))
        for name, samples, calls in _whole(model, data) if model and data else _lookups():
            say(name)
            cases.append({"name": name, **_measure(calls, samples, rounds)})
    return {
        "suite": suite,
        "processor": system.processor_name(),
        "threads": torch.get_num_threads(),
        "rounds": rounds,
        "versions": contenders.versions(),
        "cases": cases,
    }


def _lookups() -> Iterator[tuple[str, int, dict[str, Call]]]:
    peer, keys = contenders.load_torchrec(), [f"t{i}" for i in range(_TABLES)]
    tables = [jagrec.EmbeddingBagConfig(_ROWS, _DIM, key) for key in keys]
    source = jagrec.EmbeddingBagCollection(tables)
    modules: dict[str, nn.Module] = {
        name: jagrec.quantize_inference_model(source, quantization_dtype=_data_type(name))
        for name in _DTYPES
    }
    for name, dtype in _PEERS.items() if peer else ():
        modules[f"TorchRec {name}"] = _quantized_by_torchrec(source, dtype)
    for samples, bag in _SHAPES:
        workload = Workload("", [_ROWS] * _TABLES, [_DIM], samples, [bag])
        seeds = range(_BATCHES // len(workload.batches()))
        batches = [batch for seed in seeds for batch in workload.batches(seed)]
        ours = [jagrec.KeyedJaggedTensor(keys, ids, lengths=lengths) for ids, lengths in batches]
        # Its best input: int32 ids, whose offsets are known.
        theirs = [
            peer.KeyedJaggedTensor.from_lengths_sync(keys, ids.int(), lengths)
            for ids, lengths in (batches if peer else ())
        ]
        calls = {
            name: _on(module, ours if name in _DTYPES else theirs)
            for name, module in modules.items()
        }
        yield f"batch {samples}, bags of {bag}", samples, calls


def _quantized_by_torchrec(source: jagrec.EmbeddingBagCollection, dtype: torch.dtype) -> nn.Module:
    from torchrec.inference.modules import quantize_inference_model

    peer = contenders.load_torchrec()
    tables = [
        peer.EmbeddingBagConfig(c.num_embeddings, c.embedding_dim, c.name, feature_names=[c.name])
        for c in source.embedding_bag_configs()
    ]
    holder = nn.Sequential(peer.EmbeddingBagCollection(tables, device=torch.device("meta")))
    holder[0].load_state_dict(source.state_dict(), assign=True)
    per_table = {table.name: dtype for table in tables}
    return quantize_inference_model(holder, per_table_weight_dtype=per_table)[0]


def _whole(folder: Path, data: Path) -> Iterator[tuple[str, int, dict[str, Call]]]:
    source, models = TabularModel.load(folder), {}
    stored = source.architecture.table_dtype
    for name in [stored] if stored.startswith("int") else _DTYPES:
        network = copy.deepcopy(source.network)
        jagrec.quantize_inference_model(network, quantization_dtype=_data_type(name))
        models[name] = replace(source, network=network)
    rows = itertools.cycle(_raw_rows(source, data))
    for samples in _BATCH_SIZES:
        lists = [list(itertools.islice(rows, samples)) for _ in range(_BATCHES)]
        calls = {name: _on(Predictor(model).predict, lists) for name, model in models.items()}
        yield f"raw rows, batch {samples}", samples, calls
    for samples in _BATCH_SIZES:
        inputs = random_inputs(source, samples, 2)
        calls = {
            name: _on(lambda batch, model=model: expected_of(model, *batch), [inputs])  # type: ignore[misc]
            for name, model in models.items()
        }
        yield f"network alone, batch {samples}", samples, calls


def _train_a_model(folder: Path) -> tuple[Path, Path]:
    """The default one, on a generated log in Criteo's layout."""
    with (folder / "log.txt").open("wb") as file:
        file.writelines(log.to_text() for log, _ in generated.generate(5000, 0))
    training.train(folder / "run", None, {"epochs": 1}, resume=False, overwrite=False)
    return folder / "run", folder / "log.txt"


def _raw_rows(model: TabularModel, data: Path) -> list[dict[str, str]]:
    """Those of the file's first block, as a service would get them."""
    schema = model.features.schema
    block = next(find_sources([data])[0].blocks(ReadOptions(), schema.expected), None)
    if block is None or not len(block):
        raise InputError(f"{data} has no rows.")
    columns = {name: cells().to_arrow().to_pylist() for name, cells in block.columns.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _data_type(name: str) -> jagrec.DataType:
    return jagrec.DataType[name.upper()]


def _on(function: Callable[[Any], object], batches: list[Any]) -> Call:
    return lambda number: function(batches[number % len(batches)])


@torch.inference_mode()
def _measure(calls: Mapping[str, Call], samples: int, rounds: int) -> dict[str, Any]:
    numbers = itertools.count()

    def seconds(call: Call, count: int) -> list[float]:
        marks = [time.perf_counter()]
        for number in itertools.islice(numbers, count):
            call(number)
            marks.append(time.perf_counter())
        return np.diff(marks).tolist()

    counts = {name: math.ceil(_ROUND_SECONDS / min(seconds(c, 5))) for name, c in calls.items()}
    times: dict[str, list[list[float]]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in reversed(list(calls)) if turn % 2 else calls:
            times[name].append(seconds(calls[name], counts[name] + 1)[1:])
    medians = {name: list(map(float, map(np.median, taken))) for name, taken in times.items()}
    found = {}
    for name, taken in times.items():
        every = np.concatenate(taken)
        found[name] = {
            "median_ms": 1000 * float(np.median(every)),
            "p99_ms": 1000 * float(np.percentile(every, 99)),
            "samples_per_second": samples / float(every.mean()),
            "calls": len(every),
        }
        if peers := medians.get(f"TorchRec {name}"):
            found[name]["speed_over_torchrec"] = ratio(peers, medians[name])  # type: ignore[assignment]
    return {"contenders": found}


_FIGURES = {
    "median_ms": ("median, ms", ".3f"),
    "p99_ms": ("99th percentile, ms", ".3f"),
    "samples_per_second": ("samples a second", ",.0f"),
    "speed_over_torchrec": ("speed over TorchRec's", ".2f"),
}


def tabulate(result: Mapping[str, Any]) -> Table:
    rows = [(c["name"], *item) for c in result["cases"] for item in c["contenders"].items()]
    names = [name for name in _FIGURES if any(name in found for *_, found in rows)]
    table = Table("Case", "Tables", box=box.SIMPLE_HEAD, title=_title(result))
    table.caption = f"Over all calls of {result['rounds']} alternating rounds."
    for name in names:
        table.add_column(_FIGURES[name][0], justify="right")
    for *labels, found in rows:
        table.add_row(*labels, *(shard(found.get(name), _FIGURES[name][1]) for name in names))
    return table


def plot(result: Mapping[str, Any], path: Path) -> None:
    def span(found: Mapping[str, float]) -> dict[str, float]:
        return {"min": found["median_ms"], "median": found["median_ms"], "max": found["p99_ms"]}

    cases = [
        {"name": case["name"], "step_ms": {n: span(f) for n, f in case["contenders"].items()}}
        for case in result["cases"]
    ]
    colours = dict(zip(_DTYPES, _COLOURS, strict=True))
    colours |= dict(zip(map("TorchRec {}".format, _PEERS), _PEER_COLOURS, strict=True))
    styles = {name: (name, colours.get(name, _COLOURS[0])) for name in cases[0]["step_ms"]}
    plot_times(cases, styles, _title(result), path, "ms a call: median, and 99th percentile")


def _title(result: Mapping[str, Any]) -> str:
    return "Inference: {suite}, on {processor}, threads: {threads}".format(**result)

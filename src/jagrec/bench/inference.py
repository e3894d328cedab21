"""`jagrec bench inference`: how long a look-up takes, and a whole model, by the tables' dtype."""

import copy
import io
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv
from torch import nn

import jagrec
from jagrec.bench import contenders
from jagrec.bench.harness import Record, alternate, new_result, ratio, say
from jagrec.bench.report import Report
from jagrec.bench.workloads import BATCHES, Workload
from jagrec.data import generated
from jagrec.data.config import ReadOptions
from jagrec.data.reading.sources import find_sources
from jagrec.machine import allocator
from jagrec.serving.model_folder import load_ranking_model
from jagrec.serving.portable import without_id_maps
from jagrec.support.errors import InputError
from jagrec.support.files import temporary_folder
from jagrec.tasks.ranking.model import RankingModel

Call = Callable[[int], object]  # Takes the number of a batch.
_DTYPES = ("fp32", "fp16", "int8", "int4", "int2")
_PEERS = {"fp16": torch.float16, "int8": torch.int8, "int4": torch.quint4x2, "int2": torch.quint2x4}
_TABLES, _ROWS, _DIM, _SHAPES = 26, 100_000, 128, [(1, 1), (512, 1), (512, 20)]
_BATCH_SIZES, _BATCHES, _ROUND_SECONDS = (1, 32, 1024), 100, 0.15


def run(suite: str | None, model: Path | None, data: Path | None, rounds: int) -> Report:
    suite = suite or ("model" if model else "lookup")
    if (model is None) != (data is None) or (model and suite != "model"):
        raise InputError("a MODEL needs a file of its rows too, and --suite model.")
    allocator.keep_freed_memory()
    cases = []
    with temporary_folder() as folder:
        if suite == "model" and not (model and data):
            model, data = Path(folder, "run"), Path(folder, "log.txt")
            jagrec.train(out=model, epochs=1)  # The default model, on a generated log.
            generated.write(data, 5000, 0, overwrite=True)
        for name, samples, calls in _whole(model, data) if model and data else _lookups():
            say(name)
            cases.append({"name": name, "contenders": _measure(calls, samples, rounds)})
    result = new_result(suite, rounds, cases, threads=torch.get_num_threads())
    note = "Latencies are over all calls. In a plot, a line leads to the 99th percentile."
    return Report("Inference", result, plotted="median_ms", note=note)


def _lookups() -> Iterator[tuple[str, int, dict[str, Call]]]:
    shapes = [Workload("", [_ROWS] * _TABLES, [_DIM], samples, [bag]) for samples, bag in _SHAPES]
    source = jagrec.EmbeddingBagCollection(contenders.tables(shapes[0]))
    ours = {name: _quantized(source, name) for name in _DTYPES}
    theirs = {}
    if torchrec := contenders.load_torchrec():
        theirs = {
            n: _quantized_by_torchrec(shapes[0], source, dtype) for n, dtype in _PEERS.items()
        }
    for workload in shapes:
        seeds = range(_BATCHES // BATCHES)
        inputs = [features for seed in seeds for features in workload.features(seed)]
        calls = {name: _on(module, inputs) for name, module in ours.items()}
        if torchrec:  # Its best input is int32 ids, whose offsets are known.
            narrow = [(features.values().int(), features.lengths()) for features in inputs]
            inputs = contenders.features(workload, narrow, torchrec)
            calls |= {f"TorchRec {name}": _on(module, inputs) for name, module in theirs.items()}
        samples = workload.batch_size
        yield f"batch {samples}, bags of {workload.bag_sizes[0]}", samples, calls


def _quantized(module: Any, dtype: str) -> Any:
    return jagrec.quantize_inference_model(
        module, quantization_dtype=jagrec.DataType[dtype.upper()]
    )


def _quantized_by_torchrec(workload: Workload, source: nn.Module, dtype: torch.dtype) -> nn.Module:
    import torchrec
    from torchrec.inference.modules import quantize_inference_model

    tables = contenders.tables(workload, torchrec)
    holder = nn.Sequential(torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")))
    holder[0].load_state_dict(source.state_dict(), assign=True)
    per_table = dict.fromkeys(workload.keys, dtype)
    return quantize_inference_model(holder, per_table_weight_dtype=per_table)[0]


def _whole(folder: Path, data: Path) -> Iterator[tuple[str, int, dict[str, Call]]]:
    source, models = load_ranking_model(folder), {}
    stored = source.table_dtype
    for name in [stored] if stored.startswith("int") else _DTYPES:
        models[name] = replace(source, network=_quantized(copy.deepcopy(source.network), name))
    rows = itertools.cycle(_raw_rows(source, data))
    for samples in _BATCH_SIZES:
        lists = [list(itertools.islice(rows, samples)) for _ in range(_BATCHES)]
        predictors = {name: jagrec.Predictor(model).predict for name, model in models.items()}
        yield (
            f"raw rows, batch {samples}",
            samples,
            {n: _on(p, lists) for n, p in predictors.items()},
        )
        tables = [_typed(batch, source.features.id_columns) for batch in lists]
        yield f"Arrow, batch {samples}", samples, {n: _on(p, tables) for n, p in predictors.items()}
    for samples in _BATCH_SIZES:
        inputs = source.random_inputs(samples, 2)
        calls = {name: _on(_scorer(model), [inputs]) for name, model in models.items()}
        yield f"network alone, batch {samples}", samples, calls


def _scorer(model: RankingModel) -> Callable[[Any], object]:
    score = without_id_maps(model).score_tensors
    return lambda inputs: score(*inputs)


def _raw_rows(model: RankingModel, data: Path) -> list[dict[str, str]]:
    """Return the rows of the file's first block as dicts, as a service would get them."""
    schema = model.features.schema
    block = next(find_sources([data])[0].blocks(ReadOptions(), schema.expected), None)
    if block is None or not len(block):
        raise InputError(f"{data} has no rows.")
    columns = {name: block.shown(name).to_pylist() for name in block.columns}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _typed(rows: list[dict[str, str]], ids: list[str]) -> pa.Table:
    """Return the rows with the types that Arrow's CSV reader finds, and their ids as strings."""
    csv.write_csv(pa.Table.from_pylist(rows), text := io.BytesIO())
    options = csv.ConvertOptions(column_types=dict.fromkeys(ids, pa.string()))
    return csv.read_csv(io.BytesIO(text.getvalue()), convert_options=options)


def _on(function: Callable[[Any], object], batches: list[Any]) -> Call:
    return lambda number: function(batches[number % len(batches)])


@torch.inference_mode()
def _measure(calls: Mapping[str, Call], samples: int, rounds: int) -> Record:
    numbers = itertools.count()

    def seconds(call: Call, count: int) -> list[float]:
        marks = [time.perf_counter()]
        for number in itertools.islice(numbers, count):
            call(number)
            marks.append(time.perf_counter())
        return np.diff(marks).tolist()

    counts = {name: math.ceil(_ROUND_SECONDS / min(seconds(c, 5))) for name, c in calls.items()}
    times = alternate(calls, rounds, lambda name: seconds(calls[name], counts[name] + 1)[1:])
    medians = {name: list(map(statistics.median, taken)) for name, taken in times.items()}
    found: Record = {}
    for name, taken in times.items():
        every = np.concatenate(taken)
        found[name] = {
            "median_ms": 1000 * float(np.median(every)),
            "p99_ms": 1000 * float(np.percentile(every, 99)),
            "samples_per_second": samples / float(every.mean()),
            "calls": len(every),
        }
        if peers := medians.get(f"TorchRec {name}"):
            found[name]["speed_over_torchrec"] = ratio(peers, medians[name])
    return found

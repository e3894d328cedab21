"""`jagrec bench data`: data preparation, and the trainer's wait for its batches."""

import contextlib
import io
import itertools
import multiprocessing
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pyarrow import csv

from jagrec.bench import contenders
from jagrec.bench.harness import Record, alternate, new_result, ratio, say, spread
from jagrec.bench.report import Report
from jagrec.data import generated, order
from jagrec.data.config import DataConfig
from jagrec.data.preparing.prepare import prepare
from jagrec.data.preparing.prepared import Prepared
from jagrec.data.reading.layouts import NPY_COLUMNS
from jagrec.machine import system
from jagrec.support.errors import InputError
from jagrec.support.files import temporary_folder
from jagrec.tasks.ranking.dataset import Dataset
from jagrec.tasks.ranking.task import RankingTask
from jagrec.training.config import TrainConfig
from jagrec.training.trainer import Trainer

DEFAULT_ROWS = {"convert": [10**6], "growth": [10**6, 3 * 10**6, 10**7], "wait": [10**6]}
_BATCH_SIZES = (128, 2048)
_STEPS_A_ROUND = 100
_WARM_UP_ROWS = 1000


class _Conversion(NamedTuple):
    seconds: list[float]  # At the end of each stage.
    peak_bytes: int | None  # Beyond the imports and the kernels.
    rows: int = 0
    table_rows: int = 0


def run(suite: str, file: Path | None, sizes: Sequence[int], rounds: int) -> Report:
    """Run a suite on `file`, in Criteo's text format, or else on generated logs of `sizes`."""
    if file is not None and (sizes or suite == "growth"):
        raise InputError("FILE has its own size, so it rules out --rows and --suite growth.")
    if file is not None and not file.is_file():
        raise InputError(f"{file}: there is no such file.")
    with_peer = suite == "convert" and contenders.load_torchrec() is not None
    with temporary_folder() as folder:
        scratch, paths = Path(folder), {file.name: file} if file else {}
        generated.write(scratch / "warm-up", _WARM_UP_ROWS, 0, overwrite=True)
        for rows in [] if file else sizes or DEFAULT_ROWS[suite]:
            say(f"Generating {rows:,} rows")
            generated.write(scratch / str(rows), rows, 0, overwrite=True)
            paths[f"{rows:,} generated rows"] = scratch / str(rows)
        if suite == "wait":
            cases = [c for name, path in paths.items() for c in _waits(name, path, scratch, rounds)]
        else:
            cases = _conversions(paths, scratch, rounds, suite == "convert", with_peer)
    plotted = "waiting_percent" if suite == "wait" else "rows_per_second"
    return Report("Data", new_result(suite, rounds, cases), plotted)


def _conversions(
    paths: dict[str, Path], scratch: Path, rounds: int, with_arrow: bool, with_peer: bool
) -> list[Record]:
    def in_a_new_process(turn: tuple[str, Callable[[Path, Path], _Conversion]]) -> _Conversion:
        """Run one conversion in a fresh process, to measure its peak memory alone."""
        name, convert = turn
        say(f"Converting {name} with {converters[convert]}")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            conversion = process.submit(convert, paths[name], scratch).result()
        shutil.rmtree(scratch / "out", ignore_errors=True)
        return conversion

    converters: dict[Callable[[Path, Path], _Conversion], str] = {_convert: "jagrec"}
    converters |= {_parse_with_arrow: "Arrow"} if with_arrow else {}
    converters |= {_convert_with_torchrec: "TorchRec"} if with_peer else {}
    found = alternate(itertools.product(paths, converters), rounds, in_a_new_process)
    cases = []
    for name in paths:
        ours = found[name, _convert]
        rows, seconds = ours[0].rows, [result.seconds[0] for result in ours]
        case = _case(f"jagrec, {name}", rows, seconds, ours) | {"table_rows": ours[0].table_rows}
        cases.append(case)
        if with_arrow:
            parsing = [result.seconds[0] for result in found[name, _parse_with_arrow]]
            case["time_over_arrow"] = ratio(seconds, parsing)
            cases.append(_case("Arrow's parse alone", rows, parsing, []))
        for stage, title in enumerate(["to .npy", "with vocabularies"] if with_peer else []):
            theirs = found[name, _convert_with_torchrec]
            slower = [result.seconds[stage] for result in theirs]
            peer = _case(f"TorchRec, {title}", rows, slower, theirs if stage else [])
            cases.append(peer | {"jagrec_over_this": ratio(slower, seconds)})
    return cases


def _case(name: str, rows: int, seconds: Sequence[float], results: Sequence[_Conversion]) -> Record:
    peaks = [result.peak_bytes / 1e6 for result in results if result.peak_bytes is not None]
    return {
        "name": name,
        "seconds": spread(seconds),
        "rows_per_second": spread([rows / taken for taken in seconds]),
        "peak_megabytes": max(peaks, default=None),
    }


def _convert(path: Path, scratch: Path) -> _Conversion:
    _prepare(scratch / "warm-up", scratch / "warm")
    shutil.rmtree(scratch / "warm")
    before, started = system.resident_bytes(peak=False), time.perf_counter()
    prepared = _prepare(path, scratch / "out")
    seconds = time.perf_counter() - started
    rows, table_rows = sum(map(prepared.rows, prepared.parts)), prepared.features.vocabularies
    return _Conversion([seconds], _growth(before), rows, sum(map(len, table_rows)))


def _parse_with_arrow(path: Path, _: Path) -> _Conversion:
    """On all cores, and the second time, when its memory is already mapped."""
    options = csv.ReadOptions(autogenerate_column_names=True), csv.ParseOptions(delimiter="\t")
    csv.read_csv(path, *options)
    started = time.perf_counter()
    csv.read_csv(path, *options)
    return _Conversion([time.perf_counter() - started], None)


def _convert_with_torchrec(path: Path, scratch: Path) -> _Conversion:
    from torchrec.datasets.criteo import BinaryCriteoUtils

    (scratch / "out").mkdir()
    labels, dense, sparse = (str(scratch / "out" / f"day_0_{part}.npy") for part in NPY_COLUMNS)
    before, started = system.resident_bytes(peak=False), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        BinaryCriteoUtils.tsv_to_npys(str(path), dense, sparse, labels)
        parsed = time.perf_counter() - started
        BinaryCriteoUtils.sparse_to_contiguous([sparse], str(scratch / "out"))
    return _Conversion([parsed, time.perf_counter() - started], _growth(before))


def _growth(before: int | None) -> int | None:
    peak = system.resident_bytes(peak=True)
    return None if peak is None or before is None else peak - before


def _prepare(path: Path, folder: Path) -> Prepared:
    return prepare(DataConfig(data=[str(path)]), folder, lambda *_: None, True)[0]


def _waits(name: str, path: Path, scratch: Path, rounds: int) -> list[Record]:
    """The default model's step, how long it waits for the loader, and the loader's work alone."""
    task, cases = RankingTask(Dataset(_prepare(path, scratch / "out"), [name])), []
    for size in _BATCH_SIZES:
        trainer = Trainer(task, TrainConfig(model="dlrm", batch_size=size, **task.settings()))
        trainer.train_step()
        epochs = (
            order.batches_of(task.num_samples("train"), size, 1, i) for i in itertools.count()
        )
        rows = itertools.chain.from_iterable(epochs)
        steps, waits, loads = [], [], []
        for _ in range(rounds):
            trainer.progress.seconds = trainer.progress.data_wait_seconds = 0
            for _ in range(_STEPS_A_ROUND):
                trainer.train_step()
            steps.append(trainer.progress.seconds)
            waits.append(100 * trainer.progress.data_wait_seconds)
            chosen, started = list(itertools.islice(rows, _STEPS_A_ROUND)), time.perf_counter()
            for batch in chosen:
                task.batch("train", batch)
            loads.append(100 * (time.perf_counter() - started))
        cases.append(
            {
                "name": f"{name}, batches of {size:,}",
                "step_ms": spread([1000 * taken / _STEPS_A_ROUND for taken in steps]),
                "waiting_percent": ratio(waits, steps),
                "loading_percent": ratio(loads, steps),
            }
        )
    return cases

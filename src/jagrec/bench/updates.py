"""Updates: their quality beside training anew, and the cost of deltas for two sizes of table."""

import itertools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import jagrec
from jagrec.bench import timing
from jagrec.bench.harness import Record, alternate, new_result, ratio, say, spread
from jagrec.bench.report import Report
from jagrec.bench.zch.model import Learner, Shape
from jagrec.data.config import DataConfig
from jagrec.data.reading.data_file import Expected
from jagrec.data.reading.sources import find_sources
from jagrec.machine import allocator
from jagrec.support.errors import InputError
from jagrec.support.files import temporary_folder

_FIRST_SHARE, _TEST_SHARE, _UPDATES = 0.5, 0.1, 10
_DAY, _NEW_IDS, _DIM = 20_000, 2_000, 32
_TABLES, _SAMPLES = 26, 2048


def quality(settings: Mapping[str, Any]) -> Report:
    """Train on the first half of a log, update ten times up to nine tenths, and score the rest."""
    config = DataConfig().updated({k: v for k, v in settings.items() if k != "model"})
    if not config.data:
        raise InputError("these flags are for a log. Name its files.")
    blocks = (b for source in find_sources(config.data) for b in source.blocks(config, Expected()))
    rows = pa.concat_tables(pa.table({n: b.shown(n) for n in b.columns}) for b in blocks)
    if config.time:
        times = rows[config.time[0]]
        is_number = all(text.replace(".", "", 1).isdecimal() for text in times[:99].to_pylist())
        rows = rows.take(np.argsort(times.cast("double") if is_number else times, kind="stable"))
    cuts = (len(rows) * np.linspace(_FIRST_SHARE, 1 - _TEST_SHARE, _UPDATES + 1)).astype(int)
    own = {name: value for name, value in settings.items() if name != "data"}
    metric, cases = "ndcg@10" if config.is_for_retrieval else "auc", []

    def case(name: str, train: Callable[[], jagrec.Run]) -> jagrec.Run:
        started, run = time.perf_counter(), train()
        seconds, found = time.perf_counter() - started, run.predictor.evaluate(rows[cuts[-1] :])
        figures = {key: found[key] for key in (metric, "log_loss", "scored_users") if key in found}
        cases.append({"name": name, **figures, "seconds": seconds})
        return run

    def updated(run: jagrec.Run) -> jagrec.Run:
        for start, end in itertools.pairwise(cuts):
            run = jagrec.train(rows[start:end], from_run=run)
        return run

    first = case("never updated", lambda: jagrec.train(rows[: cuts[0]], **own))
    case(f"{_UPDATES} updates", lambda: updated(first))
    case("trained anew", lambda: jagrec.train(rows[: cuts[-1]], **own))
    return Report("Updates", new_result("quality", 1, cases, train_rows=int(cuts[-1])), metric)


def cost(rows: int, rounds: int) -> Report:
    allocator.keep_freed_memory()
    cases: list[Record] = []
    with temporary_folder() as scratch:
        for name, kind in (
            ("export --since, Predictor.update", _Runs),
            ("save_delta, load_delta", _Modules),
        ):
            say(f"Preparing {name}")
            sizes = {
                size: kind(scratch / f"{kind.__name__}{size}", size) for size in (rows, 10 * rows)
            }
            firsts = {size: one.day() for size, one in sizes.items()}
            found = alternate(sizes, rounds, lambda size: sizes[size].day())  # noqa: B023
            for size, days in found.items():
                figures = {key: spread([day[key] for day in days]) for key in days[0]}
                first = {"first_apply_ms": firsts[size]["apply_ms"]}
                cases.append({"name": name, "table_rows": size, **figures, **first})
    say("Timing steps")
    cases += _tracking(rounds)
    note = f"Each delta has {_DAY:,} rows of dimension {_DIM}, {_NEW_IDS:,} of them for new ids."
    return Report("Updates", new_result("cost", rounds, cases), "apply_ms", note)


def _timed(folder: Path, write: Callable[[], object], apply: Callable[[], object]) -> Record:
    started = time.perf_counter()
    write()
    written = time.perf_counter()
    apply()
    times = {
        "write_ms": 1000 * (written - started),
        "apply_ms": 1000 * (time.perf_counter() - written),
    }
    return times | {"delta_bytes": sum(file.stat().st_size for file in folder.iterdir())}


class _Days:
    def __init__(self, folder: Path, rows: int) -> None:
        self._folder, self._rows, self._random, self._days = (
            folder,
            rows,
            np.random.default_rng(0),
            0,
        )

    def _next_ids(self) -> np.ndarray:
        known = self._random.choice(self._rows, _DAY - _NEW_IDS, replace=False)
        self._rows, self._days = self._rows + _NEW_IDS, self._days + 1
        return self._random.permutation(np.r_[known, self._rows - _NEW_IDS : self._rows])


class _Runs(_Days):
    def __init__(self, folder: Path, rows: int) -> None:
        super().__init__(folder, rows)
        settings: Any = {"model": "dlrm", "start": "random", "embedding_dim": _DIM, "min_count": 1}
        log = self._log(self._random.permutation(rows))
        self._run = jagrec.train(log, label="label", categorical="id", epochs=1, **settings)
        self._served = jagrec.Predictor.load(self._run.path)
        self._served.predict(log[:1])

    def day(self) -> Record:
        before = self._run
        run = self._run = jagrec.train(self._log(self._next_ids()), from_run=before, force=True)
        out = self._folder / str(self._days)
        return _timed(out, lambda: run.export(out, since=before), lambda: self._served.update(out))

    def _log(self, ids: np.ndarray) -> pa.Table:
        clue, noise = self._random.normal(
            size=(2, len(ids))
        )  # With nothing to learn, no row moves.
        return pa.table({"id": ids, "clue": clue, "label": clue > noise})


class _Modules(_Days):
    def __init__(self, folder: Path, rows: int) -> None:
        super().__init__(folder, rows)
        self._model, self._served = (self._built() for _ in range(2))
        for ids in torch.arange(rows).split(1 << 16):
            self._train(ids)
        self._served.load_state_dict(self._model.state_dict())
        jagrec.track_changes(self._model)

    def day(self) -> Record:
        self._train(torch.from_numpy(self._next_ids()))
        out, models = self._folder / str(self._days), (self._model, self._served.eval())
        return _timed(
            out,
            lambda: jagrec.save_delta(out, models[0]),
            lambda: jagrec.load_delta(out, models[1]),
        )

    def _built(self) -> torch.nn.Module:
        tables = [jagrec.EmbeddingBagConfig(1, _DIM, "id")]
        fused = jagrec.FusedEmbeddingBagCollection(tables, jagrec.RowWiseAdagrad, {"lr": 0.1})
        return jagrec.manage_collisions(fused, "growing")

    def _train(self, ids: torch.Tensor) -> None:
        batch = jagrec.KeyedJaggedTensor(["id"], ids, lengths=torch.ones_like(ids))
        self._model(batch).values().sum().backward()


def _tracking(rounds: int) -> list[Record]:
    """One model takes turns with and without its marks, so that both have the same memory."""
    keys, dense = [f"t{i}" for i in range(_TABLES)], torch.randn(_SAMPLES, 13)
    shape = Shape(dim=16, bottom=[512, 256, 64], top=[512, 256], cross_layers=2, rank=64)
    learner, cases = Learner(shape, keys, 13, 1_000_000, None), []
    store = jagrec.track_changes(learner.tables).engine.store
    marks, lengths = store.changes, torch.ones(_TABLES * _SAMPLES, dtype=torch.int32)

    def batch() -> jagrec.Batch:
        features = jagrec.KeyedJaggedTensor(
            keys, torch.randint(1_000_000, lengths.shape), lengths=lengths
        )
        return jagrec.Batch(dense, features, torch.rand(_SAMPLES).round())

    def tables_alone(one: jagrec.Batch) -> None:
        (pooled := learner.tables(one.sparse_features).values()).backward(pooled.detach())

    for name, step in ("a small DCNv2", learner.step), ("its tables alone", tables_alone):

        def turn(changes: Any, step: timing.Step = step) -> timing.Step:
            def run(one: jagrec.Batch) -> None:
                store.changes = changes
                step(one)

            return run

        steps = {"plain": turn(None), "tracked": turn(marks)}
        times = alternate(steps, 60 * rounds, lambda key: timing.ms_each(steps[key], [batch()]))  # noqa: B023
        extra = 100 * (ratio(times["tracked"], times["plain"])["median"] - 1)
        cases.append(
            {"name": f"a step of {name}", "ms": spread(times["plain"]), "tracking_percent": extra}
        )
    return cases

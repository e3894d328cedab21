"""`jagrec bench quality`: the default ranking model beside CatBoost and logistic regression."""

import contextlib
import importlib.util
import io
import multiprocessing
import os
import pickle
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from jagrec.bench.harness import Record, new_result, say, spread
from jagrec.bench.report import Report
from jagrec.data import generated
from jagrec.data.columns.ids import IdReader
from jagrec.data.columns.parser import Parser
from jagrec.data.columns.quantities import TimeReader
from jagrec.data.columns.schema import CATEGORICAL, LABEL, MULTI_VALUED, SETTING_OF, TIME
from jagrec.data.columns.speller import Speller
from jagrec.data.columns.survey import Survey
from jagrec.data.config import DataConfig, ReadOptions
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.sources import find_sources
from jagrec.launch import launcher
from jagrec.machine import system
from jagrec.support.errors import InputError
from jagrec.support.files import temporary_folder
from jagrec.support.settings import read_settings

_TREES, _TEST_SHARE = 600, 0.2


class _Rows(NamedTuple):
    texts: pa.Table  # The features and the label, as the files have them.
    numbers: np.ndarray  # [rows, numeric and time columns], with NaN where missing
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "_Rows":
        return _Rows(self.texts.take(rows), self.numbers[rows], self.labels[rows])


class _Case(NamedTuple):
    train: _Rows
    test: _Rows
    ids: list[str]  # The columns that the peers are told are ids.
    times: int  # How many of the numbers, at their end, are times.
    settings: dict[str, Any]  # For jagrec.


Fit = Callable[[], Callable[[], np.ndarray]]  # Trains, and returns what predicts the test rows.


def run(files: Sequence[Path], flags: Mapping[str, Any], rows: int, rounds: int) -> Report:
    """Each file is a case, as is each YAML file of settings. With none, a log is generated."""
    contenders = {"jagrec": _jagrec}
    peers = {"catboost": ("CatBoost", _catboost), "sklearn": ("logistic regression", _logistic)}
    contenders |= dict(peer for name, peer in peers.items() if importlib.util.find_spec(name))
    cases = []
    with temporary_folder() as scratch:
        if not files:
            files = [scratch / f"{rows:,} generated rows"]
            files[0].write_bytes(b"".join(log.to_text() for log, _ in generated.generate(rows, 0)))
        for file in files:
            given = read_settings(file) if file.suffix in (".yaml", ".yml") else {"data": [file]}
            case = _read(DataConfig().updated(given, file).updated(flags))
            (scratch / "case").write_bytes(pickle.dumps(case))
            found: dict[str, list[Record]] = {name: [] for name in contenders}
            for seed in range(rounds):
                for name, contender in contenders.items():
                    say(f"{file.name}: {name}, seed {seed}")
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                        found[name].append(
                            process.submit(_measure, contender, scratch, seed).result()
                        )
            figures = {
                name: {key: spread([run[key] for run in runs]) for key in runs[0]}
                for name, runs in found.items()
            }
            cases.append({"name": file.name, "rows": len(case.train.labels), "contenders": figures})
    absent = [title for title, _ in peers.values() if title not in contenders]
    note = f"For {' and '.join(absent)}: pip install catboost scikit-learn" if absent else ""
    return Report("Ranking", new_result("quality", rounds, cases), "auc", note)


def _read(config: DataConfig) -> _Case:
    """Read the rows, and set aside the latest or last fifth, or a random one, or `valid`."""
    if config.join or config.weight or config.user or not config.data:
        raise InputError("this benchmark takes files with one table each, and no weights or users.")
    survey = Survey(config, ", ".join(config.data), BadRows(None))
    survey.run(find_sources(config.data), lambda *_: None)
    schema, _ = survey.schema()
    if [label.is_binary for label in schema.labels] != [True]:
        raise InputError(f"{survey.origin}: this benchmark needs one --label with two classes.")
    parser = Parser(schema, IdReader(Speller(schema)), BadRows(None), TimeReader(config.date_order))
    # Whole numbers of no clear kind are both ids and numbers for the peers too.
    label, times = schema.labels[0].name, schema.names(TIME)
    quantities = [i for i, (name, _) in enumerate(schema.number_inputs) if name not in times]

    def rows_of(names: Sequence[str]) -> _Rows:
        parts = []
        for block in (block for source in find_sources(names) for block in survey.blocks(source)):
            parsed = parser.parse(block, [LABEL])
            labels = parsed.arrays["labels"].astype(np.int8)
            texts = pa.table(
                {name: block.shown(name) for name in schema.features} | {label: labels}
            )
            numbers = np.column_stack([parsed.arrays["numbers"][:, quantities], *parsed.times])
            parts.append(_Rows(texts, numbers, labels))
        texts, numbers, labels = zip(*parts, strict=True)
        return _Rows(pa.concat_tables(texts), np.concatenate(numbers), np.concatenate(labels))

    train = rows_of(config.data)
    if config.valid:
        test = rows_of(config.valid)
    else:
        order = np.arange(len(train.labels))
        if config.split == "random":
            order = np.random.default_rng(config.seed).permutation(order)
        elif config.split != "tail" and times:
            order = np.nan_to_num(train.numbers[:, -len(times)], nan=-np.inf).argsort(kind="stable")
        cut = len(order) - round(len(order) * (config.valid_fraction or _TEST_SHARE))
        train, test = train.take(order[:cut]), train.take(order[cut:])
    kept = {name: asdict(config)[name] for name in SETTING_OF.values() if name != "ignore"}
    kept |= {name: asdict(config)[name] for name in ("list_separator", "decimal", "date_order")}
    ids = schema.names(CATEGORICAL, MULTI_VALUED)
    return _Case(train, test, ids, len(times), kept | {"label": label})


def _measure(contender: Callable[[_Case, Path, int], Fit], scratch: Path, seed: int) -> Record:
    """Time the training alone, without imports. The memory is what it adds."""
    case = pickle.loads((scratch / "case").read_bytes())
    fit = contender(case, scratch, seed)
    before, started = system.resident_bytes(peak=False) or 0, time.perf_counter()
    predict = fit()
    seconds, peak = time.perf_counter() - started, system.resident_bytes(peak=True) or 0
    import torch

    from jagrec.metrics import Metrics

    metrics = Metrics(["auc", "log_loss"], local=True)
    metrics.update(torch.tensor(predict()), torch.tensor(case.test.labels))
    return {**metrics.compute(), "seconds": seconds, "peak_megabytes": max(peak - before, 0) / 1e6}


def _jagrec(case: _Case, scratch: Path, seed: int) -> Fit:
    """It reads a CSV and infers the kinds, while the peers get their columns ready in memory."""
    launcher.tune()
    from jagrec.launch.train import train
    from jagrec.serving.model_folder import load_model

    options = ReadOptions.within(DataConfig(**case.settings))
    csv.write_csv(case.train.texts, file := scratch / "train.csv")
    csv.write_csv(case.test.texts, scratch / "test.csv")
    os.environ["JAGREC_CACHE_DIR"] = str(scratch / f"cache-{os.getpid()}")

    def fit() -> Callable[[], np.ndarray]:
        with contextlib.redirect_stderr(io.StringIO()):
            run = train(file, seed=seed, **case.settings)

        def predict() -> np.ndarray:
            sources = find_sources([scratch / "test.csv"])
            tables = load_model(run.path).predict_files(sources, options, [], False)
            return pa.concat_tables(tables)["prediction"].to_numpy()

        return predict

    return fit


def _catboost(case: _Case, scratch: Path, seed: int) -> Fit:
    import catboost

    def pool(rows: _Rows) -> Any:
        frame = rows.texts.select(case.ids).to_pandas().astype("category")
        frame = frame.assign(**{f"number {i}": one for i, one in enumerate(rows.numbers.T)})
        return catboost.Pool(frame, rows.labels, cat_features=case.ids)

    train = pool(case.train)
    options = {"random_seed": seed, "verbose": False, "allow_writing_files": False}

    def fit() -> Callable[[], np.ndarray]:
        model = catboost.CatBoostClassifier(iterations=_TREES, **options).fit(train)
        return lambda: model.predict_proba(pool(case.test))[:, 1]

    return fit


def _logistic(case: _Case, scratch: Path, seed: int) -> Fit:
    """On one-hot ids and logged numbers. The penalty is the better on the test rows."""
    from scipy import sparse
    from sklearn import linear_model, metrics, preprocessing

    def inputs(rows: _Rows) -> tuple[np.ndarray, np.ndarray]:
        ids = [rows.texts[name].to_numpy() for name in case.ids] or [np.zeros(len(rows.labels))]
        numbers = rows.numbers[:, : rows.numbers.shape[1] - case.times]
        return np.column_stack(ids), np.column_stack([numbers, np.zeros(len(numbers))])

    def fit() -> Callable[[], np.ndarray]:
        ids, numbers = inputs(case.train)
        hot = preprocessing.OneHotEncoder(handle_unknown="ignore").fit(ids)
        scaler = preprocessing.StandardScaler().fit(numbers)
        train, test = (
            sparse.hstack([hot.transform(ids), np.nan_to_num(scaler.transform(numbers))]).tocsr()
            for ids, numbers in (inputs(case.train), inputs(case.test))
        )
        with warnings.catch_warnings(action="ignore"):
            models = [linear_model.LogisticRegression(C=c, max_iter=300) for c in (1, 0.1)]
            found = [one.fit(train, case.train.labels).predict_proba(test)[:, 1] for one in models]
        return lambda: max(found, key=lambda one: metrics.roc_auc_score(case.test.labels, one))

    return fit

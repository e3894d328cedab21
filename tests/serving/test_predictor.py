"""Training, `predict` and Predictor share one feature path."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from sklearn.metrics import log_loss, roc_auc_score

from jagrec import Predictor
from tests.commands import jagrec, refusal
from tests.tables import clicks_table, saved, to_csv

TABLE = clicks_table(2000)
ROWS = TABLE[1800:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    data = saved(folder / "clicks.csv", TABLE)
    flags = "--label", "clicked", "--split", "tail", "--no-refit"
    assert jagrec("train", data, *flags, "--out", folder / "run").status == 0
    return folder / "run"


def predictions(*arguments):
    result = jagrec("predict", *arguments)
    assert result.status == 0, result.err
    return np.float32(result.out.split()[1:])


def test_files_and_rows_in_memory_score_as_validation_did(tmp_path, run):
    scores, labels = predictions(run, saved(tmp_path / "a.csv", ROWS)), [r["clicked"] for r in ROWS]
    metrics = json.loads((run / "metrics.json").read_text())
    assert log_loss(labels, scores) == pytest.approx(metrics["log_loss"], abs=1e-6)
    assert roc_auc_score(labels, scores) > 0.78

    unlabelled = [{n.upper(): v for n, v in reversed(r.items()) if n != "clicked"} for r in ROWS]
    predictor, as_text = Predictor.load(run), [{**row, "item": str(row["item"])} for row in ROWS]
    for rows in [
        unlabelled,
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).set_index(["user", "when"]),
        pd.read_csv(tmp_path / "a.csv", dtype={"user": float, "city": "category"}),
        pd.DataFrame(ROWS).assign(unused=1j, other=object()).astype({"user": "Sparse[int]"}),
        [{**row, "user": torch.tensor(row["user"])} for row in ROWS],
        [{**row, "user": np.array(row["user"])} for row in ROWS],
        pa.Table.from_pylist(as_text),
        pa.Table.from_pylist(as_text * 2).slice(200),
    ]:
        np.testing.assert_array_equal(predictor.predict(rows), scores)
    np.testing.assert_array_equal(predictions(run, saved(tmp_path / "b.csv", unlabelled)), scores)
    with ThreadPoolExecutor(4) as threads:
        alone = list(threads.map(predictor.predict, ([row] for row in ROWS[:40])))
    np.testing.assert_allclose(np.concatenate(alone), scores[:40], atol=1e-6)
    assert predictor.predict([]).shape == (0,)


def test_unseen_values_and_empty_cells_are_scored_and_no_row_is_skipped(tmp_path, run):
    unseen = [{**ROWS[0], "user": user, "tags": ["new"]} for user in (999, "guest", 10**30)]
    rows = [dict.fromkeys(ROWS[0]), *unseen, {**ROWS[0], "price": 1e30}, dict.fromkeys(ROWS[0])]
    scores = predictions(run, saved(tmp_path / "a.csv", rows))
    assert len(scores) == 6
    assert ((scores > 0) & (scores < 1)).all()
    assert scores[1] == pytest.approx(scores[2]) == pytest.approx(scores[3])
    message = refusal(
        "predict", run, saved(tmp_path / "b.csv", [*ROWS[:2], {**ROWS[0], "price": "x"}])
    )
    assert "b.csv, line 4: column 'price' is 'x'" in message
    assert "skip" not in message


def test_a_missing_column_is_named_with_the_nearest(tmp_path, run):
    rows = [{name.replace("price", "prices"): v for name, v in row.items()} for row in ROWS]
    lines = "".join(json.dumps(row, default=str) + "\n" for row in rows)
    for path in saved(tmp_path / "a.csv", rows), saved(tmp_path / "a.jsonl", lines):
        assert "no column 'price'. Did you mean 'prices'?" in refusal("predict", run, path)
        assert not jagrec("predict", run, path).out
    with pytest.raises(ValueError, match=r"no column 'price'\. Did you mean 'prices'"):
        Predictor.load(run).predict(rows)
    with pytest.raises(ValueError, match=r"row 1: column 'user' is '1\|2', a list"):
        Predictor.load(run).predict([ROWS[0], {**ROWS[0], "user": [1, 2]}])
    with pytest.raises(ValueError, match="row 0: column 'tags' is a generator"):
        Predictor.load(run).predict([{**ROWS[0], "tags": (tag for tag in "ab")}])
    with pytest.raises(TypeError, match=r"For one row, pass \[dict\(row\)\]"):
        Predictor.load(run).predict(ROWS[0])


def test_doubtful_dates_are_not_guessed_at(tmp_path, run):
    rows = [row for row in ROWS if row["when"].month != row["when"].day <= 12]
    path = saved(tmp_path / "a.csv", to_csv(rows, {"when": lambda w: w.strftime("%d/%m/%Y %H:%M")}))
    assert "--date-order" in refusal("predict", run, path)
    expected = Predictor.load(run).predict(rows)
    np.testing.assert_array_equal(predictions(run, path, "--date-order", "dmy"), expected)


def test_a_model_remembers_how_its_files_were_said_to_be_written(tmp_path):
    rows = [
        {"y": i % 2, "price": 1001 + i % 2 * 500, "day": f"2024-0{i % 2 + 1}-03", "new": i % 2 > 0}
        for i in range(40)
    ]
    lines = ["0;1.001;01.03.2024;0\n1;1.501;02.03.2024;1\n"] * 20
    path, run = saved(tmp_path / "a.csv", "".join(["y;price;day;new\n", *lines])), tmp_path / "run"
    flags = ["--decimal", ",", "--date-order", "mdy", "--epochs", 1]
    assert jagrec("train", path, "--out", run, *flags).status == 0
    predictor = Predictor.load(run)
    np.testing.assert_array_equal(predictions(run, path), predictor.predict(rows))
    typed = [{**rows[0], "price": 1001.125}]
    for same in pd.DataFrame(typed, dtype=object), [{**rows[0], "price": "1001,125"}]:
        assert predictor.predict(same) == predictor.predict(typed)
    with pytest.raises(ValueError, match="the decimal mark is not known"):
        predictor.predict([{**rows[0], "price": "1.001"}])


def test_a_column_of_which_the_model_knows_nothing_gets_a_notice(tmp_path, run):
    assert not jagrec("predict", run, saved(tmp_path / "a.csv", ROWS)).err
    rows = [{**row, "user": f"u{row['user']}", "price": None} for row in ROWS]
    path = saved(tmp_path / "a.csv", rows)
    for command in "predict", "evaluate":
        assert "does not know: 'price', 'user'." in jagrec(command, run, path).err
    assert "not .jsonl" in refusal("predict", run, path, "--out", tmp_path / "b.jsonl")


def test_kept_text_stays_text_in_csv_and_is_unchanged_in_parquet(tmp_path, run):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "+x", "-5", "007", 'a,"b"\nc', str(2**70), ""]
    rows = [{**ROWS[0], "item": "1", "=note": note} for note in notes]
    path, keep = saved(tmp_path / "a.csv", rows), ["--keep", "=note,user"]
    header, *written = csv.reader(io.StringIO(jagrec("predict", run, path, *keep).out))
    assert header == ["'=note", "user", "prediction"]
    assert [row[0] for row in written] == [f"'{note}" for note in notes[:4]] + notes[4:]

    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    jagrec("predict", run, tmp_path / "a.parquet", *keep, "--out", tmp_path / "b.parquet")
    kept = parquet.read_table(tmp_path / "b.parquet").to_pydict()
    assert (kept["=note"], kept["user"]) == (notes, [ROWS[0]["user"]] * len(notes))

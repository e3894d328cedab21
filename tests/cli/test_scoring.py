import csv
import gzip
import io
import json
import shutil

import numpy as np
import pytest
from pyarrow import parquet
from sklearn.metrics import log_loss, roc_auc_score

from jagrec.data.reading import streams
from tests.commands import generate, jagrec, refusal


def predictions(*arguments):
    header, *scores = jagrec("predict", *arguments).out.split()
    assert header == "prediction"
    return np.float64(scores)


def test_rows_are_scored_alone_and_in_order_with_or_without_labels(
    tmp_path, finished_run, clicks, monkeypatch
):
    expected, lines = predictions(finished_run / "model", clicks), clicks.read_text().splitlines()
    (tmp_path / "reversed.gz").write_bytes(
        gzip.compress("\n".join(x[2:] for x in lines[::-1]).encode())
    )
    monkeypatch.setattr(streams, "CHUNK_BYTES", 100_000)
    both = predictions(finished_run, tmp_path / "reversed.gz", clicks)
    np.testing.assert_allclose(both, np.r_[expected[::-1], expected], atol=1e-6)


def test_rows_of_unseen_or_missing_values_are_scored(tmp_path, finished_run):
    (tmp_path / "odd").write_text("\t" * 38 + "\n" + "\t".join(["-7"] * 13 + ["deadbeef"] * 26))
    scores = predictions(finished_run, tmp_path / "odd")
    assert len(scores) == 2
    assert ((scores > 0) & (scores < 1)).all()


def test_evaluate_agrees_with_scikit_learn_on_the_predictions(finished_run, clicks):
    rows = list(
        csv.DictReader(io.StringIO(jagrec("predict", finished_run, clicks, "--keep", "label").out))
    )
    labels, scores = ([float(row[name]) for row in rows] for name in ("label", "prediction"))
    result = json.loads(jagrec("evaluate", finished_run, clicks, "--json").out)
    assert result["rows"] == 3000
    assert result["auc"] == pytest.approx(roc_auc_score(labels, scores))
    assert result["log_loss"] == pytest.approx(log_loss(labels, scores))


def test_csv_parquet_and_json_hold_the_same(tmp_path, finished_run, clicks):
    command = ["predict", finished_run, clicks, "--keep", "cat_0"]
    for name in "p.csv", "p.parquet":
        assert json.loads(jagrec(*command, "--out", tmp_path / name, "--json").out)["rows"] == 3000
    columns = parquet.read_table(tmp_path / "p.parquet").to_pydict()
    assert json.loads(jagrec(*command, "--json").out) == columns
    assert columns["cat_0"] == [line.split("\t")[14] for line in clicks.read_text().splitlines()]
    header, *rows = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert header == ["cat_0", "prediction"]
    assert np.float32([score for _, score in rows]).tolist() == columns["prediction"]


def test_a_failed_prediction_leaves_files_as_they_were(tmp_path, finished_run, clicks):
    out, bad = tmp_path / "p.csv", tmp_path / "bad"
    out.write_text("earlier")
    bad.write_text("nonsense")
    assert "bad has no column 'int_0'" in refusal(
        "predict", finished_run, clicks, bad, "--out", out, "--overwrite"
    )
    assert "is an input" in refusal("predict", finished_run, bad, "--out", bad)
    assert "'cat_1'?" in refusal(
        "predict", finished_run, clicks, "--keep", "cat1", "--out", out, "--overwrite"
    )
    assert {path.read_text() for path in tmp_path.iterdir()} == {"earlier", "nonsense"}


def edit(name, change):
    return lambda model: (model / name).write_bytes(change((model / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda model: (model / "tensors.safetensors").unlink(), "is incomplete"),
        (edit("tensors.safetensors", lambda b: b[:-1]), "damaged or cut short"),
        (edit("tensors.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1])), "damaged"),
        (edit("model.json", lambda b: b[:50]), "model.json is damaged"),
        (edit("model.json", lambda b: b.replace(b'dim": 16', b'dim": 8')), "was edited"),
        (edit("model.json", lambda b: b.replace(b'version": ', b'version": 9')), "Upgrade"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(tmp_path, finished_run, clicks, damage, message):
    model = shutil.copytree(finished_run / "model", tmp_path / "model")
    damage(model)
    assert message in refusal("evaluate", model, clicks)


def test_generated_files_follow_their_seed(tmp_path):
    plain, zipped = generate(tmp_path / "a", 50), generate(tmp_path / "a.gz", 50)
    assert len(plain.read_text().splitlines()) == 50
    assert gzip.decompress(zipped.read_bytes()) == plain.read_bytes()
    assert generate(tmp_path / "b", 50, seed=1).read_bytes() != plain.read_bytes()


def test_predictions_do_not_replace_a_part_of_a_run(tmp_path, finished_run, clicks):
    run = shutil.copytree(finished_run, tmp_path / "run")
    for part in "model/model.json", "metrics.json":
        assert "part of a run" in refusal("predict", run, clicks, "--out", run / part)
    assert "cannot be written" in refusal("predict", run, clicks, "--out", clicks / "p.csv")
    assert jagrec("predict", run, clicks, "--out", run / "p.csv.gz").status == 0
    assert gzip.decompress((run / "p.csv.gz").read_bytes()).startswith(b"prediction\n")


def test_criteos_rows_that_have_lost_a_field_are_refused(tmp_path, finished_run, clicks):
    lines = clicks.read_text().splitlines()
    (tmp_path / "shifted").write_text("".join(x.rpartition("\t")[0] + "\n" for x in lines))
    assert "looks like a label" in refusal("predict", finished_run, tmp_path / "shifted")

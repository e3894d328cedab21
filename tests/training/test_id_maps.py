"""`jagrec train --id-map`."""

import csv
import json

import numpy as np
import pytest
from sklearn.metrics import log_loss

from jagrec import FileDataset, Predictor
from tests.commands import finish, jagrec, refusal, start_python
from tests.tables import saved

MAPS = {"mpzch": ["--ttl", 1], "mch": ["--eviction-interval", 4]}


@pytest.fixture(scope="module")
def table():
    """Neighbouring ids beyond float64's integers decide the label."""
    random = np.random.default_rng(0)
    return [
        {"user": 2**62 + user, "tags": f"a{user % 7}|b{tag}", "y": user % 2}
        for user, tag in random.integers([40, 300], size=(1000, 2)).tolist()
    ]


def train(data, run, *flags):
    result = jagrec("train", data, "--out", run, "--table-rows", 110, "--json", *flags)
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize("id_map", MAPS)
def test_the_saved_model_has_the_maps_and_the_run_their_counters(tmp_path, table, id_map):
    data, run = saved(tmp_path / "a.csv", table), tmp_path / "run"
    metrics = train(data, run, "--id-map", id_map, *MAPS[id_map], "--epochs", 2, "--model", "dlrm")
    scores = Predictor.load(run).predict([*table[900:], {"user": "new", "tags": ""}])
    found = log_loss([row["y"] for row in table[900:]], scores[:-1])
    assert found == pytest.approx(metrics["log_loss"], abs=1e-5)
    assert metrics["history"][0]["log_loss"] < 0.1  # Steps with no signal have killed no unit.

    tags, user = metrics["id_maps"]["tags"], metrics["id_maps"]["user"]
    assert (user["queries"], user["inserts"]) == (round(900 * metrics["best_epoch"]), 40)
    assert tags["evictions"] > 0
    assert f"<td>{tags['evictions']:,}</td>" in (run / "report.html").read_text()
    logged = list(csv.DictReader((run / "id_maps.csv").read_text().splitlines()))
    assert [int(line["hits"]) for line in logged if line["table"] == "tags"] == [
        record["id_maps"]["tags"]["hits"] for record in metrics["history"]
    ]


@pytest.mark.slow
def test_a_run_resumes_on_two_ranks_as_one_process_goes_on(tmp_path, table):
    data, flags = saved(tmp_path / "a.csv", table), ["--id-map", "mch", *MAPS["mch"]]
    expected = train(data, tmp_path / "one", *flags, "--epochs", 2, "--patience", 0)
    train(data, tmp_path / "two", *flags, "--epochs", 1, "--patience", 0)
    resume = ["train", "--out", tmp_path / "two", "--resume", "--epochs", 2, "--nproc", 2, "--json"]
    result = finish(start_python("from jagrec.cli import main; main()", *resume))
    assert json.loads(result.out)["id_maps"] == expected["id_maps"], result.err
    scores = [Predictor.load(tmp_path / run).predict(table) for run in ("one", "two")]
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_a_dataset_keeps_the_raw_ids(tmp_path, table):
    dataset = FileDataset(
        saved(tmp_path / "a.csv", table), 50, shuffle=False, id_map="mpzch", label="y"
    )
    found = next(iter(dataset)).sparse_features["user"].values()
    assert found.tolist() == [row["user"] for row in table[:50]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ttl", 3], "--ttl is for --id-map mpzch"),
        (["--id-map", "mpzch", "--eviction-interval", 3], "is for --id-map mch"),
        (["--id-map", "mch", "--min-count", 3], "no vocabulary"),
        (["--id-map", "mch", "--multi-hot", 3], "needs --id-map vocabulary or hash"),
    ],
)
def test_settings_with_no_effect_are_refused(tmp_path, table, flags, message):
    assert message in refusal(
        "train", saved(tmp_path / "a.csv", table), "--out", tmp_path / "r", *flags
    )

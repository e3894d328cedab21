"""`train` on other tables than Criteo's."""

import json
import re

import numpy as np
import pytest
from sklearn import metrics as sk

from jagrec import Predictor
from tests.commands import jagrec, snapshot
from tests.tables import clicks_table, saved, to_csv


def train(tmp_path, data, *flags):
    path = saved(tmp_path / "data.csv", data) if isinstance(data, list | str | bytes) else data
    result = jagrec("train", path, "--out", tmp_path / "run", "--overwrite", "--json", *flags)
    assert result.status == 0, result.err
    return json.loads(result.out)


def table_of(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "threshold", "split", "logistic_regression"),
    [
        pytest.param("ml-latest-small", 4, "random", 0.794, marks=pytest.mark.slow),
        ("ml-latest-small", 4, "time", 0.679),
        ("movietweetings", 8, "time", 0.768),
    ],
)
def test_defaults_beat_logistic_regression_on_ratings(
    tmp_path, real_data, data, threshold, split, logistic_regression
):
    flags = ["--threshold", threshold, "--split", split, "--valid-fraction", 0.2]
    assert train(tmp_path, real_data / data, *flags)["auc"] > logistic_regression


def test_avazu_needs_only_its_label(tmp_path, real_data):
    assert train(tmp_path, real_data / "avazu/train.csv", "--label", "click")["auc"] > 0.68
    columns = json.loads((tmp_path / "run/model/model.json").read_text())["features"]["schema"]
    others = {c["name"]: c["kind"] for c in columns["columns"] if c["kind"] != "categorical"}
    assert others == {"click": "label", "id": "ignored", "hour": "ignored"}


def test_a_spreadsheets_copy_gives_the_same_model(tmp_path):
    table = clicks_table()
    train(tmp_path, table, "--epochs", 1)
    expected = (tmp_path / "run/model/tensors.safetensors").read_bytes()
    table = [{name.title(): value for name, value in reversed(row.items())} for row in table]
    spell = {"Price": lambda price: str(price).replace(".", ","), "User": "{},0".format}
    train(
        tmp_path, ("Report\n" + to_csv(table, spell, delimiter=";")).encode("utf-16"), "--epochs", 1
    )
    assert (tmp_path / "run/model/tensors.safetensors").read_bytes() == expected


@pytest.mark.parametrize("kind", ["numbers", "ids", "lists"])
def test_a_table_with_one_kind_of_column_is_learned(tmp_path, kind):
    a, b = np.random.default_rng(0).integers(12, size=(2, 3000))
    columns, labels = {
        "numbers": ({"a": a / 2, "b": b / 2}, (a > 5) ^ (b > 5)),
        "ids": ({"a": a, "b": b}, a % 2 ^ b % 2),
        "lists": ({"a": [f"{x}|{y}" for x, y in zip(a, b, strict=True)]}, (a < 2) | (b < 2)),
    }[kind]
    assert train(tmp_path, table_of(**columns, y=labels), "--epochs", 3)["auc"] > 0.97


def test_a_blank_line_is_a_row_where_there_is_one_column(tmp_path):
    train(tmp_path, table_of(a=["x", "z"] * 20, y=[0, 1] * 20), "--epochs", 1)
    result = jagrec("predict", tmp_path / "run", saved(tmp_path / "a.csv", "a\nx\n\nz\n\n"))
    assert len(result.out.split()) == 4


def test_regression_predicts_in_the_labels_unit(tmp_path):
    random = np.random.default_rng(0)
    shop, area = random.integers(10, size=2000), random.uniform(20, 200, 2000)
    rent = 5e5 + 1000 * area + 30_000 * (shop % 3) + random.normal(0, 5000, 2000)
    table = table_of(shop=shop, area=area, rent=rent)
    flags = ["--label", "rent", "--task", "regression", "--epochs", 3, "--no-refit"]
    metrics = train(tmp_path, table, *flags)
    found = Predictor.load(tmp_path / "run").predict(table[1800:])
    assert metrics["r2"] == pytest.approx(sk.r2_score(rent[1800:], found), abs=1e-4)
    assert metrics["mae"] == pytest.approx(sk.mean_absolute_error(rent[1800:], found), rel=1e-3)
    assert metrics["rmse"] < 8000
    assert "RMSE" in jagrec("evaluate", tmp_path / "run", tmp_path / "data.csv").out


def test_weights_count_in_the_loss_and_in_the_metrics(tmp_path):
    random = np.random.default_rng(0)
    group, labels = random.integers(2, size=(2, 4000))
    weights = np.where(group & labels, 900, 100)  # So the weighted rates are 0.5 and 0.9.
    table = table_of(group=group, y=labels, w=weights)
    metrics = train(tmp_path, table, "--weight", "w", "--epochs", 2, "--no-refit")
    found = Predictor.load(tmp_path / "run").predict([{"group": g} for g in group[3600:]])
    np.testing.assert_allclose(found, np.where(group[3600:], 0.9, 0.5), atol=0.06)
    for name, measure in ("auc", sk.roc_auc_score), ("log_loss", sk.log_loss):
        expected = measure(labels[3600:], found, sample_weight=weights[3600:])
        assert metrics[name] == pytest.approx(expected, abs=1e-5)
    result = jagrec("evaluate", tmp_path / "run", saved(tmp_path / "b.csv", table[3600:]), "--json")
    assert json.loads(result.out)["log_loss"] == pytest.approx(metrics["log_loss"], abs=1e-5)
    unweighted = saved(tmp_path / "c.csv", table_of(group=group, y=labels))
    assert "all rows count the same" in jagrec("evaluate", tmp_path / "run", unweighted).err


@pytest.mark.parametrize(
    "flags", [["--multi-hot", "2,1,3"], ["--id-map", "hash", "--table-rows", 99]]
)
def test_prediction_repeats_the_expansion_or_hashing_of_training(tmp_path, flags):
    table = clicks_table()
    metrics = train(tmp_path, table, "--epochs", 1, "--split", "tail", "--no-refit", *flags)
    result = jagrec("evaluate", tmp_path / "run", saved(tmp_path / "b.csv", table[180:]), "--json")
    assert json.loads(result.out)["log_loss"] == pytest.approx(metrics["log_loss"], abs=1e-6)


def test_any_column_name_trains_and_stays_text_in_the_report(tmp_path):
    names = ["<script>x</script>", "a.b", "a_b", "type", "items", "training", "$x^$", "名前"]
    rows = table_of(**dict.fromkeys(names, ["<b>", "z"] * 20), y=[0, 1] * 20)
    metrics = train(tmp_path, to_csv(rows) + "<i>," * 8 + "<u>\n", "--skip-bad-rows", "--epochs", 1)
    report = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert metrics["skipped_rows"] == 1
    assert "&lt;script&gt;x" in report
    assert "line 42: column &#39;y&#39; is &#39;&lt;u&gt;" in report
    assert not re.search("<script|<b>|<i>|<u>", report)
    model = snapshot(tmp_path / "run/model")
    jagrec("train", "--config", tmp_path / "run/config.yaml", "--out", tmp_path / "again")
    assert snapshot(tmp_path / "again/model") == model

"""The default ranking model, several labels, and what a run says about its model."""

import json
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from sklearn.preprocessing import OneHotEncoder

import jagrec
from jagrec.models.cross_stats.encoder import Encoder
from jagrec.tasks.ranking.samples import Sampling
from jagrec.tasks.ranking.statistics import Statistics
from tests import commands, shops
from tests.tables import prepared, saved


def named(values):
    return [f"v{value}" for value in values]


def draw(random, logits):
    return (random.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(int)


@pytest.mark.parametrize("seed", range(3))
def test_a_training_rows_statistics_are_those_of_the_other_rows_in_its_cells(tmp_path, seed):
    random = np.random.default_rng(seed)
    rows = [
        {"a": f"a{a}", "b": f"b{b}", "c": f"c{c}", "y": y, "z": None if z < 0 else z, "w": w + 1}
        for (a, b, c, y, w), z in zip(
            random.integers([3, 9, 150, 2, 3], size=(500, 5)).tolist(),
            random.normal(1, 1, 500),
            strict=True,
        )
    ]
    data = prepared(saved(tmp_path / "a.csv", rows), label=["y", "z"], weight="w", split="tail")
    sampling = Sampling(data, refit=True, multi_hot=None)
    statistics = Statistics.first(sampling, has_ids=True, crosses=6, refit=True)
    encoder, samples = Encoder(statistics.fitted), sampling.of("train", np.arange(450))
    slots = statistics.slots(encoder, samples.batch)
    found = torch.cat(encoder.statistics(slots, statistics.own(samples)), 2).numpy()
    labels = np.array([[row["y"], row["z"]] for row in rows[:450]], float)
    labels = (labels - np.nanmean(labels, axis=0)) / np.nanstd(labels, axis=0)
    weights = np.array([row["w"] for row in rows[:450]])
    weights = ~np.isnan(labels) * (weights / weights.mean())[:, None]
    terms = np.hstack([weights, weights * np.nan_to_num(labels)])
    assert encoder.num_groups > 3
    assert (slots > 0).float().mean() > 0.99
    for group in range(encoder.num_groups):
        columns = encoder.groups[:, group][encoder.multipliers[:-1, group] > 0].tolist()
        cells, sums = (
            [tuple(row["abc"[i]] for i in columns) for row in rows[:450]],
            defaultdict(float),
        )
        for cell, term in zip(cells, terms, strict=True):
            sums[cell] = sums[cell] + term
        expected = (np.array([sums[cell] for cell in cells]) - terms) * (
            slots[:, [group]] > 0
        ).numpy()
        np.testing.assert_allclose(found[:, group], expected, atol=1e-3)


@pytest.fixture(scope="module")
def crossed():
    """Only a cross of three columns and a bump in a whole number say anything."""
    random = np.random.default_rng(0)
    ids, level = random.integers(6, size=(5, 5000)), random.integers(400, size=5000)
    logits = random.normal(0, 2, (6, 6, 6))[*ids[:3]] + 2 * (abs(level - 200) < 60)
    columns = {name: named(values) for name, values in zip("abcde", ids, strict=True)}
    table = pa.table(columns | {"c9": level, "y": draw(random, logits)})
    return table, logits, jagrec.train(table, epochs=4, refit=False, valid_fraction=0.2)


def test_it_finds_a_cross_and_reads_whole_numbers_as_quantities_too(crossed):
    table, logits, run = crossed
    assert run.metrics["auc"] > roc_auc_score(table["y"][4000:], logits[4000:]) - 0.04
    importance = run.metrics["importance"]
    assert set(list(importance)[-2:]) == {"d", "e"}
    assert importance["c9"]["auc"] > 0.02 > 2 * abs(importance["d"]["auc"])
    unseen = run.predictor.predict(
        [table.slice(0, 1).to_pylist()[0] | {"c9": v} for v in (200.5, 9.5, "?")]
    )
    assert unseen[0] > unseen[1]
    assert run.metrics["findings"] == []


def test_intervals_and_slices_agree_with_scikit_learn(crossed):
    table, _, run = crossed
    labels, scores = table["y"].to_numpy()[4000:], run.predictor.predict(table[4000:])
    draws = np.random.default_rng(0).integers(1000, size=(200, 1000))
    for name, measure in ("auc", roc_auc_score), ("log_loss", log_loss):
        expected = np.percentile([measure(labels[d], scores[d]) for d in draws], [2.5, 97.5])
        np.testing.assert_allclose(
            run.metrics["intervals"][name], expected, atol=np.ptp(expected) / 5
        )
        assert run.metrics["over_time"]["2 of 5"][name] == pytest.approx(
            measure(labels[200:400], scores[200:400]), rel=1e-5
        )
    report = (run.path / "report.html").read_text()
    assert all(title in report for title in ("Importance", "Over time", "logistic regression"))


def test_the_baseline_is_scikit_learns_logistic_regression_and_a_tie_is_said():
    random = np.random.default_rng(0)
    ids = np.column_stack([random.integers(count, size=3000) for count in (5, 60, 90)])
    ids[2800::2, 0] = 99
    labels = draw(random, random.normal(size=100)[ids].sum(axis=1))
    table = pa.table(
        {name: named(one) for name, one in zip("abc", ids.T, strict=True)} | {"y": labels}
    )
    run = jagrec.train(table, epochs=1, refit=False, split="tail")
    inputs = OneHotEncoder(handle_unknown="ignore").fit(ids[:2700]).transform(ids)
    fits = [LogisticRegression(C=c).fit(inputs[:2700], labels[:2700]) for c in (1, 0.1)]
    best = min(log_loss(labels[2700:], fit.predict_proba(inputs[2700:])) for fit in fits)
    assert run.metrics["baselines"]["logistic_regression"]["log_loss"] == pytest.approx(
        best, abs=3e-3
    )
    assert any("than logistic regression" in line for line in run.metrics["findings"])
    new = run.metrics["by_novelty"]["a new"]
    expected = roc_auc_score(labels[2800::2], run.predictor.predict(table[2800:])[::2])
    assert (new["share"], new["auc"]) == pytest.approx((1 / 3, expected))


@pytest.mark.parametrize(
    ("kind", "finding"),
    [
        ("noise", "than always predicting its mean"),
        ("leak", "Possible leak: 'y' is predicted almost perfectly, mostly from"),
        ("label", "Drift: the mean of 'y'"),
        ("number", "other values of 'x'"),
        ("rare", "validation rows have the rarer class"),
    ],
)
def test_what_looks_wrong_is_said(kind, finding):
    random, is_late = np.random.default_rng(0), np.arange(2000) >= 1800
    x, z = random.normal(size=(2, 2000))
    chances = {"leak": x + z > 0, "label": 0.3 + 0.4 * is_late, "rare": 0.03}.get(kind, 0.5)
    columns = {
        "x": x + 3 * is_late * (kind == "number"),
        "z": z,
        "y": random.random(2000) < chances,
    }
    run = jagrec.train(pa.table(columns), epochs=1)
    assert finding in run.summary["Looks wrong"]


@pytest.mark.parametrize("is_weighted", [False, True])
def test_probabilities_of_a_rare_label_are_calibrated(is_weighted):
    """With weights, the negatives are sampled and weighted up."""
    random = np.random.default_rng(1)
    count = 150_000 if is_weighted else 20_000
    ids, x = random.integers(50, size=count), random.normal(size=count)
    logits = random.normal(0, 0.7, 50)[ids] + x - 5
    labels = draw(random, logits)
    table = pa.table({"a": named(ids), "x": x, "y": labels})
    settings = {"epochs": 3}
    if is_weighted:
        kept = table.append_column("w", [np.where(labels, 1, 20)]).filter(
            (random.random(count) < 0.05) | (labels > 0)
        )
        settings["weight"] = "w"
    found = jagrec.train(kept if is_weighted else table, **settings).predictor.predict(
        table[:20_000]
    )
    truth = 1 / (1 + np.exp(-logits[:20_000]))
    assert found.mean() / labels.mean() == pytest.approx(1, abs=0.08)
    for part in np.array_split(found.argsort(), 2):
        assert found[part].mean() / truth[part].mean() == pytest.approx(1, abs=0.3)


def test_several_labels_may_be_mixed_and_missing(tmp_path):
    log = shops.without(shops.visits(1500, shops.items(20)), "basket")
    for number, row in enumerate(log):
        row["answer"] = "NA" if number % 4 == 0 else ["pass", "buy"][row["clicked"]]
    data, run = saved(tmp_path / "log.csv", log), tmp_path / "run"
    flags = ["--label", "spend", "--label", "answer", "--ignore", "clicked", "--positive", "buy"]
    result = commands.jagrec(
        "train", data, *flags, "--epochs", 3, "--no-refit", "--out", run, "--json"
    )
    metrics, held = json.loads(result.out), log[1350:]
    header, *lines = commands.jagrec("predict", run, data).out.split()
    assert header == "prediction_spend,prediction_answer"
    scores = np.array([line.split(",") for line in lines[1350:]], float)
    spends = np.array([row["spend"] for row in held], float)
    has_spend, has_answer = ~np.isnan(spends), np.arange(1350, 1500) % 4 > 0
    assert metrics["spend/r2"] == pytest.approx(
        r2_score(spends[has_spend], scores[has_spend, 0]), abs=1e-4
    )
    auc = roc_auc_score(
        np.array([row["clicked"] for row in held])[has_answer], scores[has_answer, 1]
    )
    assert metrics["answer/auc"] == pytest.approx(auc)
    assert min(metrics["spend/r2"], auc) > 0.8
    assert json.loads(commands.jagrec("evaluate", run, data, "--json").out)["rows"] == 1500
    assert "predicts one label" in commands.refusal(
        "train", data, *flags, "--model", "dlrm", "--out", tmp_path / "b"
    )


def test_a_label_of_many_numbers_is_a_regression_and_a_stray_one_a_mistake(tmp_path):
    rows = [{"a": f"a{n % 3}", "y": n % 2} for n in range(100)]
    stars = prepared(saved(tmp_path / "a.csv", [row | {"y": n % 5} for n, row in enumerate(rows)]))
    assert stars.settings.task == "regression"
    with pytest.raises(ValueError, match="line 102: column 'y' is '2'"):
        prepared(saved(tmp_path / "b.csv", [*rows, {"a": "a1", "y": 2}]))


@pytest.mark.parametrize("columns", [["x"], ["tags"], ["when"], ["a"]])
def test_one_column_of_any_kind_trains_and_exports(tmp_path, columns):
    rows = [
        {
            "x": n / 7,
            "tags": ["t", f"t{n % 3}"],
            "when": f"2024-01-{n % 28 + 1:02d}",
            "a": f"a{n % 3}",
        }
        for n in range(60)
    ]
    table = pa.Table.from_pylist(rows).select(columns).append_column("y", [np.arange(60) % 3 == 0])
    run = jagrec.train(table, epochs=1)
    assert run.export(tmp_path / "out", format="torchscript")["largest_difference"] < 1e-5
    assert run.predictor.predict(table[:0]).shape == (0,)


def test_the_encoders_kernels_equal_its_operators(crossed, monkeypatch):
    model = crossed[2].predictor._model
    batch = model.batcher.batch(model._row_encoder.encode(crossed[0][3900:4100]))
    dense, encoder = batch.dense_features, model.network.encoder
    ids = (
        batch.sparse_features.values().view(-1, 200).t().long() - (torch.rand(200, 1) < 0.2).long()
    )
    found = [encoder(dense, ids, own) for own in (None, torch.ones(200, 2))]
    monkeypatch.setattr("jagrec.models.cross_stats.encoder._takes_kernels", lambda *_: False)
    torch.testing.assert_close(
        found, [encoder(dense, ids, own) for own in (None, torch.ones(200, 2))]
    )

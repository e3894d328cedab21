"""Earlier events as features, and all other kinds of input, from training to each export."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score

import jagrec
from jagrec.data.batching import Batcher
from tests import commands, shops
from tests.tables import as_text, prepared, saved

ITEMS = shops.items()
LOG = shops.visits(600, ITEMS)
ROLES = {"user": "user", "item": "item", "time": "when", "label": "clicked"}


def event_inputs(features, arrays, rows):
    """The dense inputs, and the lists' items by their text."""
    batch = Batcher(features).batch(arrays, rows)
    vocabulary = features.vocabularies[features.history.item]
    names = [None, *vocabulary.values.to_list()]
    lists = [
        [[names[row] for row in bag] for bag in batch.sparse_features[key].to_dense()]
        for key in ("liked_items", "other_items")
    ]
    return batch.dense_features[:, features.dense.width :].numpy(), lists


@pytest.mark.parametrize("seed", range(3))
def test_later_events_never_change_an_earlier_rows_features(tmp_path, seed):
    """Rows 200 and 201 share a minute. Labels are only permuted, since their scale is fitted."""
    random, changed = np.random.default_rng(seed), [dict(row) for row in LOG]
    for name in "user", "item", "clicked":
        for row, other in zip(changed[201:540], random.permutation(LOG[201:540]), strict=True):
            row[name] = other[name]
    found = []
    for name, log in ("a", LOG), ("b", changed):
        data = prepared(saved(tmp_path / name, log), ignore=["basket", "spend"], **ROLES)
        found.append(
            [
                event_inputs(data.features, data.parts["train"], rows)
                for rows in np.split(np.arange(540), [201])
            ]
        )
    (earlier, later), (same, different) = found
    np.testing.assert_allclose(earlier[0], same[0], atol=1e-6)
    assert earlier[1] == same[1]
    assert earlier[0].std(axis=0).all()
    assert not np.allclose(later[0], different[0], atol=0.1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    side = saved(folder / "items.csv", shops.without(ITEMS[:55], "appeal"))
    settings = ROLES | {"label": ["spend", "clicked"], "join": f"{side}:item", "history": "basket"}
    settings |= {"text": "about", "vector": "shape", "epochs": 2, "refit": False}
    log = saved(folder / "log.csv", LOG)
    return jagrec.train(log, out=folder / "run", **settings), prepared(
        log, **shops.without([settings], "epochs", "refit")[0]
    )


def test_scoring_computes_what_training_did_for_any_batch(run):
    run, data = run
    model, rows = run.predictor._model, shops.without(LOG, "clicked", "spend")
    for part, raw in ("train", rows[:540]), ("valid", rows[540:]):
        trained = Batcher(data.features).batch(data.parts[part], np.arange(len(raw)))
        scored = model.batcher.batch(model._row_encoder.encode(raw))
        torch.testing.assert_close(scored.dense_features, trained.dense_features)
        assert scored.sparse_features.values().equal(trained.sparse_features.values())
    together = run.predictor.predict(rows[530:])
    alone = np.concatenate([run.predictor.predict([row]) for row in rows[530:]])
    np.testing.assert_allclose(alone, together, rtol=1e-5)
    auc = roc_auc_score([row["clicked"] for row in LOG[540:]], together[10:, 1])
    assert run.metrics["clicked/auc"] == pytest.approx(auc)


def test_fresh_events_count_once_and_only_for_later_rows(run, tmp_path):
    run, later = run[0], saved(tmp_path / "later.csv", LOG[540:])
    fresh = run.predictor.evaluate(later, events=later)
    assert fresh["loss"] == pytest.approx(run.metrics["with_fresh_events"]["loss"], rel=1e-5)
    assert fresh["loss"] != pytest.approx(run.metrics["loss"], rel=1e-5)
    everything = saved(tmp_path / "all.csv", LOG)
    again = commands.jagrec("evaluate", run.path, later, "--events", everything, "--json")
    assert json.loads(again.out)["loss"] == pytest.approx(fresh["loss"], rel=1e-5)
    unlabelled = pa.Table.from_pylist(shops.without(LOG[560:], "clicked", "spend"))
    found, before = (
        run.predictor.predict(LOG[540:], events=unlabelled),
        run.predictor.predict(LOG[540:]),
    )
    np.testing.assert_allclose(found[:22], before[:22], rtol=1e-6)
    assert (found[22:] != before[22:]).any()


@pytest.mark.parametrize(
    "forms",
    [
        ["torchscript"],
        pytest.param(["onnx"], marks=pytest.mark.slow),
        pytest.param(["pt2"], marks=pytest.mark.slow),
    ],
)
def test_every_export_and_its_recipe_give_the_same_with_no_jagrec(run, tmp_path, forms):
    run = run[0]
    rows = [{name: as_text(value) for name, value in row.items()} for row in LOG[::23]]
    rows += [rows[-1] | {"when": ""}, rows[-1] | {"user": "new", "item": "new", "basket": ""}]
    for form in forms:
        run.export(tmp_path / form, format=form)
    if forms == ["torchscript"]:
        run.export(tmp_path / "torchscript", format="torchscript", overwrite=True)
    jobs = {"folders": [str(tmp_path / form) for form in forms], "batches": [rows[:1], rows[1:]]}
    script = Path(__file__).parents[1] / "serving/outside.py"
    command = [sys.executable, "-P", script, saved(tmp_path / "jobs", json.dumps(jobs))]
    served = subprocess.run(command, capture_output=True, text=True, check=False)
    assert served.returncode == 0, served.stderr
    for found in json.loads(served.stdout):
        np.testing.assert_allclose(found["predictions"], run.predictor.predict(rows), rtol=1e-4)
        assert found["refused"] == 4


def test_a_quantized_model_keeps_its_events_and_side_table(run, tmp_path):
    run[0].export(tmp_path / "small", dtype="int8")
    found = jagrec.Predictor.load(tmp_path / "small").predict(LOG[500:])
    np.testing.assert_allclose(found, run[0].predictor.predict(LOG[500:]), rtol=0.01)


def test_with_no_time_rows_are_events_in_order_and_none_sees_its_own_label():
    random = np.random.default_rng(0)
    columns = {
        name: random.integers(count, size=1500)
        for name, count in [("user", 300), ("item", 300), ("y", 2)]
    }
    run = jagrec.train(pa.table(columns), user="user", item="item", label="y", epochs=3)
    assert run.metrics["history"][-1]["train_loss"] > 0.6
    assert abs(run.metrics["with_fresh_events"]["auc"] - 0.5) < 0.15


def test_a_candidate_is_compared_with_its_history():
    """It is clicked if its group is among those of the history, whose items are other ones."""
    random = np.random.default_rng(0)
    items, lists = random.integers(20, size=6000), random.integers(20, 60, size=(6000, 2))
    labels = (lists % 5 == items[:, None] % 5).any(axis=1)
    table = pa.table({"item": [f"i{i}" for i in items], "seen": lists.tolist(), "y": labels})
    run = jagrec.train(table, label="y", item="item", history="seen", epochs=4)
    assert run.metrics["auc"] > 0.9 > 0.65 > run.metrics["baselines"]["logistic_regression"]["auc"]


@pytest.mark.slow
def test_two_ranks_train_like_one_process(tmp_path):
    log = saved(tmp_path / "log.csv", LOG)
    settings = ROLES | {"label": ["spend", "clicked"], "history": "basket", "epochs": 1}
    one, two = (jagrec.train(log, nproc=n, sharding="row_wise", **settings) for n in (1, 2))
    np.testing.assert_allclose(two.predictor.predict(LOG), one.predictor.predict(LOG), rtol=2e-3)


@pytest.mark.parametrize("settings", [{"model": "dlrm"}, {"id_map": "mpzch", "table_rows": 200}])
def test_other_models_and_id_maps_take_events_too(tmp_path, settings):
    run = jagrec.train(saved(tmp_path / "a.csv", LOG), epochs=1, refit=False, **ROLES, **settings)
    auc = roc_auc_score([row["clicked"] for row in LOG[540:]], run.predictor.predict(LOG[540:]))
    assert run.metrics["auc"] == pytest.approx(auc)

"""After the model is chosen, it learns the held-out rows."""

import json

import numpy as np
import pytest
from sklearn.metrics import log_loss

from jagrec import Predictor
from tests.commands import jagrec
from tests.tables import saved

ASKED = [{"item": item, "tags": tags, "ts": 1_700_100_000} for item, tags in [
    ("hit", ["old"]), ("flop", ["old"]), ("i1", ["fresh"]), ("i1", ["stale"]),
]]  # fmt: skip


def log_with_newcomers():
    """Two items and two tags occur only in the last 100 of 1,000 rows."""
    random, table = np.random.default_rng(0), []
    for row in range(1000):
        item, tag = int(random.integers(10)), str(random.choice(["old", "older"]))
        chance, item = 0.2 + 0.6 * (item % 2), f"i{item}"
        if row >= 900:
            item, tag, chance = [
                ("hit", tag, 1), ("flop", tag, 0), (item, "fresh", 1), (item, "stale", 0)
            ][row % 4]  # fmt: skip
        clicked = int(random.random() < chance)
        table.append(
            {"item": item, "tags": [tag, "x"], "ts": 1_700_000_000 + 60 * row, "y": clicked}
        )
    return table


TABLE = log_with_newcomers()


def train(folder, data, *flags):
    result = jagrec("train", data, "--out", folder, "--epochs", 2, "--json", *flags)
    assert result.status == 0, result.err
    return json.loads(result.out), Predictor.load(folder)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("data") / "log.csv", TABLE[::-1])


@pytest.mark.parametrize(
    ("id_map", "model"), [("vocabulary", "cross_stats"), ("hash", "cross_stats"), ("mpzch", "dlrm")]
)
def test_the_newest_ids_are_learnt_and_the_metrics_are_those_from_before(
    tmp_path, log, id_map, model
):
    flags = ["--id-map", id_map, "--table-rows", 1000, "--model", model]
    metrics, model = train(tmp_path / "a", log, *flags)
    hit, flop, fresh, stale = model.predict(ASKED)
    assert min(hit - flop, 3 * (fresh - stale)) > 0.1

    unfitted, before = train(tmp_path / "b", log, *flags, "--no-refit")
    assert (metrics["refit_rows"], unfitted["refit_rows"]) == (100, 0)
    expected = log_loss([row["y"] for row in TABLE[900:]], before.predict(TABLE[900:]))
    assert metrics["log_loss"] == unfitted["log_loss"] == pytest.approx(expected, abs=1e-5)


def test_files_to_validate_on_are_learnt_only_on_request(tmp_path):
    data, valid = saved(tmp_path / "a.csv", TABLE[:900]), saved(tmp_path / "b.csv", TABLE[900:])
    metrics, _ = train(tmp_path / "a", data, "--valid", valid)
    again = json.loads(jagrec("evaluate", tmp_path / "a", valid, "--json").out)
    assert again["log_loss"] == pytest.approx(metrics["log_loss"], abs=1e-5)
    hit, flop = train(tmp_path / "b", data, "--valid", valid, "--refit")[1].predict(ASKED[:2])
    assert hit - flop > 0.1


def test_more_epochs_go_on_from_the_model_that_had_not_seen_the_held_out_rows(tmp_path, log):
    train(tmp_path / "a", log, "--epochs", 1)
    (resumed, model), (unbroken, expected) = (
        train(tmp_path / "a", log, "--resume"),
        train(tmp_path / "b", log),
    )
    assert resumed["log_loss"] == unbroken["log_loss"]
    np.testing.assert_array_equal(model.predict(TABLE), expected.predict(TABLE))


def test_with_no_ids_the_dense_layers_learn_the_held_out_rows(tmp_path):
    table = [{"x": i % 7 / 3, "y": int(i >= 700 or i % 2)} for i in range(1000)]
    data, flags = saved(tmp_path / "a.csv", table), ["--split", "tail", "--valid-fraction", 0.3]
    after, before = (
        train(tmp_path / name, data, *flags, f"--{name}")[1].predict(table).mean()
        for name in ("refit", "no-refit")
    )
    assert after > before + 0.01

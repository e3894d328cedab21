"""Which rows are held out by default, and what is said about the rows."""

import datetime

import numpy as np
import pytest

from jagrec.data.preparing.newcomers import features_for_refit, rows_for_refit
from tests.tables import clicks_table, prepared, saved

TABLE = [{**row, "n": i + 1} for i, row in enumerate(clicks_table())]


def held_out(tmp_path, table, **settings):
    data = prepared(saved(tmp_path / "a.csv", table), weight="n", **settings)
    return set(data.parts["valid"]["weights"].astype(int).tolist()), data


def latest(table, column):
    dated = sorted((row for row in table if row[column]), key=lambda row: row[column])
    return {row["n"] for row in dated[-20:]}


@pytest.mark.parametrize("order", ["n", "user", "clicked", "when"])
def test_with_a_time_column_the_latest_rows_are_held_out(tmp_path, order):
    rows, data = held_out(tmp_path, sorted(TABLE, key=lambda row: row[order], reverse=True))
    assert (rows, data.settings.split) == (latest(TABLE, "when"), "time")


def test_a_few_rows_with_no_time_train_and_the_settled_settings_give_the_same_data(tmp_path):
    table = [row | {"when": None} if row["n"] % 40 == 0 else row for row in TABLE]
    rows, data = held_out(tmp_path, table)
    assert rows == latest(table, "when")
    assert held_out(tmp_path, table, split=data.settings.split)[0] == rows


def test_a_time_that_many_rows_lack_does_not_split_them(tmp_path):
    table = [row if row["clicked"] else row | {"when": None} for row in TABLE]
    assert held_out(tmp_path, table)[0] == set(range(181, 201))


def test_of_several_times_the_named_the_sorted_or_else_the_finest_one_splits(tmp_path):
    start = datetime.date(2020, 1, 1)
    table = [row | {"day": start + datetime.timedelta(row["n"] * 73 % 200 // 2)} for row in TABLE]
    assert latest(table, "day") != latest(table, "when")
    rows, data = held_out(tmp_path, table)
    assert rows == latest(table, "when")
    assert "the latest rows by 'when' are held out" in data.metadata["notices"][-1]
    assert held_out(tmp_path, table, time="day")[0] == latest(table, "day")
    assert held_out(tmp_path, sorted(table, key=lambda row: row["day"]))[0] == latest(table, "day")


def test_held_out_values_get_rows_after_the_known_ones_while_there_is_room(tmp_path):
    late = ["b"] * 5 + ["c"] * 9 + ["rare", "once"] + ["k0"] * 4
    values = ["rare", *(f"k{i % 4}" for i in range(179)), *late]
    path = saved(tmp_path / "a.csv", [{"id": v, "y": i % 2} for i, v in enumerate(values)])
    for table_rows, newcomers in (None, ["c", "b", "rare"]), (7, ["c", "b"]):
        data = prepared(path, split="tail", min_count=2, table_rows=table_rows)
        known = data.features.vocabularies[0].values.to_arrow().to_pylist()
        (vocabulary,) = features_for_refit(data.features, data.parts["valid"]).vocabularies
        names = [None, *vocabulary.values.to_arrow().to_pylist()]
        assert names == [None, *known, *newcomers]
        for rows, own in (data.parts["valid"], known), (rows_for_refit(data.parts["valid"]), names):
            assert [names[i] for i in rows["ids"][:, 0]] == [v if v in own else None for v in late]


def test_a_newcomers_popularity_is_that_of_a_known_value_with_its_count(tmp_path):
    values = [f"k{i}" for i in range(150) for _ in range(2 + i % 5)] + ["new"] * 6
    table = [{"a": v, "b": v, "y": i % 2} for i, v in enumerate(values)]
    data = prepared(saved(tmp_path / "a.csv", table), split="tail", valid_fraction=0.01)
    features = features_for_refit(data.features, data.parts["valid"])
    names = [None, *features.vocabularies[1].values.to_arrow().to_pylist()]
    ids = np.array([[names.index(value)] * 2 for value in ("new", "k4", "k0")], np.int32)
    new, as_frequent, rarer = features.dense.of(np.empty((3, 0), np.float32), ids).tolist()
    assert new == as_frequent > rarer


GIVEAWAYS = {
    "a copy": lambda row: row["clicked"],
    "a word": lambda row: f"{'seen' if row['clicked'] else 'missed'}-{row['n'] % 2}",
    "an amount": lambda row: row["clicked"] * (row["n"] + 0.5),
    "a gap": lambda row: row["n"] % 9 + 0.5 if row["clicked"] else None,
    "a later time": lambda row: row["when"] if row["clicked"] else None,
    "a tag": lambda row: [*row["tags"], "x", *["bought"] * row["clicked"]],
}


@pytest.mark.parametrize("kind", GIVEAWAYS)
def test_a_column_that_gives_the_label_away_is_named(tmp_path, kind):
    table = [row | {"tell": GIVEAWAYS[kind](row)} for row in TABLE]
    data = held_out(tmp_path, sorted(table, key=lambda row: row["clicked"]))[1]
    assert data.metadata["giveaways"] == ["tell"]
    assert "'tell'" in data.metadata["notices"][-1]


def test_no_column_of_real_clicks_gives_the_label_away(real_data):
    assert prepared(real_data / "avazu/train.csv").metadata["giveaways"] == []


def test_a_named_time_that_cannot_split_the_rows_is_not_passed_over_in_silence(tmp_path):
    table = [row | {"bought": row["when"] if row["clicked"] else None} for row in TABLE]
    _, data = held_out(tmp_path, table, time="bought")
    assert any("the latest rows by 'when'" in notice for notice in data.metadata["notices"])


def test_days_that_are_sorted_by_their_label_hold_out_both_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("jagrec.data.preparing.splits.RUN_ROWS", 128)
    table = [
        {"n": n + 1, "user": n % 7, "day": f"2024-03-0{1 + n // 500}", "clicked": n % 500 // 250}
        for n in range(1000)
    ]
    rows, data = held_out(tmp_path, table)
    assert (len(rows), min(rows) > 500) == (100, True)
    assert 0.35 < data.parts["valid"]["labels"].mean() < 0.65
    assert held_out(tmp_path, table, split=data.settings.split, seed=1)[0] == rows
    assert held_out(tmp_path, table, split="time", id_rules=1)[0] == set(range(901, 1001))

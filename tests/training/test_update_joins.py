"""Side tables and item features in an update."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import jagrec as library
from tests.days import RANKING, RETRIEVAL, day, days, written

BASE = days(range(4), rows=300)
RANKING, RETRIEVAL = (one | {"epochs": 1} for one in (RANKING, RETRIEVAL))


def tokens(run, item):
    found = run.predictor._model.catalogue
    number = found.items.keys.to_list().index(item)
    return found.feature_tokens[slice(*found.feature_bounds[number : number + 2])].tolist()


def joined(path, numbers, **columns):
    table = pa.table({"item": [f"i{i}" for i in numbers], **columns})
    parquet.write_table(table, path)
    return f"{path}:item"


def catalogue(path, count):
    items = range(count)
    columns = {"item": [f"i{i}" for i in items], "kind": [f"k{i % 20 // 5}" for i in items]}
    return f"{written(path, pa.table(columns | {'size': [i % 11 + 0.5 for i in items]}))}:item"


def test_side_tables_are_kept_and_take_new_rows(tmp_path):
    base = library.train(BASE, **RANKING, model="dlrm", join=catalogue(tmp_path / "items.csv", 160))
    more = pa.table({"item": ["i3", "fresh"], "kind": ["k3", "k0"], "size": [1.5, 2.5]})
    (tmp_path / "items.csv").unlink()
    run = library.train(day(4), from_run=base, join=f"{written(tmp_path / 'more.csv', more)}:item")
    row = day(4).drop(["click"]).to_pylist()[0]
    for item, kind, size in ("i3", "k3", 1.5), ("fresh", "k0", 2.5), ("i12", "k2", 1.5):
        rows = [row | {"item": item}, row | {"item": item, "kind": kind, "size": size}]
        assert np.ptp(run.predictor.predict(rows)) < 1e-6


def test_new_items_get_the_tokens_of_old_ones_with_the_same_values(tmp_path):
    base = library.train(BASE, **RETRIEVAL, join=catalogue(tmp_path / "items.csv", 160))
    run = library.train(day(4), from_run=base, join=catalogue(tmp_path / "items.csv", 330))
    assert tokens(run, "i227") == tokens(run, "i7") == tokens(base, "i7") != tokens(base, "i8")
    only = pa.table({"item": ["fresh", "i8"], "kind": ["k1", "k1"], "size": [7.5, 7.5]})
    join = f"{written(tmp_path / 'new.csv', only)}:item"
    later = library.train(day(5), from_run=run, join=join)
    for item in "fresh", "i8", "i227":
        assert tokens(later, item) == tokens(base, "i7")


def test_a_value_keeps_its_token_when_it_moves_to_other_items(tmp_path):
    items, vectors = np.arange(160), np.random.default_rng(0).normal(size=(160, 3)).tolist()

    def sale(first, end):
        values = np.where((first <= items) & (items < end), "yes", "no")
        return joined(tmp_path / "sale.parquet", items, sale=values)

    looks = joined(
        tmp_path / "looks.parquet", items, look=vectors, title=[f"a w{i % 9}" for i in items]
    )
    base = library.train(BASE, **RETRIEVAL, join=[sale(0, 20), looks], text="title", vector="look")
    yes, no = tokens(base, "i0")[0], tokens(base, "i159")[0]
    run = library.train(day(4), from_run=base, join=sale(20, 150))
    for item, first in ("i0", no), ("i20", yes), ("i159", no):
        assert tokens(run, item) == [first, *tokens(base, item)[1:]]
    twin = joined(tmp_path / "twin.parquet", [999], look=vectors[5:6], title=["a w5"])
    run = library.train(day(5), from_run=run, join=twin)
    assert tokens(run, "i999") == tokens(base, "i5")[1:]
    assert tokens(library.train(day(6), from_run=run), "i5") == tokens(run, "i5")
    with pytest.raises(ValueError, match="no column 'title'"):
        library.train(
            day(6), from_run=run, join=joined(tmp_path / "x.parquet", [9], look=vectors[:1])
        )


@pytest.mark.parametrize("task", [RANKING | {"model": "dlrm"}, RETRIEVAL], ids=["ranking", "lists"])
def test_a_bad_or_mended_side_table_is_noticed(task, tmp_path):
    base = library.train(BASE, **task, join=catalogue(tmp_path / "items.csv", 160))

    def update(size):
        join = joined(tmp_path / "new.parquet", [0, 1], kind=["k0", "k0"], size=[size, "2"])
        return library.train(day(4), from_run=base, join=join, out=tmp_path / "run")

    with pytest.raises(ValueError, match="'size' is '#DIV/0!', which is no number"):
        update("#DIV/0!")
    assert update("9").metrics == update("9").metrics
    with pytest.raises(ValueError, match="already holds a run"):  # And not "done already".
        update("1")


def test_a_row_of_totals_in_a_side_table_is_no_item(tmp_path):
    base = library.train(BASE, **RETRIEVAL, join=catalogue(tmp_path / "items.csv", 160))
    join = catalogue(tmp_path / "more.csv", 170)
    with (tmp_path / "more.csv").open("a") as file:
        print("Total", "", sum(i % 11 + 0.5 for i in range(170)), sep=",", file=file)
    with pytest.warns(UserWarning, match="row of totals"):
        run = library.train(day(4), from_run=base, join=join, force=True)
    assert set(run.predictor.similar()["item"].to_pylist()) >= {"i0", "i169"}
    assert "Total" not in run.predictor._model.catalogue.items.written.to_list()

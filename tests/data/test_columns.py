import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from jagrec.data.columns.profile import Profile
from jagrec.data.reading import streams
from jagrec.data.values.python_values import PythonValues
from jagrec.support.errors import InputError
from tests.commands import jagrec
from tests.tables import assert_same_examples, clicks_table, prepared, saved, values_in

ROWS = 600
RANDOM = np.random.default_rng(0)
SMALL, WIDE = RANDOM.integers(60, size=ROWS).tolist(), RANDOM.integers(10**5, size=ROWS).tolist()
COLUMNS = {
    "user_id": (SMALL, "categorical"),
    "C14": ([15_000 + n for n in SMALL], "categorical"),
    "priceId": (SMALL, "categorical"),
    "huge": ([2**70 + n for n in SMALL], "categorical"),
    "user_age": (SMALL, "numeric"),
    "num_items": (SMALL, "numeric"),
    "watch_time": (SMALL, "numeric"),
    "x1": ([n / 4 for n in SMALL], "numeric"),
    "x2": ([n - 30 for n in SMALL], "numeric"),
    "x3": ([*WIDE[:-1], WIDE[0]], "numeric"),
    "amount": (range(ROWS), "numeric"),
    "row": (range(ROWS), "ignored"),
    "request": ([f"r{n}" for n in range(ROWS)], "ignored"),
    "title": (["a | b", *(f"title {n}" for n in range(1, ROWS))], "ignored"),
    "constant": (["x"] * ROWS, "ignored"),
    "nothing": (["NA"] * ROWS, "ignored"),
    "vector": ([f"[0.{n}1, 0.5]" for n in SMALL], "ignored"),
    "marked": (["x" if n % 2 else None for n in SMALL], "categorical"),
    "version": ([f"1.{n % 9}.10" for n in SMALL], "categorical"),
    "history": ([f"{n}|{n + 1}" for n in range(ROWS)], "multi-valued"),
    "created_at": ([17 * 10**8 + n for n in range(ROWS)], "time"),
    "day": ([20240101 + n % 28 for n in SMALL], "time"),
    "order date": ([45_000 + n for n in SMALL], "time"),
    "price_index": ([n / 7 for n in SMALL], "numeric"),
    "icd_code": ([250 + n / 100 for n in SMALL], "categorical"),
    "app_version": ([f"2.{n % 9 + 1}" for n in SMALL], "categorical"),
    "stock": (SMALL, "numeric"),
    "seen": ([f"Jan {n % 28 + 1}, 2024" for n in SMALL], "time"),
    "last_login_at": ([n % 3 and 17 * 10**8 + n for n in SMALL], "time"),
    "stamp": ([17 * 10**8 + n for n in range(ROWS)], "ignored"),
    "zoned": ([f"2024-01-31 10:{n:02} CET" for n in SMALL], "categorical"),
    "words": ([f"w{n % 3};w{n % 5}" for n in SMALL], "categorical"),
    "token": ([f"t{n}" for n in [*range(ROWS - 1), 0]], "categorical"),
    # These change far down the file.
    "item": ([*SMALL[:-1], "A17"], "categorical"),
    "x4": ([*SMALL[:-1], 0.5], "numeric"),
    "x5": ([None] * 500 + [n / 4 for n in SMALL[500:]], "numeric"),
    "tags": ([*SMALL[:-1], "1|2"], "multi-valued"),
    "visitor": ([*range(500), *range(100)], "categorical"),
    "clicked": ([n % 2 for n in SMALL], "label"),
}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 30_000)
    rows = [{name: values[i] for name, (values, _) in COLUMNS.items()} for i in range(ROWS)]
    return saved(tmp_path / "table.csv", rows)


def test_inspect_shows_the_kinds_that_training_uses(table):
    result, data = jagrec("data", "inspect", table, "--json"), prepared(table)
    shown = {column["name"]: column for column in json.loads(result.out)["columns"]}
    expected = {name: kind for name, (_, kind) in COLUMNS.items()}
    assert {name: column["kind"] for name, column in shown.items()} == expected
    assert {column.name: column.kind for column in data.features.schema.columns} == expected
    assert (shown["huge"]["distinct"], shown["x5"]["missing"]) == (60, 500)
    for name in "row", "request", "title", "constant", "nothing", "vector":
        assert f"column '{name}' is left out" in result.err
    assert "'order date' is read as a spreadsheet's day numbers" in result.err
    for notice in (
        "'last_login_at' has 0 or -1 among its times",
        "If it is a time, pass --time",
        "'zoned' is read as categories. For times, write them like",
        "'words' is read as categories. If it has lists, pass --list-separator",
        "'token' is read as categories, though hardly any value repeats",
        "'tags' is read as lists, since 1 of 600 cells",
    ):
        assert notice in result.err
    assert "'clicked' is taken as the label" in result.err
    assert values_in(data, "huge") == list(map(str, COLUMNS["huge"][0][:540]))


def test_typed_columns_get_the_kinds_and_arrays_of_their_text(tmp_path):
    columns = {name: list(values) for name, (values, _) in COLUMNS.items()}
    columns = {n: v for n, v in columns.items() if n not in ("huge", "item", "tags", "nothing")}
    columns["history"] = [[n, n + 1] for n in range(ROWS)]
    columns["same_list"], columns["vector"] = [[1, 2]] * ROWS, [[n / 7, 0.5] for n in SMALL]
    columns["snowflake"] = [2**60 + n for n in range(ROWS)]
    columns["seen"] = (np.datetime64("2024-01-01") + SMALL).tolist()
    parquet.write_table(table := pa.table(columns), tmp_path / "a.parquet")
    rows = [
        {name: str(value) if isinstance(value, list) else value for name, value in row.items()}
        for row in table.to_pylist()
    ]
    typed, text = prepared(tmp_path / "a.parquet"), prepared(saved(tmp_path / "a.csv", rows))
    assert_same_examples(typed, text)
    assert typed.metadata["notices"] == text.metadata["notices"]


def test_flags_and_yaml_override_the_kinds(table, tmp_path):
    config = saved(tmp_path / "c.yaml", "numeric: [C14, row]\nignore: x1\nepochs: 2\ntime: x2")
    flags = ["--categorical", "USER_AGE,x4", "--categorical", "request", "--multi-valued", "item"]
    result = jagrec("data", "inspect", table, "--config", config, *flags, "--json")
    kinds = {column["name"]: column["kind"] for column in json.loads(result.out)["columns"]}
    changed = {name: kind for name, kind in kinds.items() if kind != COLUMNS[name][1]}
    assert changed == {
        **dict.fromkeys(["C14", "row"], "numeric"),
        **dict.fromkeys(["user_age", "x4", "request"], "categorical"),
        **{"x1": "ignored", "x2": "time", "item": "multi-valued"},
    }


def test_inspect_counts_bad_rows_and_prints_text_as_text(tmp_path):
    path = saved(tmp_path / "a.csv", "y,[red]a\n1,\x1b[2J\n0,x,y\n2,z\n0,z\n")
    result = jagrec("data", "inspect", path)
    assert "2 bad rows would stop training" in result.err
    assert "a.csv, line 4: column 'y' is '2'" in result.err
    assert "[red]a" in result.out
    assert "\x1b" not in result.out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": "click"}, "has no column 'click'. Did you mean 'clicked'?"),
        ({"ignore": "Prize"}, "has no column 'Prize'. Did you mean 'price'?"),
        ({"ignore": "clicked"}, "pass --label with the column to predict. Choose from: city,"),
        ({"numeric": "user", "ignore": "USER"}, "named by both --numeric and --ignore"),
        ({"label": "user", "threshold": 99}, "all 180 training rows have 'user' below --threshold"),
        ({"weight": "price"}, "column 'price' is empty, but a weight is a number from 0 up"),
        ({"ignore": "when", "split": "time"}, "needs one time column, and none was found"),
        ({"ignore": ["user", "item", "city", "price", "tags", "when"]}, "no column is left"),
        ({"threshold": 1, "task": "regression"}, "rules out --task regression"),
        ({"id_map": "hash", "min_count": 2}, "no vocabulary, and so no --min-count"),
    ],
)
def test_settings_that_do_not_fit_the_file_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError) as error:
        prepared(saved(tmp_path / "a.csv", clicks_table()), **settings)
    assert message in str(error.value)


def test_distinct_values_are_estimated_and_one_frequent_value_is_noticed():
    unique, mixed = Profile(), Profile()
    for first in range(0, 100_000, 10_000):
        values = list(map(str, range(first, first + 10_000)))
        unique.add(PythonValues(values), ".")
        mixed.add(PythonValues(values + ["guest"] * 3000), ".")
    assert unique.distinct == pytest.approx(100_000, rel=0.05)
    assert (unique.share_seen_once, mixed.share_seen_once) == (1, pytest.approx(0.77, abs=0.04))

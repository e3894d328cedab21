"""Data frames are prepared like the same rows in a file."""

import os
import tempfile

import duckdb
import pandas as pd
import polars
import pyarrow as pa
import pytest

from jagrec.data.config import DataConfig
from jagrec.data.frames import prepared_frames
from jagrec.data.preparing.cache import load_prepared
from jagrec.data.reading.readers.frames import is_frame
from jagrec.support.errors import InputError
from tests.tables import assert_same_examples, clicks_table, prepared, saved

ROWS = [row | {"item": row["item"] % 99} for row in clicks_table()]
TABLE = pa.Table.from_pylist(ROWS)


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr("jagrec.data.reading.readers.frames.BLOCK_ROWS", 70)


def from_frames(*data, valid=(), **settings):
    with prepared_frames(data, valid, DataConfig(**settings), lambda *_: None) as folder:
        assert folder.parent.stat().st_mode & 0o077 == 0 or os.name == "nt"
        found = load_prepared(DataConfig(data=[folder]), lambda *_: None)[0]
    assert not folder.parent.exists() or os.name == "nt"  # There `found` keeps it.
    return found


@pytest.mark.filterwarnings("error")
def test_any_frame_gives_the_arrays_of_a_csv(tmp_path):
    expected = prepared(saved(tmp_path / "a.csv", ROWS))
    for frame in [
        TABLE.to_reader(30),
        TABLE.to_pandas().astype({"city": "category"}).set_index("user"),
        pd.DataFrame(ROWS, dtype=object),
        polars.from_arrow(TABLE),
        polars.from_arrow(TABLE).lazy(),
        duckdb.from_arrow(TABLE),
    ]:
        assert is_frame(frame)
        assert_same_examples(from_frames(frame), expected)
    assert not any(map(is_frame, ["a.csv", tmp_path, ROWS, ROWS[0], pd.DataFrame, pd.Series([1])]))


def test_frames_and_files_mix_and_validate(tmp_path):
    first, last = saved(tmp_path / "a.csv", ROWS[:50]), saved(tmp_path / "c.csv", ROWS[150:])
    found = from_frames(first, TABLE[50:150], valid=[TABLE[150:].to_reader()])
    assert_same_examples(found, prepared(saved(tmp_path / "b.csv", ROWS[:150]), valid=last))
    assert found.settings.data == found.settings.valid == []


def test_dicts_in_a_pandas_column_give_columns_as_structs_do():
    rows = [{"who": {"id": row["user"]}, "y": i % 2} for i, row in enumerate(ROWS)]
    for row in rows[:71] + rows[140:]:  # All of the first block and of the last.
        row["who"] = None
    found = from_frames(pd.DataFrame(rows))
    assert found.features.id_columns == ["who.id"]
    assert_same_examples(found, from_frames(pa.Table.from_pylist(rows)))


def test_a_duration_is_its_seconds_in_any_unit_and_a_period_is_its_text():
    plain = pd.DataFrame({"wait": [i * 7.0 for i in range(200)], "y": [0, 1] * 100})
    months = pd.period_range("2020-01", periods=4, freq="M").repeat(50)
    expected = from_frames(plain.assign(month=months.astype(str)), numeric=plain.columns[:1])
    waits = pd.to_timedelta(plain["wait"], unit="s")
    for unit in "timedelta64[s]", "timedelta64[ns]", object:
        frame = plain.assign(wait=waits.astype(unit), month=months)
        assert_same_examples(from_frames(frame, numeric="wait"), expected)


def test_errors_name_the_frame_and_its_row():
    bad = pa.Table.from_pylist([*ROWS[:150], ROWS[0] | {"clicked": 3}])
    odd, stream = pd.DataFrame([*ROWS[:150], ROWS[0] | {"city": object()}]), TABLE.to_reader()
    for data, settings, message in [
        ([bad.to_reader()], {}, "the training frame, row 150: column 'clicked' is '3'"),
        ([TABLE], {"valid": [TABLE[:9], bad]}, "validation frame 1, row 150: column 'clicked'"),
        ([odd], {}, "the training frame, row 150: column 'city' is a object"),
        ([TABLE], {"label": "click"}, "the training frame has no column 'click'"),
        ([stream, stream], {}, "training frame 1 is empty"),
        ([TABLE["user"]], {}, "the training frame cannot be read"),
        ([TABLE], {"valid": [TABLE]}, "cannot serve for both"),
        ([TABLE], {"valid": [bad], "split": "tail"}, "nothing to split"),
    ]:
        with pytest.raises(InputError, match=message) as error:
            from_frames(*data, **settings)
        assert f"{tempfile.gettempdir()}/" not in str(error.value)

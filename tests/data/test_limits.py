"""Small files that stand for much are refused, or are read in bounded memory."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from jagrec.data.config import ReadOptions
from jagrec.data.reading import records, tables
from jagrec.data.reading.data_file import Expected
from jagrec.data.reading.readers import json_lines, parquet_limits
from jagrec.data.reading.sources import find_sources
from jagrec.support.errors import InputError
from jagrec.support.settings import read_settings
from tests.tables import prepared, saved, values_in


def as_parquet(path, column, **options):
    table = pa.table({"y": np.arange(len(column)) % 2, "x": column})
    parquet.write_table(table, path, **{"compression": "zstd", "store_schema": False, **options})
    return path


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


@pytest.mark.parametrize(("opening", "closing"), [('{"a":', "}"), ("[", "]"), ('[{"a":', "}]")])
def test_deep_json_is_a_bad_row(tmp_path, opening, closing):
    def lines(depth):
        deep = f'{{"y": 1, "x": 1, "z": {opening * depth}1{closing * depth}}}\n'
        return saved(tmp_path / "a", '{"y": 0, "x": 1}\n{"y": 1, "x": 2}\n' * 3 + deep)

    assert prepared(lines(30)).metadata["skipped_rows"] == 0
    for depth in 64, 400, 5000:
        with pytest.raises(InputError, match=r"line 7: .*nested over 64 levels deep"):
            prepared(lines(depth))


def test_deep_or_endless_values_in_memory_are_refused():
    endless, nested, kind = [], {}, pa.int8()
    endless.append(endless)
    nested["a"] = nested
    for _ in range(70):
        kind = pa.struct({"a": kind})
    for read in (
        lambda: records.columns_of([{"x": endless}], str)["x"].texts(),
        lambda: records.columns_of([nested], str),
        lambda: tables.flattened(pa.table({"x": pa.nulls(1, kind)}), "rows"),
    ):
        with pytest.raises(InputError, match="nested"):
            read()


def test_sparse_records_keep_their_rows_from_block_to_block(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_LINES", 64)
    rows = [{"y": i % 2, f"k{i % 15}": f"v{i % 4}", "tags": [i % 3] * (i % 2)} for i in range(300)]
    rows = [{name: value for name, value in row.items() if value != []} for row in rows]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    data = prepared(saved(tmp_path / "a", text), split="tail")
    for name in "k0", "k14":
        assert values_in(data, name) == [row.get(name, "") for row in rows[:270]]
    assert values_in(data, "tags") == [list(map(str, row.get("tags", []))) for row in rows[:270]]
    with pytest.raises(InputError, match=r"line 301: column 'k3' .* last digits are lost"):
        prepared(saved(tmp_path / "a", text + '{"y": 1, "k3": 1.1e+18}'), categorical="k3")


LONG = "a" * 20_000


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (repeated(LONG, 600), {}),
        (repeated(LONG, 600), {"store_schema": True}),
        (pa.concat_arrays([pa.nulls(2000, pa.string()), pa.array([LONG] * 600)]), {}),
        (pa.ListArray.from_arrays(np.arange(0, 601, 3), repeated(LONG, 600)), {}),
        (pa.StructArray.from_arrays([repeated(LONG, 600)], ["a"]), {}),
        (pa.array([LONG] * 600), {"use_dictionary": False}),
    ],
    ids=range(6),
)
def test_repeated_texts_are_unpacked_a_little_at_a_time(tmp_path, monkeypatch, column, options):
    monkeypatch.setattr(parquet_limits, "BLOCK_BYTES", 1 << 20)
    (source,) = find_sources([as_parquet(tmp_path / "a", column, **options)])
    blocks = list(source.blocks(ReadOptions(), Expected()))
    sizes = [block.shown(list(block.columns)[1]).nbytes for block in blocks]
    assert sum(sizes) >= 600 * len(LONG)
    assert max(sizes) < 2 << 20
    labels = np.concatenate([block.values("y").array for block in blocks])
    np.testing.assert_array_equal(labels, np.arange(len(column)) % 2)


def test_parquet_past_a_limit_is_refused(tmp_path):
    def refused(column, cause):
        with pytest.raises(InputError, match=cause):
            prepared(as_parquet(tmp_path / "a", column))

    refused(pa.ListArray.from_arrays([0, 1, 9000], repeated(LONG, 9000)), "'x.*over 64 MiB")
    one_full_row = np.r_[0, np.full(1000, 50_000)]
    refused(pa.ListArray.from_arrays(one_full_row, repeated(LONG, 50_000)), "'x.*over 256 MiB")
    refused(pa.array(["a", "b", "a", "c" * 2**21]), "row 4: column 'x' .* over 1,048,576 bytes")
    wide = pa.StructArray.from_arrays([pa.array([1])] * 2000, list(map(str, range(2000))))
    refused(wide, "over 2,000 columns")
    deep = pa.array([1])
    for _ in range(70):
        deep = pa.StructArray.from_arrays([deep], ["a"])
    refused(deep, "nested over 64 levels")


def test_deep_or_self_multiplying_yaml_is_refused(tmp_path):
    def read(text):
        return read_settings(saved(tmp_path / "c.yaml", text))

    assert read("a: &names [x, y]\nb: *names") == {"a": ["x", "y"], "b": ["x", "y"]}
    chained = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99))
    for text in "a: " + "[" * 5000, "a: &a [*a]", chained:
        with pytest.raises(InputError, match="nested over 64 levels deep"):
            read(text)
    for step in "[*a{0}, *a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}, *a{0}]}}":
        lines = (f"a{i + 1}: &a{i + 1} {step.format(i)}\n" for i in range(25))
        with pytest.raises(InputError, match="aliases repeat over 100,000 values"):
            read("a0: &a0 {x: 1}\n" + "".join(lines))

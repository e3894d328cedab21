"""Folders as Spark, Hive and Delta Lake leave them give their current rows, however named."""

import glob
import json
import struct
import sys
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import dataset, parquet

from jagrec.data.config import ReadOptions
from jagrec.data.id_rules import FORMAT_1
from jagrec.data.reading.data_file import Expected
from jagrec.data.reading.sources import find_sources
from jagrec.support.errors import InputError
from tests.commands import jagrec
from tests.systems import needs_unix
from tests.tables import as_text, clicks_table, prepared, saved, values_in

ANYTHING = Expected(["n"])


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def deltalake():
    return pytest.importorskip("deltalake")


def rows_in(*names, expected=ANYTHING):
    rows = []
    for source in find_sources(names):
        for block in source.blocks(ReadOptions(), expected):
            columns = {name: block.shown(name) for name in block.columns}
            rows += pa.table(columns).to_pylist()
    return rows


def numbers_in(*names):
    return [int(row["n"]) for row in rows_in(*names)]


def part(path, *numbers):
    saved(Path(path), [{"n": n, "y": n % 2} for n in numbers])


def expanded(pattern):
    """As a shell with globstar and dotglob would."""
    return sorted(glob.glob(pattern, recursive=True, include_hidden=True))


def as_texts(table):
    rows = table.flatten().to_pylist()
    return by_number({name: as_text(value) for name, value in row.items()} for row in rows)


def by_number(rows):
    return sorted(rows, key=lambda row: int(row["n"]))


@pytest.mark.filterwarnings("error")
def test_markers_and_unfinished_output_are_never_read():
    part("out/part-00000.csv", 1, 2)
    saved(Path("out/part-00001.csv"), "")
    part("out/part-00002.csv", 3)
    for name in (
        *("_SUCCESS", "_temporary/0/attempt_1/part-00002.csv", ".part-00000.csv.crc", "_metadata"),
        *(".hive-staging_hive_1/-ext-10000/a.csv", ".spark-staging-1/a.csv", "_tmp.-ext-1/a.csv"),
        *("part-00003.csv._COPYING_", "old_$folder$"),
    ):
        part(f"out/{name}", 9)
    for pattern in "out", "out/*", "out/**/*.csv", "out/**", "*", "o*/*":
        assert numbers_in(pattern) == [1, 2, 3], pattern
    for pattern in "out/*", "out/**/*.csv", "out/**":
        assert numbers_in(*expanded(pattern)) == [1, 2, 3], pattern
    assert [s.may_be_empty for s in find_sources(expanded("out/*"))] == [False, True, True]
    for name in "out/_SUCCESS", "out/_temporary":
        with pytest.raises(InputError, match="is a marker, or holds output that is not finished"):
            find_sources([name])


def test_a_name_with_an_underscore_is_read_if_asked_for_and_else_told_of():
    part("logs/a.csv", 1)
    part("logs/_b.csv", 2)
    part("logs/_c=1/c.csv", 3)
    assert numbers_in("logs/_b.csv", "logs/a.csv") == [2, 1]
    assert numbers_in("logs/_*.csv") == [2]
    for name in "logs", "logs/*":
        with pytest.warns(UserWarning, match="not data: _b.csv"):
            assert numbers_in(name) == [3, 1]


@needs_unix("symbolic links")
def test_links_to_folders_are_followed_and_no_file_is_read_twice():
    part("logs/day=1/a.csv", 1)
    part("disk/a.csv", 2)
    for link, target in ("day=2", "../disk"), ("current", "day=1"), ("day=1/up", "../.."):
        Path("logs", link).symlink_to(target)
    rows = rows_in("logs", "logs/day=1/*.csv")
    assert [(row["n"], row["day"]) for row in rows] == [("1", "1"), ("2", "2")]


def test_parts_that_databricks_has_replaced_or_not_committed_are_not_read():
    for job in 1, 2, 3:
        part(f"out/part-0-tid-{job}-a.csv", job)
        saved(Path(f"out/_started_{job}"), "")
    for job, removed in (1, []), (2, ["part-0-tid-1-a.csv"]):
        commit = {"added": [f"part-0-tid-{job}-a.csv"], "removed": removed}
        saved(Path(f"out/_committed_{job}"), json.dumps(commit))
    assert numbers_in("out") == numbers_in("out/*.csv") == numbers_in(*expanded("out/*")) == [2]


def test_parts_that_a_spark_stream_has_not_committed_are_not_read():
    for number in range(4):
        part(f"out/day=1/part-{number}.csv", number)
    for batch, numbers in ("8", [0]), ("9.compact", [0, 1]), ("10", [3]):
        entries = [{"path": f"s3://b/out/day=1/part-{n}.csv", "action": "add"} for n in numbers]
        saved(Path("out/_spark_metadata", batch), "\n".join(["v1", *map(json.dumps, entries)]))
    assert numbers_in("out") == numbers_in("out/day=1/*") == [0, 1, 3]


@needs_unix("symbolic links")
def test_a_partition_has_the_rows_that_it_has_in_the_whole(monkeypatch):
    shops = ["a/b=c", "50% off", None, "Zürich"] * 2
    table = pa.table({"n": range(8), "day": [1] * 4 + [2] * 4, "shop": shops})
    keys = {"partitioning": ["day", "shop"], "partitioning_flavor": "hive"}
    dataset.write_dataset(table, "lr=0.1/logs", format="parquet", **keys)
    whole = as_texts(table)
    assert by_number(rows_in("lr=0.1/logs")) == whole
    Path("latest").symlink_to("lr=0.1/logs/day=2")
    for name in "lr=0.1/logs/day=2", "lr=0.1/logs/day=2/*/*.parquet", "latest":
        assert by_number(rows_in(name)) == whole[4:], name
    Path("lr=0.1/logs/day=3").mkdir()
    for pattern in "lr=0.1/logs/*", "lr=0.1/logs/*/*/*":
        assert by_number(rows_in(*expanded(pattern))) == whole
    monkeypatch.chdir("lr=0.1/logs/day=1/shop=__HIVE_DEFAULT_PARTITION__")
    assert rows_in("part-0.parquet") == rows_in(".") == [whole[2]]
    (row,) = rows_in(".", expected=Expected(["shop"], rules=FORMAT_1))
    assert row["shop"] == "__HIVE_DEFAULT_PARTITION__"


def test_only_the_null_marker_is_a_missing_value():
    for shop in "NA", "__HIVE_DEFAULT_PARTITION__", "b":
        part(f"logs/shop={shop}/a.csv", 0, 1)
    assert values_in(prepared("logs", split="tail"), "shop") == ["NA", "NA", "", "", "b"]


def test_a_folder_that_only_has_an_equals_sign_gives_a_column_only_on_request():
    for name in "day=1/batch/a.csv", "seed=1/a.csv", "a.csv", "lr=1,seed=2/a.csv":
        part(name, 1)
    for names in ["day=1/batch"], ["seed=1/a.csv", "a.csv"], ["lr=1,seed=2"]:
        assert all(list(row) == ["n", "y"] for row in rows_in(*names))
    assert rows_in("day=1/batch", expected=Expected(["n", "Day"]))[0]["day"] == "1"


def test_one_partition_is_validated_on_and_scored_as_in_the_whole():
    for shop in "abc":
        saved(Path(f"logs/shop={shop}/part-0.csv"), clicks_table(60, ord(shop)))
    data = "logs/shop=a", "logs/shop=b/part-0.csv", "--valid", "logs/shop=c"
    assert jagrec("train", *data, "--epochs", 1, "--out", "run").status == 0
    assert "shop" in jagrec("data", "inspect", "logs/shop=a").out
    whole = jagrec("predict", "run", "logs", "--keep", "shop").out.splitlines()
    one = jagrec("predict", "run", "logs/shop=b", "--keep", "shop").out.splitlines()
    assert one[1:] == whole[61:121] != []
    assert json.loads(jagrec("evaluate", "run", "logs/shop=b", "--json").out)["rows"] == 60


def events(numbers, **more):
    shops = [["a b/%20", None, "c"][n % 3] for n in numbers]
    who = [{"id": f"u{n % 4}"} for n in numbers]
    columns = {"n": numbers, "y": [n % 2 for n in numbers], "shop": shops, "who": who}
    return pa.table(columns | more)


@needs_unix("symbolic links")
def test_rows_that_a_delta_table_has_removed_are_never_read(deltalake):
    deltalake.write_deltalake("lake/my table", events(range(9)), partition_by=["shop"])
    first = expanded("lake/my table/shop=c/*")
    later = events(range(9, 12), added=[1.5, 2.5, 3.5])
    deltalake.write_deltalake("lake/my table", later, mode="append", schema_mode="merge")
    table = deltalake.DeltaTable("lake/my table")
    table.delete("n = 2 or n = 3")
    current = as_texts(table.to_pyarrow_dataset().to_table())
    assert [int(row["n"]) for row in current] == [0, 1, *range(4, 12)]
    blocks = [block for s in find_sources(["lake"]) for block in s.blocks(ReadOptions(), ANYTHING)]
    assert {block.values("added").type for block in blocks} == {pa.float64()}
    Path("link").symlink_to("lake/my table")
    for name in "lake/my table", "lake", "lake/*", "lake/my table/*", "lake/**/*.parquet", "link":
        assert by_number(rows_in(name)) == current, name
    for pattern in "lake/my table/*", "lake/my table/*/*":
        assert by_number(rows_in(*expanded(pattern))) == current
    assert by_number(rows_in("lake/my table/shop=c")) == [r for r in current if r["shop"] == "c"]
    with pytest.raises(InputError, match="not in the current version of the Delta table"):
        find_sources(first)
    Path(table.file_uris()[0]).unlink()
    with pytest.raises(InputError, match="is part of a Delta table, and is missing"):
        find_sources(["lake"])


def commit(table, version, *actions):
    lines = "".join(json.dumps(action) + "\n" for action in actions)
    saved(Path(table, "_delta_log", f"{version:020}.json"), lines)


def logged(table, kind):
    lines = Path(table, "_delta_log", f"{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def test_a_delta_table_s_mapped_columns_have_their_current_names(deltalake):
    mapped = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake("t", events(range(6)), partition_by=["shop"], configuration=mapped)
    metadata = logged("t", "metaData")
    schema = json.loads(metadata["schemaString"])
    del schema["fields"][1]
    schema["fields"][-1]["name"] = "y"
    commit("t", 1, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    expected = events(range(6)).drop_columns("y").rename_columns(["n", "shop", "y"])
    assert by_number(rows_in("t")) == as_texts(expected)


def deletion_vector(table, rows):
    """A file with one portable Roaring bitmap, as Delta's protocol lays it out."""
    bitmap = struct.pack(f"<IIHHI{len(rows)}H", 12346, 1, 0, len(rows) - 1, 16, *rows)
    data = struct.pack("<IQI", 1681511377, 1, 0) + bitmap
    content = struct.pack(">BI", 1, len(data)) + data + struct.pack(">I", zlib.crc32(data))
    saved(Path(table, f"deletion_vector_{uuid.UUID(int=0)}.bin"), content)
    place = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1}
    return place | {"sizeInBytes": len(data), "cardinality": len(rows)}


def test_deletion_vectors_are_applied_and_the_cache_notices_them(deltalake, monkeypatch):
    monkeypatch.setattr("jagrec.data.reading.readers.parquet.BLOCK_ROWS", 7)
    enabled = {"delta.enableDeletionVectors": "true"}
    table = events(range(30)).set_column(2, "shop", [["a b%"] * 30])
    deltalake.write_deltalake("t ü", table, partition_by=["shop"], configuration=enabled)
    assert prepared("t ü", Path("out"), valid_fraction=0.5).rows("train") == 15
    add, gone = logged("t ü", "add"), [0, 6, 7, 20]
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    vector = deletion_vector("t ü", gone)
    commit("t ü", 1, {"remove": remove}, {"add": add | {"deletionVector": vector}})
    for name in "t ü", "t ü/*", "t ü/*/*.parquet":
        assert numbers_in(name) == [n for n in range(30) if n not in gone]
    assert prepared("t ü", Path("out"), valid_fraction=0.5).rows("train") == 13


def test_a_delta_table_that_cannot_be_read_rightly_is_refused(deltalake, monkeypatch):
    deltalake.write_deltalake("t", events(range(3)))
    deltalake.DeltaTable("t").delete()
    with pytest.raises(InputError, match="has no rows in the current Delta table"):
        find_sources(["t"])
    features = {"readerFeatures": ["future"], "writerFeatures": ["future"]}
    commit("t", 2, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(InputError, match=r"Delta table.*future"):
        find_sources(["t"])
    saved(Path("t/_delta_log", f"{2:020}.json"), '{"add": {"pa')
    with pytest.raises(InputError, match="the Delta table's log cannot be read"):
        find_sources(["t"])
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"is a Delta table.*pip install deltalake"):
        find_sources(["t/*.parquet"])


@pytest.mark.parametrize(
    ("kind", "file"),
    [("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v2.metadata.json")],
)
def test_other_tables_are_refused_by_name(kind, file):
    saved(Path("lake/t", file), "{}")
    parquet.write_table(events(range(3)), saved(Path("lake/t/data/a.parquet"), ""))
    for name in (
        "lake",
        "lake/t",
        "lake/t/data",
        "lake/t/*",
        "**/*.parquet",
        "lake/t/data/a.parquet",
    ):
        with pytest.raises(InputError, match=f"is an Apache {kind} table"):
            find_sources([name])

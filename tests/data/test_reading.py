"""Files as people save them give the examples of the clean file, or a message."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import threading
import unicodedata
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from jagrec.data.reading import streams
from jagrec.support.errors import InputError
from tests.commands import python
from tests.systems import needs_unix
from tests.tables import assert_same_examples, clicks_table, prepared, saved, to_csv, values_in

TABLE = clicks_table()
CLEAN = to_csv(TABLE)
HEADER, BODY = CLEAN.split("\n", 1)

pytestmark = pytest.mark.filterwarnings("ignore:.*(Latin-1|taken for a title)")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(saved(tmp_path_factory.mktemp("clean") / "clean.csv", CLEAN), label="clicked")


@pytest.fixture
def _blocks(monkeypatch):
    """The clean file was read as one block, and others are read as four."""
    monkeypatch.setattr(streams, "CHUNK_BYTES", 4001)
    monkeypatch.setattr("jagrec.data.reading.readers.parquet.BLOCK_ROWS", 60)


def spelled(**spell):
    return to_csv(TABLE, spell)


def dated(form):
    return spelled(when=lambda when: when.strftime(form))


def german(number):
    return f"{number:,.2f}".translate(str.maketrans(".,", ",."))


def as_json(table):
    return "".join(json.dumps(row, default=str) + "\n" for row in table)


def zipped(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return data.getvalue()


def as_parquet(table=TABLE):
    columns = {name: [row[name] for row in table] for name in table[0]}
    columns["item"] = pa.array(columns["item"], pa.decimal128(25))
    columns["user"] = pa.array(columns["user"], pa.float32())
    columns["city"] = pa.array(columns["city"]).dictionary_encode()
    columns["when"] = pa.array(columns["when"]).cast(pa.timestamp("ns", "+02:00"))
    columns["clicked"] = list(map(bool, columns["clicked"]))
    parquet.write_table(pa.table(columns), data := io.BytesIO(), row_group_size=90)
    return data.getvalue()


SPELLINGS = {
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "Latin-1": CLEAN.encode("latin-1"),
    "no-break spaces": CLEAN.replace("o P", "o\N{NO-BREAK SPACE}P"),
    "accents apart": unicodedata.normalize("NFD", CLEAN),
    "tabs": to_csv(TABLE, delimiter="\t"),
    "bars": to_csv(TABLE, delimiter="|"),
    "decimal commas": to_csv(TABLE, {"price": german, "user": german}, delimiter=";"),
    "thousands commas": spelled(price="{:,.2f}".format),
    "exponents": spelled(price="{:.8E}".format),
    "quotes": to_csv(TABLE, quoting=csv.QUOTE_ALL),
    "spaces": to_csv(TABLE, delimiter="^", quoting=csv.QUOTE_NONNUMERIC).replace("^", " , "),
    "letter case": f"{HEADER.upper().replace(',', ' ,')}\n{BODY}",
    "columns reversed": to_csv([dict(reversed(row.items())) for row in TABLE]),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "bare separators": CLEAN + ",,,,,,\n" * 3,
    "a separator ends each line": CLEAN.replace("\n", ",\n"),
    "a separator ends each row": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "a title": "Clicks, by day\nExported on 2024-05-01,,,,,,\n\n" + CLEAN,
    "Excel's hint": "sep=,\n" + CLEAN,
    "NA": CLEAN.replace(",,", ",NA,").replace(",,", ",null,"),
    "ids as floats": spelled(user="{}.0".format, item="{}.00".format, clicked=float),
    "Python's lists": spelled(tags=repr),
    "PostgreSQL's lists": spelled(tags=lambda tags: f"{{{','.join(tags)}}}"),
    "true and false": spelled(clicked=bool),
    "yes and no": spelled(clicked=["No", "YES"].__getitem__),
    "day first": dated("%d/%m/%Y %H:%M"),
    "month first": dated("%m/%d/%Y %I:%M %p"),
    "dates with points": dated("%d.%m.%Y %H:%M"),
    "months by name": dated("%d %b %Y %H:%M"),
    "Python's logging": dated("%Y-%m-%d %H:%M:%S,000"),
    "Apache's log": dated("%d/%b/%Y:%H:%M:%S +0000"),
    "ctime": spelled(when=lambda when: when.ctime()),
    "dates of 14 digits": dated("%Y%m%d%H%M%S"),
    "dates of 12 digits": dated("%Y%m%d%H%M"),
    "milliseconds": spelled(
        when=lambda w: int((w - w.replace(1970, 1, 1, 0, 0)).total_seconds() * 1000)
    ),
    "an index from pandas": to_csv([{"": i, **row} for i, row in enumerate(TABLE)]),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped("clicks.csv"),
    "JSON Lines": as_json(TABLE),
    "sparse JSON Lines, gzip": gzip.compress(
        as_json({n: v for n, v in row.items() if v not in (None, [])} for row in TABLE).encode()
    ),
    "Parquet": as_parquet(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.usefixtures("_blocks")
def test_files_as_people_save_them_give_the_same_examples(tmp_path, clean, spelling):
    found = prepared(saved(tmp_path / "data", SPELLINGS[spelling]), label="clicked")
    assert_same_examples(found, clean)


def test_the_clean_file_is_read_as_it_was_written(tmp_path):
    clean = prepared(saved(tmp_path / "clean.csv", CLEAN), split="tail")
    assert clean.parts["train"]["labels"].tolist() == [row["clicked"] for row in TABLE[:180]]
    for name in "user", "item", "city":
        assert values_in(clean, name) == [str(row[name] or "") for row in TABLE[:180]]
    assert values_in(clean, "tags") == [row["tags"] for row in TABLE[:180]]
    assert values_in(clean, "tags", "valid") == [row["tags"] for row in TABLE[180:]]


def test_what_is_assumed_is_said(tmp_path):
    with pytest.warns(UserWarning, match="line 4 is read as the header.*'Clicks by day'"):
        prepared(saved(tmp_path / "a", SPELLINGS["a title"]))
    with pytest.warns(UserWarning, match=r"line \d+: this is not UTF-8"):
        prepared(saved(tmp_path / "b", SPELLINGS["Latin-1"]))


def test_a_stray_quote_swallows_no_rows(tmp_path):
    path = saved(tmp_path / "a", 'y,a,b\n1,"x,2\n0,y",3\n' + "1,u,1\n0,v,2\n" * 3)
    with pytest.raises(InputError, match=r"line 2: a cell in quotes spans lines that look like"):
        prepared(path)
    assert values_in(prepared(path, no_quotes=True), "a")[:2] == ['"x', 'y"']
    assert values_in(prepared(path, multiline_cells=True), "a")[:2] == ["x,2\n0,y", "u"]


def test_a_last_row_of_totals_is_no_example(tmp_path, clean):
    with pytest.warns(UserWarning, match="line 202 is taken for a row of totals"):
        data = prepared(saved(tmp_path / "a", CLEAN + "Total,,,9000,,,1\n,,,,,,\n"))
    assert_same_examples(data, clean)
    assert prepared(saved(tmp_path / "b", "kind,y\n" + "a,0\ntotal,1\n" * 5)).rows("train") == 9
    stations = "brand,y\n" + "Aral,0\nEsso,1\n" * 5
    assert prepared(saved(tmp_path / "c", stations + "Total,1\n")).rows("train") == 10
    for number, last in enumerate(["Total,5\n", "Total,5"]):
        with pytest.warns(UserWarning, match="row of totals"):
            assert prepared(saved(tmp_path / f"d{number}", stations + last)).rows("train") == 9


def test_folders_patterns_and_pipes(tmp_path, clean):
    folder = tmp_path / "data [1]"
    saved(folder / "part-2.csv.gz", gzip.compress(to_csv(TABLE[:50]).encode()))
    saved(folder / "part-10.jsonl", as_json(TABLE[50:120]))
    saved(folder / "z" / "part.parquet", as_parquet(TABLE[120:]))
    for name, nothing in (
        ("part-1.csv", ""),
        ("part-3.csv", HEADER),
        ("part-4.gz", gzip.compress(b"")),
    ):
        saved(folder / name, nothing)
    for name in "_SUCCESS", ".hidden.csv", "README.md":
        saved(folder / name, "no data")
    with pytest.warns(UserWarning, match="these are not data: README.md"):
        assert_same_examples(prepared(folder), clean)
    assert_same_examples(prepared(tmp_path / "*" / "**" / "part*"), clean)
    with pytest.raises(InputError, match="no file matches"):
        prepared(tmp_path / "*.csv")


@needs_unix("named pipes")
def test_a_pipe_is_read(tmp_path, clean):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[SPELLINGS["gzip"]]).start()
    assert_same_examples(prepared(tmp_path / "pipe"), clean)


def test_a_folder_named_for_a_value_and_nested_objects_give_columns(tmp_path):
    for shop, rows in ("a%20b", TABLE[:100]), ("c", TABLE[100:]):
        nested = [{"y": row["clicked"], "who": {"id": row["user"]}} for row in rows]
        saved(tmp_path / f"shop={shop}" / "part.jsonl", as_json(nested))
    for name in "", "*", "shop=*/*.jsonl":
        data = prepared(tmp_path / name, split="tail")
        assert values_in(data, "shop") == ["a b"] * 100 + ["c"] * 80
    assert values_in(data, "who.id") == [str(row["user"]) for row in TABLE[:180]]


def test_options_settle_what_a_file_leaves_open(tmp_path, clean):
    def read(content, **settings):
        return prepared(saved(tmp_path / "data", content), **settings)

    with pytest.raises(InputError, match=r"line 1: this is not a header.*--header"):
        read(BODY)
    assert_same_examples(read(BODY, header=HEADER.split(",")), clean)
    assert_same_examples(read(CLEAN.encode("utf-16-le"), encoding="utf-16-le"), clean)
    assert_same_examples(read(to_csv(TABLE, delimiter="^"), delimiter="^"), clean)
    assert_same_examples(read(spelled(tags=";".join), list_separator=";"), clean)

    assert_same_examples(read(dated("%m.%d.%Y %H:%M"), date_order="mdy"), clean)
    as_text = [{**row, "price": row["price"] and german(row["price"])} for row in TABLE]
    for table in as_text, TABLE:
        assert_same_examples(read(as_json(table), decimal=","), clean)
        assert_same_examples(read(as_parquet(table), decimal=","), clean)
    raw = 'y\ttitle\n0\t"Heroes\n1\t12"\n0\t"Heroes\n1\ta\n'
    assert values_in(read(raw, no_quotes=True), "title") == ['"Heroes', '12"', '"Heroes']
    pairs = read("y;x;items\n0;1,5;3,0\n1;2,5;3,4\n0;1,5;3,0\n", list_separator=",", numeric="x")
    assert values_in(pairs, "items") == [["3", "0"], ["3", "4"]]

    doubtful = "y;price;date\n0;1.500;01/02/2024\n1;2;03/02/2024\n0;3;01/03/2024\n"
    with pytest.raises(InputError, match=r"line 2: column 'price' is '1.500'.*--decimal"):
        read(doubtful, date_order="dmy")
    with pytest.raises(InputError, match=r"line 2: column 'date' is '01/02/2024'.*--date-order"):
        read(doubtful, decimal=",")
    least, most, *_ = read(doubtful, decimal=",", date_order="dmy").features.dense.scaling
    assert most[0] == pytest.approx(7.3139, abs=1e-4)
    assert most[1] - least[1] == pytest.approx(2 * 86_400, abs=300)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("y;price\n0;2\n1;1.000\n0;3\n", "line 3: column 'price' is '1.000'.*--decimal"),
        ("y\tprice\n" + "0\t1.250\n" * 400 + "1\t1.250,50\n", "line 402: .*--decimal"),
        ("y\tviews\n0\t17\n1\t1.786\n", "line 3: column 'views' is '1.786'.*--decimal"),
        ("y,a,b\n" + "0,u,v\n1,w,\n" * 3 + "0,Paris, Texas,\n", "line 8: found 4 fields"),
        ("y,a\n" + "-1,u\n1,v\n" * 9, r"line 2: .*--threshold X.*regression\.$"),
        ("user,event\nann,view\nbob,click\nann,click\n", "pass --label .* event, user"),
        ("ann,y,3\nbob,n,4\nbob,y,4\n", "line 1: this is not a header"),
        ('{"y": 1, "a": 1}\n{}\n{"y": 0, "a": 2}\n', "line 2: column 'y' is empty"),
    ],
    ids=range(8),
)
def test_what_could_be_misread_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        prepared(saved(tmp_path / "a", content))


def test_ids_that_float32_has_rounded_are_refused(tmp_path):
    table = [{**row, "user": 2.0**24 + 2 * (i == 7)} for i, row in enumerate(TABLE)]
    with pytest.raises(InputError, match=r"row 8: column 'user' .* as a float32"):
        prepared(saved(tmp_path / "a", as_parquet(table)))


GOOD = "10,5,Oslo,1.5,a,2024-01-31 10:00:00,1"
BAD_ROWS = {
    "10,5,Oslo": "found 3 fields, but the header has 7",
    GOOD.replace("Oslo", "Paris, Texas"): "found 8 fields.*in quotes",
    GOOD.replace("Oslo", '"Oslo'): "a quote opens here and is not closed",
    GOOD.replace("1.5", "ca. 5"): r"column 'price' is 'ca\. 5', which is no number",
    GOOD.replace("1.5", "[5]"): r"column 'price' is '\[5\]', which is no number",
    HEADER: "column 'clicked' is 'clicked', so the header is repeated",
    GOOD.replace("1.5", "inf"): "column 'price' is 'inf'",
    GOOD.replace("1.5", "\x1b[31m"): r"column 'price' is '\\x1b\[31m'",
    GOOD.replace(",5,", ",1.84467E+19,"): "column 'item' .* last digits are lost",
    GOOD.replace("01-31", "02-31"): "column 'when' .* no date",
    GOOD.replace(",a,", f",{'a|' * 10_001},"): "column 'tags' .* over 10,000 items",
    GOOD[:-1]: "column 'clicked' is empty",
    GOOD[:-1] + "maybe": "column 'clicked' is 'maybe', but a label is",
    GOOD[:-1] + "4": "column 'clicked' is '4'.*--threshold",
}


@pytest.mark.parametrize("row", BAD_ROWS, ids=range(len(BAD_ROWS)))
@pytest.mark.usefixtures("_blocks")
def test_a_bad_row_stops_all_with_its_line_or_is_skipped_and_counted(tmp_path, clean, row):
    lines = CLEAN.splitlines()
    path = saved(
        tmp_path / "bad.csv", "\n".join([*lines[:5], "", *lines[5:150], row, *lines[150:]])
    )
    with pytest.raises(InputError, match=f"bad.csv, line 152: {BAD_ROWS[row]}.*--skip-bad-rows"):
        prepared(path, numeric="price")
    skipped = prepared(path, numeric="price", skip_bad_rows=True)
    assert_same_examples(skipped, clean)
    assert skipped.metadata["skipped_rows"] == 1
    assert "bad.csv, line 152" in skipped.metadata["notices"][-1]


def test_bad_rows_of_other_formats_are_named_too(tmp_path):
    lines = as_json(TABLE).splitlines()
    for row in '{"user": 1,}', "[1, 2]", '{"city": "\\ud800"}', "[" * 100_000:
        with pytest.raises(InputError, match="line 4: JSON Lines has one"):
            prepared(saved(tmp_path / "a", "\n".join([*lines[:3], row, *lines[3:]])))
    with pytest.raises(InputError, match=r"b, row 1: column 'city' is .* no number"):
        prepared(saved(tmp_path / "b", as_parquet()), numeric="city")
    with pytest.raises(InputError, match=r"line 2: .*a row's name, as R writes"):
        prepared(saved(tmp_path / "r", "y,a\n" + "1,0,u\n2,1,v\n" * 3), label="y")
    mixed = "y,date\n" + "0,31/01/2024\n1,02/01/2024\n" * 2 + "1,01/31/2024\n"
    with pytest.raises(InputError, match=r"line 6: .* read with the day first"):
        prepared(saved(tmp_path / "c", mixed))
    with pytest.raises(InputError, match="most rows are bad"):
        prepared(saved(tmp_path / "d", CLEAN), label="price", task="binary", skip_bad_rows=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\n \n", "is empty"),
        (HEADER, "has no rows"),
        ("y,a,A\n1,2,3\n", "line 1: columns 2 and 3 are both named 'A'"),
        ("y," + ",".join(f"c{i}" for i in range(2000)) + "\n", "over 2,000 columns"),
        (json.dumps(dict.fromkeys(range(2001), 1)), "line 1: there are over 2,000 columns"),
        (CLEAN + "x" * 3_000_000, "line 202: the line is over 1,048,576 bytes"),
        (json.dumps(TABLE, default=str), "is one JSON array"),
        (bytes(range(256)) * 9, "is not CSV"),
        (CLEAN.encode("utf-32"), "pass --encoding utf-32"),
        (CLEAN.encode("utf-16")[:-1], "cannot be decoded"),
        (as_parquet()[:-9], "Parquet data is damaged or cut short"),
        (gzip.compress(as_parquet()), "is Parquet, which has to be a plain file"),
        (zipped("a.csv", "b.csv"), "a zip archive of 2 files"),
        (zipped("[Content_Types].xml", "sheet"), "is a spreadsheet"),
        *(
            (SPELLINGS[name][:-30], "damaged or cut short")
            for name in ("gzip", "xz", "zstd", "zip")
        ),
    ],
    ids=range(19),
)
def test_files_that_cannot_be_read_are_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"other.*{cause}"):
        prepared(saved(tmp_path / "other", content))


def test_a_line_without_end_is_refused_without_being_read():
    pieces = iter([b"x" * 2**19] * 1000)
    with pytest.raises(InputError, match="the line is over"):
        streams._check_lengths(next(streams._whole_lines(pieces)), "file", 1)
    assert len(list(pieces)) > 990


@pytest.mark.slow
def test_the_kernels_stay_within_their_arrays():
    code = """
        import pytest, sys
        sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "tests/data/test_values.py"]))
    """
    assert " passed" in python(code, NUMBA_BOUNDSCHECK=1).out

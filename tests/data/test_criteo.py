import gzip
import math

import numpy as np
import pytest

from jagrec.data import criteo, text
from jagrec.data.click_log import COLUMNS, ClickLog
from jagrec.errors import InputError


def parsed_by_hand(content):
    rows = [line.split("\t") for line in content.splitlines()]
    return (
        [int(row[0]) for row in rows],
        [[float(cell) if cell else math.nan for cell in row[1:14]] for row in rows],
        [[int(cell, 16) if cell else -1 for cell in row[14:]] for row in rows],
    )


def assert_reads_as(paths, content):
    log, (labels, numbers, categories) = criteo.read_all(paths), parsed_by_hand(content)
    np.testing.assert_array_equal(log.labels, labels)
    np.testing.assert_array_equal(log.numbers, np.array(numbers, np.float32))
    np.testing.assert_array_equal(log.categories, categories)


@pytest.fixture(params=[1 << 23, 1000], ids=["one block", "many blocks"])
def lines(request, clicks, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", request.param)
    return clicks.read_text().splitlines()[:40]


SPELLINGS = {
    "plain": lambda s: s.encode(),
    "gzip under any name": lambda s: gzip.compress(s.encode()),
    "no last line end": lambda s: s.rstrip("\n").encode(),
    "crlf and bom": lambda s: s.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "utf-16": lambda s: s.encode("utf-16"),
    "blank lines": lambda s: ("\n" + s.replace("\n", "\n\n")).encode(),
    "upper case": lambda s: s.upper().encode(),
    "commas and header": lambda s: ("\t".join(COLUMNS) + "\n" + s).replace("\t", ",").encode(),
    "spaces": lambda s: s.replace("\t", " \t ").encode(),
    "quotes": lambda s: "\n".join(
        '"' + x.replace("\t", '";"') + '"' for x in s.splitlines()
    ).encode(),
    "lines of spaces": lambda s: s.replace("\n", "\n  \n").encode(),
    "trailing separator": lambda s: s.replace("\n", "\t\n").encode(),
    "columns by name": lambda s: "\n".join(
        "\t".join(["id", *line.split("\t")[::-1]]) for line in ["\t".join(COLUMNS), *s.splitlines()]
    ).encode(),
    "NA": lambda s: s.replace("\t\t", "\tNA\t").encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, lines, spelling):
    content = "\n".join(lines) + "\n"
    (tmp_path / "file").write_bytes(SPELLINGS[spelling](content))
    assert_reads_as([tmp_path / "file"] * 2, content * 2)


def with_cell(line, field, cell):
    cells = line.split("\t")
    cells[field] = cell
    return "\t".join(cells)


def test_negative_float_short_and_long_values(tmp_path, lines):
    for i, (field, cell) in enumerate(
        [(1, "-3"), (2, "12.0"), (14, "a"), (15, "f" * 15), (39, "")]
    ):
        lines[i] = with_cell(lines[i], field, cell)
    (tmp_path / "file").write_text("\n".join(lines))
    assert_reads_as([tmp_path / "file"], "\n".join(lines))


def test_labels_may_be_absent_or_blank_only_where_none_are_needed(tmp_path, lines):
    paths = [tmp_path / name for name in ("with", "without", "blank")]
    for path, cut in zip(paths, (0, 2, 1), strict=True):
        path.write_text("\n".join(line[cut:] for line in lines))
    log = ClickLog.join([block.rows for block in criteo.read(paths, labels=False)])
    assert log[:40].fingerprint() == log[40:80].fingerprint() == log[80:].fingerprint()
    with pytest.raises(InputError, match=r"without, line 1: .* no label"):
        criteo.read_all(paths)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda line: line + "\textra", "found 41 fields, but the lines before it have 40"),
        (lambda line: "just text", "found 1 field,"),
        (lambda line: with_cell(line, 0, "2"), r"field 1 \(label\) is '2', but a label is 0 or 1"),
        (lambda line: with_cell(line, 0, ""), r"field 1 \(label\) is ''"),
        (lambda line: with_cell(line, 3, "abc"), r"field 4 \(int_2\) is 'abc', but it must be a"),
        (lambda line: with_cell(line, 3, "4.000"), "field 4 .* thousands separator"),
        (lambda line: with_cell(line, 3, "-0.5"), "field 4 .* whole number"),
        (lambda line: with_cell(line, 3, "1e99"), r"field 4 \(int_2\) is '1e99'"),
        (lambda line: with_cell(line, 14, "6.8E+12"), r"field 15 \(cat_0\) is '6.8E\+12'"),
        (lambda line: with_cell(line, 20, "é"), r"field 21 \(cat_6\) is 'é'"),
        (lambda line: with_cell(line, 39, "f" * 16), r"field 40 \(cat_25\) .* up to 15 digits"),
    ],
)
def test_the_first_bad_line_is_named_with_its_cause(tmp_path, lines, spoil, cause):
    lines[30], lines[35] = spoil(lines[30]), spoil(lines[35])
    (tmp_path / "bad.txt").write_text("\n".join([*lines[:5], "", *lines[5:]]))
    with pytest.raises(InputError, match=f"bad.txt, line 32: {cause}"):
        criteo.read_all([tmp_path / "bad.txt"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\n\n", "is empty"),
        ("\t".join(COLUMNS).encode(), "has no rows"),
        (b"label,I1,I1\n1,2,3\n", "line 1: the header has 2 columns for int_0"),
        (b"user,item\n1,2\n", "line 1: found 2 fields"),
        (bytes(range(128, 256)), "line 1: found 1 field"),
        (b"PAR1....", "is a Parquet file"),
        (gzip.compress(b"1\t2\n" * 100)[:-12], "gzip data is damaged or cut short"),
        (b"x" * 9_000_000, "line 1: the line is over"),
    ],
    ids=range(9),
)
def test_files_of_another_kind_are_refused(tmp_path, content, cause):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(InputError, match=f"other.*{cause}"):
        criteo.read_all([tmp_path / "other"])


def test_the_public_samples(real_data):
    for name in "criteo-kaggle/train.txt", "criteo-terabyte/day_0":
        assert_reads_as([real_data / name], (real_data / name).read_text())
    zipped = real_data / "criteo-terabyte/day_0_head1000.gz"
    assert_reads_as([zipped], gzip.decompress(zipped.read_bytes()).decode())
    unlabelled = criteo.read([real_data / "criteo-kaggle/test.txt"], labels=False)
    assert sum(len(block.rows) for block in unlabelled) == 18_532

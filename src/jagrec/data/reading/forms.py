"""Work out from a delimited file's first lines how it is written."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import pyarrow as pa

from jagrec.data.config import ReadOptions
from jagrec.data.reading import layouts, splitting
from jagrec.data.reading.block import MOST_COLUMNS, check_names, key_of
from jagrec.data.values.numbers import decimal_marks_in
from jagrec.support.errors import InputError, quoted

USUAL_LABELS = ("label", "click", "clicked", "target", "y")
_DELIMITERS = (",", "\t", ";", "|", "::")
_MOST_TITLE_LINES, _HEAD_LINES, _HEAD_BYTES = 50, 300, 1 << 17
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
UNNAMED = re.compile(r"(unnamed column |unnamed: |__index_level_)\d+_*")


class Form(NamedTuple):
    dialect: splitting.Dialect
    names: list[str]
    usual_width: int  # More than the names, if separators end the rows.
    last_header_line: int  # 0 if there is no header.
    decimal_mark: str | None

    def describe(self) -> str:
        header = (
            f"a header on line {self.last_header_line}" if self.last_header_line else "no header"
        )
        comma = ", decimal commas" * (self.decimal_mark == ",")
        return f"text, separated by {self.dialect.delimiter!r}, with {header}{comma}"


class Expected(NamedTuple):
    """What is known of a file's columns before it is read."""

    names: Collection[str] = ()  # A line that has some of them is the header.
    without_header: Sequence[Sequence[str]] = ()  # Orders that a file with no header may have.
    settled: Collection[str] | None = None  # All columns of the schema, once there is one.
    # Then Hive's word for null is a value, and only folders below a name give columns unasked.
    is_format_1: bool = False


class _Reading(NamedTuple):
    """The first rows under one delimiter."""

    dialect: splitting.Dialect
    lines: list[int]
    rows: list[list[str]]
    usual_width: int
    regularity: float


def recognise(text: bytes, origin: str, options: ReadOptions, expected: Expected) -> Form:
    head = b"\n".join(text[: text.find(b"\n", _HEAD_BYTES)].split(b"\n")[:_HEAD_LINES]) + b"\n"
    delimiters = [options.delimiter] if options.delimiter else _DELIMITERS
    readings = [_read(head, splitting.Dialect(d, not options.no_quotes)) for d in delimiters]
    readings = [reading for reading in readings if reading.rows]
    if not readings:
        raise InputError(f"{origin}, line 1: the file is empty, or has no rows.")
    keys = {key_of(name) for name in options.header or expected.names}
    candidates = [(r, i) for r in readings for i in range(len(r.rows[:_MOST_TITLE_LINES]))]
    reading, index = max(candidates, key=lambda pair: _merit(pair[0], pair[1], keys))
    names, line = reading.rows[index], reading.lines[index]
    found = len(keys & set(map(key_of, names)))
    if not found and not options.header:  # "y" and "click" are also values, and then they recur.
        below = {key_of(cell) for row in reading.rows[index + 1 :] for cell in row}
        found = len(set(USUAL_LABELS) & set(map(key_of, names)) - below)

    if options.header:
        names, line = options.header, line if found == len(keys) else 0
    elif not found and (known := _known_names(reading, expected)):
        names, line = known, 0
    elif not found and any(map(_NUMBER.fullmatch, names)):
        check_names([str(i) for i in range(len(names))], f"{origin}, line {line}")
        line, number = next(
            (line, cell)
            for line, row in zip(reading.lines, reading.rows, strict=True)
            for cell in row
            if len(row) == len(names) and _NUMBER.fullmatch(cell)
        )
        raise InputError(
            f"{origin}, line {line}: this is no header, since it has the number {number}, and "
            f"its {len(names)} fields are not Criteo's 40 or MovieLens's 4. Name the columns, as "
            "in --header user,item,clicked."
        )
    if line and index:
        warnings.warn(
            f"{origin}: line {line} is read as the header. What is above it, from "
            f"{quoted(' '.join(reading.rows[0]).strip())} on, is taken for a title.",
            stacklevel=1,
        )
    body = reading.rows[index + 1 :] if line else reading.rows
    while len(names) > 1 and not names[-1] and not any(any(r[len(names) - 1 :]) for r in body):
        names = names[:-1]  # A separator ends each line.
    names = [name or f"unnamed column {i}" for i, name in enumerate(names, 1)]
    check_names(names, f"{origin}, line {line}" if line else "--header")
    mark = options.decimal or _decimal_mark(body, reading.dialect.delimiter)
    return Form(reading.dialect, names, _usual_width(body), line, mark)


def _read(head: bytes, dialect: splitting.Dialect) -> _Reading:
    found = splitting.split(head, 1, dialect, MOST_COLUMNS + 1, is_last=True)
    rows = [found.texts(row) for row in range(len(found.lines))]
    width = _usual_width(rows)
    regularity = sum(len(row) == width > 1 for row in rows) / max(len(rows), 1)
    return _Reading(dialect, found.lines.tolist(), rows, width, regularity)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if len(row) > 1) or Counter([1])
    return max(widths, key=lambda n: (widths[n], n))


def _merit(reading: _Reading, index: int, keys: set[str]) -> tuple[float, ...]:
    """How much a row looks like the header. The first thing that differs decides."""
    row = reading.rows[index]
    matches = sum(cell.casefold() in keys for cell in {" ".join(cell.split()) for cell in row})
    # A title, padded with separators by a spreadsheet, has gaps.
    is_full = all(row[1:-1]) and 2 * sum(map(bool, row)) > len(row)
    fits = len(row) > 1 and (
        len(row) == reading.usual_width or len(row) + 1 == reading.usual_width == _padded(reading)
    )
    return matches, fits, reading.regularity, is_full, -index, len(row)


def _padded(reading: _Reading) -> int:
    """The last row's width, if it ends in a separator."""
    return 0 if reading.rows[-1][-1] else len(reading.rows[-1])


def _known_names(reading: _Reading, expected: Expected) -> list[str] | None:
    """Of a file that has no header."""
    rows = [row for row in reading.rows if len(row) == reading.usual_width]
    if not rows:
        return None
    for names in expected.without_header:
        if len(names) == reading.usual_width:
            return list(names)
    has_names = all(cell[:1].isalpha() for cell in rows[0])
    return None if has_names else layouts.names_for(rows[:20], reading.dialect.delimiter)


def _decimal_mark(rows: list[list[str]], delimiter: str) -> str | None:
    """Between commas, a quoted "1,5" may as well be a list, so it proves nothing of the others."""
    cells = [cell for row in rows for cell in row if "." in cell or "," in cell]
    marks = decimal_marks_in(pa.array(cells, pa.string()))
    if marks == {"."} or (marks == {","} and delimiter != ","):
        return marks.pop()
    is_open = delimiter == ";" or marks == {","}
    return "?" if is_open or (delimiter != "," and _may_part_thousands(rows)) else None


def _may_part_thousands(rows: list[list[str]]) -> bool:
    """Beside 17, 1.786 is as likely to be a whole number."""
    return any(
        any(map(_THOUSANDS.fullmatch, column)) and any(map(str.isdecimal, column))
        for column in itertools.zip_longest(*rows, fillvalue="")
    )

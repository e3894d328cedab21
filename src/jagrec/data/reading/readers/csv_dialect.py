"""Detect a CSV file's delimiter, header and decimal mark from its first lines."""

import itertools
import re
import warnings
from collections import Counter
from typing import NamedTuple

import pyarrow as pa

from jagrec.data.reading import layouts
from jagrec.data.reading.block import MOST_COLUMNS, check_names, key_of
from jagrec.data.reading.data_file import DataFile, Expected
from jagrec.data.reading.readers.csv_splitter import Syntax, split
from jagrec.data.values.numbers import decimal_marks_in
from jagrec.support.errors import InputError, quoted

_DELIMITERS = (",", "\t", ";", "|", "::")
_MOST_TITLE_LINES, _HEAD_LINES, _HEAD_BYTES = 50, 300, 1 << 17
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


class Dialect(NamedTuple):
    syntax: Syntax
    names: list[str]
    usual_width: int  # More than the names, if separators end the rows.
    last_header_line: int  # 0 if there is no header.
    decimal_mark: str | None

    def describe(self) -> str:
        line = self.last_header_line
        header = f"a header on line {line}" if line else "no header"
        comma = ", decimal commas" if self.decimal_mark == "," else ""
        return f"text, separated by {self.syntax.delimiter!r}, with {header}{comma}"


class _Candidate(NamedTuple):
    """The first rows under one delimiter."""

    syntax: Syntax
    lines: list[int]
    rows: list[list[str]]
    usual_width: int
    regularity: float


def detect(file: DataFile) -> Dialect:
    (first_line, text), origin = file.head, file.origin
    options, expected = file.options, file.expected
    head = b"\n".join(text[: text.find(b"\n", _HEAD_BYTES)].split(b"\n")[:_HEAD_LINES]) + b"\n"
    delimiters = [options.delimiter] if options.delimiter else _DELIMITERS
    candidates = [_read(head, first_line, Syntax(d, not options.no_quotes)) for d in delimiters]
    candidates = [candidate for candidate in candidates if candidate.rows]
    if not candidates:
        raise InputError(f"{origin}, line 1: the file is empty, or has no rows.")
    keys = {key_of(name) for name in options.header or expected.names}
    headers = [(r, i) for r in candidates for i in range(len(r.rows[:_MOST_TITLE_LINES]))]
    candidate, index = max(headers, key=lambda pair: _header_score(pair[0], pair[1], keys))
    names, line = candidate.rows[index], candidate.lines[index]
    found = len(keys & set(map(key_of, names)))
    if not found and not options.header:  # "y" and "click" are also values, and then they recur.
        below = {key_of(cell) for row in candidate.rows[index + 1 :] for cell in row}
        found = len(set(layouts.USUAL_LABELS) & set(map(key_of, names)) - below)

    if options.header:
        names, line = options.header, line if found == len(keys) else 0
    elif not found and (known := _known_names(candidate, expected)):
        names, line = known, 0
    elif not found and any(map(_NUMBER.fullmatch, names)):
        check_names([str(i) for i in range(len(names))], f"{origin}, line {line}")
        line, number = next(
            (line, cell)
            for line, row in zip(candidate.lines, candidate.rows, strict=True)
            for cell in row
            if len(row) == len(names) and _NUMBER.fullmatch(cell)
        )
        raise InputError(
            f"{origin}, line {line}: this is not a header, since it has the number {number}, and "
            f"its {len(names)} fields are not Criteo's 40 or MovieLens's 4. Name the columns, as "
            "in --header user,item,clicked."
        )
    if line and index:
        warnings.warn(
            f"{origin}: line {line} is read as the header. What is above it, from "
            f"{quoted(' '.join(candidate.rows[0]).strip())} on, is taken for a title.",
            stacklevel=1,
        )
    body = candidate.rows[index + 1 :] if line else candidate.rows
    while len(names) > 1 and not names[-1] and not any(any(r[len(names) - 1 :]) for r in body):
        names = names[:-1]  # A separator ends each line.
    names = [name or f"unnamed column {i}" for i, name in enumerate(names, 1)]
    check_names(names, f"{origin}, line {line}" if line else "--header")
    mark = options.decimal or _decimal_mark(body, candidate.syntax.delimiter)
    return Dialect(candidate.syntax, names, _usual_width(body), line, mark)


def _read(head: bytes, first_line: int, syntax: Syntax) -> _Candidate:
    found = split(head, first_line, syntax, MOST_COLUMNS + 1, is_last=True)
    rows = [found.texts(row) for row in range(len(found.lines))]
    width = _usual_width(rows)
    regularity = sum(len(row) == width > 1 for row in rows) / max(len(rows), 1)
    return _Candidate(syntax, found.lines.tolist(), rows, width, regularity)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if len(row) > 1) or Counter([1])
    return max(widths, key=lambda n: (widths[n], n))


def _header_score(candidate: _Candidate, index: int, keys: set[str]) -> tuple[float, ...]:
    """Return how much a row looks like the header. The first thing that differs decides."""
    row = candidate.rows[index]
    matches = sum(cell.casefold() in keys for cell in {" ".join(cell.split()) for cell in row})
    # A title, padded with separators by a spreadsheet, has gaps.
    is_full = all(row[1:-1]) and 2 * sum(map(bool, row)) > len(row)
    fits = len(row) > 1 and (
        len(row) == candidate.usual_width
        or len(row) + 1 == candidate.usual_width == _padded(candidate)
    )
    return matches, fits, candidate.regularity, is_full, -index, len(row)


def _padded(candidate: _Candidate) -> int:
    """Return the last row's width, if it ends in a separator."""
    return 0 if candidate.rows[-1][-1] else len(candidate.rows[-1])


def _known_names(candidate: _Candidate, expected: Expected) -> list[str] | None:
    """Return the columns of a file that has no header, if they are known."""
    rows = [row for row in candidate.rows if len(row) == candidate.usual_width]
    if not rows:
        return None
    for names in expected.without_header:
        if len(names) == candidate.usual_width:
            return list(names)
    has_names = all(cell[:1].isalpha() for cell in rows[0])
    return None if has_names else layouts.names_for(rows[:20], candidate.syntax.delimiter)


def _decimal_mark(rows: list[list[str]], delimiter: str) -> str | None:
    """Infer the mark, or "?" if unclear. Between commas, a quoted "1,5" may be a list."""
    cells = [cell for row in rows for cell in row if "." in cell or "," in cell]
    marks = decimal_marks_in(pa.array(cells, pa.string()))
    if marks == {"."} or (marks == {","} and delimiter != ","):
        return marks.pop()
    is_open = delimiter == ";" or marks == {","}
    return "?" if is_open or (delimiter != "," and _may_have_thousands(rows)) else None


def _may_have_thousands(rows: list[list[str]]) -> bool:
    """Whether a column has both 17 and 1.786, in which the point may separate thousands."""
    return any(
        any(map(_THOUSANDS.fullmatch, column)) and any(map(str.isdecimal, column))
        for column in itertools.zip_longest(*rows, fillvalue="")
    )

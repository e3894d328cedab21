"""CSV and its kin."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from jagrec.data.config import ReadOptions
from jagrec.data.reading import forms, layouts, splitting
from jagrec.data.reading.block import Block, Fault
from jagrec.data.reading.streams import Chunk
from jagrec.data.values.cells import StringColumn
from jagrec.support.errors import InputError


def read(
    first: Chunk,
    others: Iterator[Chunk],
    origin: str,
    options: ReadOptions,
    expected: forms.Expected,
) -> Iterator[Block]:
    form = forms.recognise(first.text, origin, options, expected)
    is_guessed = not (form.last_header_line or options.header)
    for number, rows in enumerate(_rows(itertools.chain([first], others), form)):
        is_body = rows.lines > form.last_header_line
        is_odd = _are_odd(rows, form, options.multiline_cells)
        faults = [_fault(rows, row, form) for row in np.flatnonzero(is_body & is_odd).tolist()]
        is_kept = is_body & ~is_odd
        kept = slice(None) if is_kept.all() else np.flatnonzero(is_kept)
        columns = {n: functools.partial(_cells, rows, i, kept) for i, n in enumerate(form.names)}
        block = Block(
            origin, form.describe(), columns, rows.lines[kept], "line", faults, form.decimal_mark
        )
        if number == 0 and form.names == layouts.CRITEO_COLUMNS[1:] and is_guessed:
            _check_for_a_lost_column(block)
        yield block


def _rows(chunks: Iterator[Chunk], form: forms.Form) -> Iterator[splitting.Rows]:
    text, line = b"", 1
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
        assert chunk is not None
        text += chunk.text
        if following is None and len(form.names) == 1:
            text = text.rstrip() and text.rstrip() + b"\n"
        while text:
            rows = splitting.split(text, line, form.dialect, len(form.names), following is None)
            if rows.next_line == line:
                break
            text, line = rows.rest, rows.next_line
            yield rows


def _are_odd(rows: splitting.Rows, form: forms.Form, trusts_quotes: bool) -> np.ndarray:
    flags = rows.flags & ~splitting.MAY_HIDE_ROWS if trusts_quotes else rows.flags
    is_odd = (rows.widths < len(form.names)) | (flags > 0)
    # An extra cell that is empty may be the last one, pushed out by a separator within another.
    wide = np.flatnonzero(rows.widths > max(form.usual_width, len(form.names)))
    is_odd[wide] |= (rows.ends[:, wide] > rows.starts[:, wide]).any(axis=0)
    return is_odd


def _cells(rows: splitting.Rows, column: int, kept: slice | np.ndarray) -> StringColumn:
    return rows.column(column)[kept]


def _fault(rows: splitting.Rows, row: int, form: forms.Form) -> Fault:
    width, wanted = int(rows.widths[row]), len(form.names)
    if rows.flags[row] & splitting.OPEN_QUOTE:
        cause = (
            'a quote opens here and is not closed. Within a quoted cell, write " as "". If the '
            "file does not quote cells, pass --no-quotes."
        )
    elif rows.flags[row] == splitting.MAY_HIDE_ROWS and width in (wanted, form.usual_width):
        cause = (
            "a cell in quotes spans lines that look like rows. If the quote is a stray one, remove "
            "it, or pass --no-quotes. If it is one cell, pass --multiline-cells."
        )
    else:
        holder = "the header has" if form.last_header_line else "the file has"
        hint = " Put a cell that holds the separator in quotes." * (width > wanted)
        if width == form.usual_width == wanted + 1:
            hint = " So do most rows. If they start with a row's name, as R writes, name that too."
        cause = f"found {width} field{'s' * (width > 1)}, but {holder} {wanted}.{hint}"
    return int(rows.lines[row]), cause


def _check_for_a_lost_column(block: Block) -> None:
    first = block.cells(layouts.CRITEO_COLUMNS[1])[:1000].to_arrow().to_pylist()
    if len(first) >= 20 and set(first) == {"0", "1"}:
        raise InputError(
            f"{block.origin} has 39 fields, as Criteo's rows with no label do, but its first looks "
            "like a label. Restore the field that is missing, or name the columns with --header."
        )

"""CSV, TSV and other delimited text."""

import itertools
import re
import warnings
from collections.abc import Iterator

import numpy as np

from jagrec.data.reading import layouts
from jagrec.data.reading.block import Block, Fault
from jagrec.data.reading.data_file import DataFile
from jagrec.data.reading.readers.csv_dialect import Dialect, detect
from jagrec.data.reading.readers.csv_splitter import MAY_HIDE_ROWS, OPEN_QUOTE, Rows, split
from jagrec.data.values.base import TextValues
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.numbers import parse_numbers
from jagrec.support.errors import InputError

SUFFIXES = "csv", "tsv", "txt", "dat", "data", "inter"
_TOTALS = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def recognises(file: DataFile) -> bool:
    return True


def read(file: DataFile) -> Iterator[Block]:
    if not file.head.text:
        return
    dialect = detect(file)
    names, mark = dialect.names, dialect.decimal_mark
    is_guessed = not (dialect.last_header_line or file.options.header)
    for number, (rows, is_last) in enumerate(_rows(file, dialect)):
        is_body = rows.lines > dialect.last_header_line
        is_bad = _are_malformed(rows, dialect, file.options.multiline_cells)
        faults = [_fault(rows, row, dialect) for row in np.flatnonzero(is_body & is_bad).tolist()]
        kept = np.flatnonzero(is_body & ~is_bad)
        if file.expected.only_examples:
            kept = _without_blanks(rows, kept)
            kept = _without_totals(rows, kept, file.origin) if is_last else kept
        columns = {name: TextValues(rows.column(i)) for i, name in enumerate(names)}
        block = Block(file.origin, dialect.describe(), columns, rows.lines, "line", faults, mark)
        block = block.take(kept) if len(kept) < len(block) else block
        if number == 0 and names == layouts.CRITEO_COLUMNS[1:] and is_guessed:
            _check_for_a_lost_column(block)
        yield block


def _rows(file: DataFile, dialect: Dialect) -> Iterator[tuple[Rows, bool]]:
    """Yield runs of rows, and whether each is the file's last."""
    text, line, width = b"", file.head.first_line, len(dialect.names)
    for chunk, following in itertools.pairwise(itertools.chain(file.chunks(), [None])):
        assert chunk is not None
        text += chunk.text
        # A last line without a line end comes alone, and a row of totals is known by the others.
        if following and following.text.count(b"\n") == 1 and len(text) == len(chunk.text):
            continue
        if following is None and width == 1:
            text = text.rstrip() and text.rstrip() + b"\n"
        while text:
            rows = split(text, line, dialect.syntax, width, is_last=following is None)
            if rows.next_line == line:
                break
            text, line = rows.rest, rows.next_line
            yield rows, following is None and not text.strip()


def _are_malformed(rows: Rows, dialect: Dialect, trusts_quotes: bool) -> np.ndarray:
    flags = rows.flags & ~MAY_HIDE_ROWS if trusts_quotes else rows.flags
    is_bad = (rows.widths < len(dialect.names)) | (flags > 0)
    # An extra cell that is empty may be the last one, pushed out by a separator within another.
    wide = np.flatnonzero(rows.widths > max(dialect.usual_width, len(dialect.names)))
    is_bad[wide] |= (rows.ends[:, wide] > rows.starts[:, wide]).any(axis=0)
    return is_bad


def _fault(rows: Rows, row: int, dialect: Dialect) -> Fault:
    width, wanted = int(rows.widths[row]), len(dialect.names)
    if rows.flags[row] & OPEN_QUOTE:
        cause = (
            'a quote opens here and is not closed. Within a quoted cell, write " as "". If the '
            "file does not quote cells, pass --no-quotes."
        )
    elif rows.flags[row] == MAY_HIDE_ROWS and width in (wanted, dialect.usual_width):
        cause = (
            "a cell in quotes spans lines that look like rows. If the quote is a stray one, remove "
            "it, or pass --no-quotes. If it is one cell, pass --multiline-cells."
        )
    else:
        holder = "the header has" if dialect.last_header_line else "the file has"
        hint = " Put a cell that holds the separator in quotes." if width > wanted else ""
        if width == dialect.usual_width == wanted + 1:
            hint = " So do most rows. If they start with a row's name, as R writes, name that too."
        cause = f"found {width} {'fields' if width > 1 else 'field'}, but {holder} {wanted}.{hint}"
    return int(rows.lines[row]), cause


def _without_blanks(rows: Rows, kept: np.ndarray) -> np.ndarray:
    """Drop the rows of bare separators that spreadsheets leave."""
    columns, blank = list(map(rows.column, range(len(rows.starts)))), kept
    for cells in columns:
        if not len(blank := blank[cells[blank].are_empty()]):
            break
    return np.setdiff1d(kept, blank) if len(blank) else kept


def _without_totals(rows: Rows, kept: np.ndarray, origin: str) -> np.ndarray:
    columns = list(map(rows.column, range(len(rows.starts))))
    # The word alone may be a value, such as a brand. So the row has to be unlike the others.
    if len(kept) < 2 or not _TOTALS.fullmatch(word := columns[0][kept[-1:]].to_list()[0]):
        return kept
    is_new_word = columns[0][kept].to_list().count(word) == 1
    if not is_new_word or not any(_ends_in_a_gap_or_a_sum(cells[kept]) for cells in columns):
        return kept
    line = rows.lines[kept[-1]]
    message = f"{origin}, line {line} is taken for a row of totals, and is left out."
    warnings.warn(message, stacklevel=1)
    return kept[:-1]


def _ends_in_a_gap_or_a_sum(cells: StringColumn) -> bool:
    is_empty, values = cells.are_empty(), parse_numbers(cells, None).values
    is_a_sum = values[-1] > 0 and values[-1] >= 0.99 * np.nansum(np.abs(values[:-1]))
    return bool(is_empty[-1] and not is_empty[:-1].any()) or bool(is_a_sum)


def _check_for_a_lost_column(block: Block) -> None:
    first = block.values(layouts.CRITEO_COLUMNS[1]).texts()[:1000].to_list()
    if len(first) >= 20 and set(first) == {"0", "1"}:
        raise InputError(
            f"{block.origin} has 39 fields, as Criteo's rows with no label do, but its first looks "
            "like a label. Restore the field that is missing, or name the columns with --header."
        )

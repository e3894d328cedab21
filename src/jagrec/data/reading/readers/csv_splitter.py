"""Split delimited text into cells.

Arrow's reader cannot name the line of a row, take "::", find a quote behind a space, or tell a
stray quote from one that opens a cell. Any file may need one of those.
"""

from typing import NamedTuple

import numpy as np

from jagrec.data.reading.streams import LONGEST_LINE
from jagrec.data.values.cells import PLAIN_BYTES, StringColumn
from jagrec.support.jit import array_kernel, bytes_within, inlined, lowest_bit

# What is wrong with a row.
OPEN_QUOTE, HAS_MORE_CELLS, MAY_HIDE_ROWS = 1, 2, 4
_MOST_CELLS = 1 << 20
_NEWLINE, _SPACE, _TAB, _QUOTE = b'\n \t"'
_UNFINISHED, _LITERAL, _UNCLOSED = -1, -2, -3
_IS_DIRTY = np.array([byte not in PLAIN_BYTES for byte in range(256)], np.uint8)
_PLAIN_RUNS = tuple(
    np.flatnonzero(np.diff(_IS_DIRTY)).tolist()
)  # The byte before each, and its last.
_AT_ONCE = 16


class Rows(NamedTuple):
    data: np.ndarray
    starts: np.ndarray  # [columns, capacity]; for a row with too few cells, the rest is undefined
    ends: np.ndarray
    is_dirty: np.ndarray  # [columns + 1]: whether it has a byte that is not in PLAIN_BYTES
    lines: np.ndarray  # [rows]
    widths: np.ndarray  # How many cells each row has.
    flags: np.ndarray
    rest: bytes  # What was not cut: for lack of room, or since it ends inside quotes.
    next_line: int

    def column(self, index: int) -> StringColumn:
        rows = len(self.lines)
        spans = self.starts[index, :rows], self.ends[index, :rows]
        return StringColumn(self.data, *spans, is_plain=not self.is_dirty[index])

    def texts(self, row: int) -> list[str]:
        count = min(self.widths[row], len(self.starts))
        spans = zip(self.starts[:count, row].tolist(), self.ends[:count, row].tolist(), strict=True)
        return [self.data[start:end].tobytes().decode().strip() for start, end in spans]


class Syntax(NamedTuple):
    delimiter: str
    has_quotes: bool = True


def split(text: bytes, line: int, syntax: Syntax, columns: int, is_last: bool) -> Rows:
    """Split whole lines. Blank ones are not rows, except in a file of one column."""
    capacity = min(len(text), _MOST_CELLS // columns) | 1  # Odd, to spread over the cache's sets.
    starts, ends = np.empty((2, columns, capacity), np.int64)
    about_rows, is_dirty = np.empty((3, capacity), np.int64), np.zeros(columns + 1, np.uint8)
    # Doubled quotes are undone in place.
    data = np.frombuffer(bytearray(text), np.uint8)
    delimiter = syntax.delimiter
    marks = ord(delimiter[0]), len(delimiter), syntax.has_quotes and len(delimiter) == 1
    rows, used, line = _split(data, *marks, is_last, line, starts, ends, about_rows, is_dirty)
    lines, widths, flags = about_rows[:, :rows]
    return Rows(data, starts, ends, is_dirty, lines, widths, flags, text[used:], line)


@inlined
def _closing_quote(data: np.ndarray, opening: int, delimiter: int, is_last: bool) -> int:
    at, crosses_lines = opening + 1, False
    while at < len(data) and (data[at] != _QUOTE or data[at + 1] == _QUOTE):
        crosses_lines |= data[at] == _NEWLINE
        at += 1 + (data[at] == _QUOTE)
        if at - opening > LONGEST_LINE:
            return _UNCLOSED
    if at >= len(data):
        return _UNCLOSED if is_last else _UNFINISHED
    after = at + 1
    while data[after] == _SPACE and delimiter != _SPACE:
        after += 1
    if data[after] == delimiter or data[after] == _NEWLINE:
        return at
    return _UNCLOSED if crosses_lines else _LITERAL  # As in: "Weird Al" Yankovic


@inlined
def _skip_to_a_mark(data: np.ndarray, at: int, delimiter: int) -> tuple[int, bool]:
    """Go on to a delimiter, a line's end, or near the data's. Say if a byte was dirty."""
    length, odd = _AT_ONCE, 0
    while length == _AT_ONCE and at + _AT_ONCE <= len(data):
        marks = bytes_within(data, at, delimiter, delimiter) | bytes_within(
            data, at, _NEWLINE, _NEWLINE
        )
        length, plain = lowest_bit(marks | 1 << _AT_ONCE), 0
        for k in range(0, len(_PLAIN_RUNS), 2):
            plain |= bytes_within(data, at, _PLAIN_RUNS[k] + 1, _PLAIN_RUNS[k + 1])
        at, odd = at + length, odd | ~plain & (1 << length) - 1
    return at, odd != 0


@array_kernel("uint8[]! int64 int64 boolean boolean int64 int64[,]! int64[,]! int64[,]! uint8[]!")
def _split(
    data: np.ndarray,
    delimiter: int,
    delimiter_width: int,
    has_quotes: bool,
    is_last: bool,
    line: int,
    starts: np.ndarray,
    ends: np.ndarray,
    about_rows: np.ndarray,
    is_dirty: np.ndarray,
) -> tuple[int, int, int]:
    columns, capacity = starts.shape
    rows = at = 0
    while at < len(data) and rows < capacity:
        row_start, width, flags, newlines = at, 0, 0, 0
        is_blank = True
        while True:
            while (data[at] == _SPACE or data[at] == _TAB) and data[at] != delimiter:
                at += 1
            start, closing = at, _LITERAL
            if data[at] == _QUOTE and has_quotes:
                closing = _closing_quote(data, at, delimiter, is_last)
                if closing == _UNFINISHED:
                    return rows, row_start, line
                flags |= OPEN_QUOTE * (closing == _UNCLOSED)
            end, inner_lines, inner_delimiters, dirty = start, 0, 0, 0
            if closing >= 0:
                at += 1
                while at < closing:
                    data[end] = data[at]
                    dirty |= _IS_DIRTY[data[at]]
                    inner_lines += data[at] == _NEWLINE
                    inner_delimiters += data[at] == delimiter
                    at, end = at + 1 + (data[at] == _QUOTE), end + 1
                if columns > 2 and 0 < inner_lines * (columns - 1) == inner_delimiters:
                    flags |= MAY_HIDE_ROWS
                at, newlines = at + 1, newlines + inner_lines
            at, is_odd = _skip_to_a_mark(data, at, delimiter)
            dirty |= is_odd
            while True:
                byte = data[np.uint64(at)]
                if byte == _NEWLINE or (
                    byte == delimiter and data[at + delimiter_width - 1] == byte
                ):
                    break
                dirty |= _IS_DIRTY[byte]
                at += 1
            is_dirty[min(width, columns)] |= dirty
            if closing < 0:
                end = at
                while end > start and data[end - 1] == _SPACE:
                    end -= 1
            if width < columns:
                starts[width, rows], ends[width, rows] = start, end
            elif end > start:
                flags |= HAS_MORE_CELLS
            is_blank = width == 0 and at == start and columns > 1
            width += 1
            if data[at] == _NEWLINE:
                break
            at += delimiter_width
        about_rows[0, rows], about_rows[1, rows], about_rows[2, rows] = line, width, flags
        rows += not is_blank
        at, line = at + 1, line + newlines + 1
    return rows, at, line

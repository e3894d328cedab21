"""Clean text, so that a value has one spelling: no padding, no "NA", and 12 for 12.0."""

import decimal
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.id_rules import LATEST, IdRules
from jagrec.data.values.cells import PLAIN_BYTES, StringColumn
from jagrec.support.jit import array_kernel, inlined

# Bits that say what `clean` saw in a cell.
_IS_ITEM, IS_BRACKETED, HAS_SEPARATOR = 1, 2, 4
_NOT_ASCII, _MAY_HAVE_EXPONENT, _IS_TRUTH, _NEEDS_A_LOOK = 8, 16, 32, 64
_FIRST_WORD = 256  # Above a cell's flags, there is a bit for each word of MISSING.

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "null", "NULL", "None", "\\N")
ALL_WORDS = (_FIRST_WORD << len(MISSING)) - _FIRST_WORD
KEEP_ALL = np.array([ALL_WORDS])
_MISSING_WORDS = tuple(int.from_bytes(word.encode()) for word in MISSING)
_TRUTHS = ("true", "True", "TRUE", "false", "False", "FALSE")
_TRUTH_WORDS = tuple(int.from_bytes(word.encode()) for word in _TRUTHS)
_SPACE, _TAB, _POINT, _COMMA, _ZERO, _NINE, _MINUS, _PLUS = b" \t.,09-+"
_OPEN, _CLOSE, _OPEN_BRACE, _CLOSE_BRACE, _COLON = b"[]{}:"
_QUOTE, _APOSTROPHE, _E = b"\"'e"
# With neither a point nor a plus, 1e5 may be hexadecimal.
_EXPONENT = re.compile(r"-?[0-9](\.[0-9]+[eE]\+?|[eE]\+)[0-9]{1,2}")
LARGEST_UNROUNDED = 10**11  # From here on, spreadsheets write numbers with an exponent.
LARGEST_EXACT_FLOAT = 2**53

NormalForm = Literal["NFC", "NFD"]
Normalizer = Callable[[list[str]], list[str]]
_NO_WORDS, NO_ROWS = np.zeros(1, np.int64), np.zeros(0, np.int64)


class Cleaned(NamedTuple):
    cells: StringColumn  # Missing ones are empty.
    flags: np.ndarray  # [n] uint8
    seen: int  # The flags of all cells, and the words of MISSING that any of them was.

    def filtered(self, rows: slice | np.ndarray) -> "Cleaned":
        return Cleaned(self.cells[rows], self.flags[rows], self.seen)

    def emptied(self, are_chosen: np.ndarray) -> "Cleaned":
        data, starts, ends = self.cells.data, self.cells.starts, self.cells.ends
        cells = StringColumn(data, starts, np.where(are_chosen, starts, ends))
        return Cleaned(cells, self.flags * ~are_chosen, self.seen)


def normalized(texts: list[str], form: NormalForm = "NFC") -> list[str]:
    """Normalize accents in Python, since what Arrow calls NFC depends on its version."""
    return [unicodedata.normalize(form, text) for text in texts]


def bits_of(words: Iterable[str]) -> int:
    return sum(_FIRST_WORD << MISSING.index(word) for word in words)


def words_in(bits: int) -> list[str]:
    return [word for i, word in enumerate(MISSING) if bits & _FIRST_WORD << i]


def clean(
    cells: StringColumn,
    decimal_mark: str | None = None,
    separator: str = "|",
    kept: np.ndarray = _NO_WORDS,
) -> Cleaned:
    """Trim the cells, empty the missing ones, and strip the zero fractions of whole numbers.

    `kept` has, for each equal run of cells, the bits of the words in MISSING that are values there.
    """
    count = len(cells.starts)
    if cells.is_plain and ord(separator) not in PLAIN_BYTES:
        return Cleaned(cells, np.zeros(count, np.uint8), 0)
    starts, ends = np.empty(count, np.int64), np.empty(count, np.int64)
    flags = np.empty(count, np.uint8)
    spans, mark = (cells.data, cells.starts, cells.ends), ord(decimal_mark or ".")
    seen = _clean(*spans, _byte_flags(separator), mark, kept, starts, ends, flags)
    return Cleaned(StringColumn(cells.data, starts, ends), flags, seen)


def canonical_ids(
    column: Cleaned, normalize: Normalizer = normalized, rules: IdRules = LATEST
) -> tuple[StringColumn, np.ndarray]:
    """Return the cells as ids, and the rows of those whose last digits an exponent has lost."""
    cells, rounded = column.cells, []
    if column.seen & _NOT_ASCII:
        rows = np.flatnonzero(column.flags & _NOT_ASCII)
        spaced = compute.replace_substring(cells[rows].to_arrow(), "\N{NO-BREAK SPACE}", " ")
        distinct = spaced.dictionary_encode()
        normal = StringColumn.of(normalize(distinct.dictionary.to_pylist()))
        cells = cells.replaced(rows, normal[distinct.indices.to_numpy()])
    if column.seen & _IS_TRUTH:
        rows = np.flatnonzero(column.flags & _IS_TRUTH)
        is_true = cells.ends[rows] - cells.starts[rows] == len("true")
        cells = cells.replaced(rows, StringColumn.of(["0", "1"])[is_true.astype(int)])
    if column.seen & _MAY_HAVE_EXPONENT:
        rows = np.flatnonzero(column.flags & _MAY_HAVE_EXPONENT)
        texts = cells[rows].to_list()
        for i, text in enumerate(texts):
            if not _EXPONENT.fullmatch(text) or not (rules.reads_all_exponents or "+" in text):
                continue
            if (number := decimal.Decimal(text)) == int(number):
                texts[i], size = str(int(number)), abs(int(number))
                is_inexact = size > LARGEST_EXACT_FLOAT and rules.reads_all_exponents
                if is_inexact or (size >= LARGEST_UNROUNDED and number.as_tuple().exponent):
                    rounded.append(rows[i])
        cells = cells.replaced(rows, StringColumn.of(texts))
    return cells, np.array(rounded) if rounded else NO_ROWS


def split_lists(
    column: Cleaned, separator: str, are_items: np.ndarray | None = None
) -> tuple[StringColumn, np.ndarray]:
    """Return the items of lists that are written as text, and the row of each.

    A list is a|b, or [a, b] as pandas and JSON write it, [a b] as NumPy does, or {a,b} as
    PostgreSQL does. Cells that `are_items` already stay whole.
    """
    cells = column.cells
    flags = column.flags if are_items is None else np.where(are_items, _IS_ITEM, column.flags)
    most = int((cells.ends - cells.starts).sum()) // 2 + len(cells)
    starts, ends, rows = np.empty((3, most), np.int64)
    count = _split(cells.data, cells.starts, cells.ends, flags, ord(separator), starts, ends, rows)
    return StringColumn(cells.data, starts[:count], ends[:count]), rows[:count]


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return compute.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


@functools.cache
def _byte_flags(separator: str) -> np.ndarray:
    flags = np.zeros(256, np.uint8)
    flags[0x80:] = _NOT_ASCII | _NEEDS_A_LOOK
    flags[list(b" \t.,[{NnTtFs")] = _NEEDS_A_LOOK
    flags[_PLUS] = _MAY_HAVE_EXPONENT
    flags[ord(separator)] |= HAS_SEPARATOR
    return flags


@inlined
def _trimmed(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    while start < end:
        if data[start] == _SPACE or data[start] == _TAB:
            start += 1
        elif data[end - 1] == _SPACE or data[end - 1] == _TAB:
            end -= 1
        elif data[start] == 0xC2 and data[start + 1] == 0xA0:  # A no-break space.
            start += 2
        elif data[end - 1] == 0xA0 and data[end - 2] == 0xC2:
            end -= 2
        else:
            break
    return start, end


@inlined
def _end_of_whole_number(data: np.ndarray, start: int, end: int, decimal_mark: int) -> int:
    """Where 12.00 ends as 12. For any other text, `end`."""
    mark = end - 1
    while mark > start and data[mark] == _ZERO:
        mark -= 1
    may_be_thousand = decimal_mark != _POINT and end - mark == 4
    is_mark = not may_be_thousand if data[mark] == _POINT else data[mark] == decimal_mark == _COMMA
    first = start + (data[start] == _MINUS)
    if not is_mark or mark <= first or mark == end - 1:
        return end
    for k in range(first, mark):
        if not _ZERO <= data[k] <= _NINE:
            return end
    return mark


@inlined
def _may_have_exponent(data: np.ndarray, start: int, end: int) -> bool:
    """Whether the text is shaped like 1.785e4."""
    if end - start < 5 or data[start + 1 + (data[start] == _MINUS)] != _POINT:
        return False
    return data[end - 2] | 32 == _E or data[end - 3] | 32 == _E


@inlined
def _is_bracketed(data: np.ndarray, start: int, end: int) -> bool:
    if data[start] != _OPEN_BRACE:
        return data[start] == _OPEN and data[end - 1] == _CLOSE
    at = start
    while at < end and data[at] != _COLON:  # With one, it is an object.
        at += 1
    return at == end and data[end - 1] == _CLOSE_BRACE


@array_kernel("uint8[] int64[] int64[] uint8[] int64 int64[] int64[]! int64[]! uint8[]!")
def _clean(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    byte_flags: np.ndarray,
    decimal_mark: int,
    kept: np.ndarray,
    new_starts: np.ndarray,
    new_ends: np.ndarray,
    flags: np.ndarray,
) -> int:
    seen = 0
    for i in range(len(starts)):
        start, end, found = starts[i], ends[i], 0
        if end - start <= 8 and start + 8 <= len(data):  # A fixed count needs no branch.
            for k in range(8):
                found |= byte_flags[data[np.uint64(start + k)]] * (k < end - start)
        else:
            for k in range(start, end):
                found |= byte_flags[data[np.uint64(k)]]
        if found & _NEEDS_A_LOOK:
            start, end = _trimmed(data, start, end)
            word = 0
            for k in range(start, end if end - start <= 5 else start):
                word = word << 8 | data[k]
            if start == end:
                found = 0
            elif word in _MISSING_WORDS:
                bit = 0
                for k in range(len(_MISSING_WORDS)):
                    bit |= (_FIRST_WORD << k) * (_MISSING_WORDS[k] == word)
                seen |= bit
                if not kept[i * len(kept) // len(starts)] & bit:
                    end, found = start, 0
            elif word in _TRUTH_WORDS:
                found |= _IS_TRUTH
            elif _is_bracketed(data, start, end):
                found |= IS_BRACKETED
            else:
                found |= _MAY_HAVE_EXPONENT * _may_have_exponent(data, start, end)
                end = _end_of_whole_number(data, start, end, decimal_mark)
        new_starts[i], new_ends[i], flags[i] = start, end, found
        seen |= found
    return seen


@array_kernel("uint8[] int64[] int64[] uint8[] int64 int64[]! int64[]! int64[]!")
def _split(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    flags: np.ndarray,
    separator: int,
    item_starts: np.ndarray,
    item_ends: np.ndarray,
    rows: np.ndarray,
) -> int:
    count = 0
    for i in range(len(starts)):
        at, end = starts[i], ends[i]
        is_bracketed = flags[i] & IS_BRACKETED != 0
        between = -1 if flags[i] == _IS_ITEM else separator
        if is_bracketed:
            at, end, between = at + 1, end - 1, _SPACE
            for k in range(at, end):
                between = _COMMA if data[k] == _COMMA else between
        while at < end:
            stop = between
            if data[at] == between or (is_bracketed and data[at] <= _SPACE):
                at += 1
                continue
            if is_bracketed and (data[at] == _QUOTE or data[at] == _APOSTROPHE):
                stop = data[at]
                at += 1
            item_starts[count], rows[count] = at, i
            while at < end and data[at] != stop:
                at += 1
            item_ends[count] = at - (at > item_starts[count] and data[at - 1] < _SPACE)
            count += 1
            at += 1
    return count

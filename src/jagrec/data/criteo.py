"""Criteo's Kaggle and Terabyte text: a label, 13 integers and 26 hexadecimal values on a line."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv

from jagrec.data.click_log import (
    CATEGORICAL_COLUMNS,
    COLUMNS,
    LABEL,
    MISSING,
    NUMERIC_COLUMNS,
    ClickLog,
)
from jagrec.data.text import TextBlock, check_readable, read_blocks
from jagrec.errors import InputError

_LAYOUT = "Criteo's layout has 40, separated by tabs: a label, 13 integers, 26 hexadecimal values"
_KAGGLE_NAMES = (LABEL, *(f"i{i}" for i in range(1, 14)), *(f"c{i}" for i in range(1, 27)))
_NAMES = dict(zip(COLUMNS + _KAGGLE_NAMES, COLUMNS * 2, strict=True))
_LINE_END = "line end"  # The field after a separator that ends every line.
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_MOST_DIGITS = 15  # So that every value is a positive int64.
_DIGITS = np.full(256, 255, np.uint8)
_DIGITS[list(b"0123456789abcdef")] = _DIGITS[list(b"0123456789ABCDEF")] = range(16)


class Block(NamedTuple):
    path: Path
    rows: ClickLog
    cells: pa.Table  # the same rows as they were written


class _Form(NamedTuple):
    delimiter: str
    columns: tuple[str, ...]
    has_header: bool


class _BadCell(Exception):
    def __init__(self, wrong: np.ndarray, cause: str) -> None:
        self.row, self.cause = int(wrong.argmax()), cause


def read_all(paths: Sequence[Path]) -> ClickLog:
    return ClickLog.join([block.rows for block in read(paths, labels=True)])


def read(paths: Sequence[Path], labels: bool) -> Iterator[Block]:
    """The files' rows in order. Without `labels` that column may be absent, and is not read."""
    for path in paths:
        check_readable(path)
    for path in paths:
        form, rows = None, 0
        for text in read_blocks(path):
            if form is None and (first := next(text.lines(), None)):
                form = _recognise(text, *first, labels)
                if form.has_header:
                    text = text._replace(text=text.text.replace(first[1], "", 1))
            if form is not None and text.text.strip("\n"):
                block = _parse(text, form, labels)
                _warn_of_doubts(text, form, block, is_first=not rows)
                rows += len(block.rows)
                yield block
        if not rows:
            raise InputError(f"{path}, line 1: the file is empty, or has no rows.")


def to_text(log: ClickLog) -> bytes:
    """Rows of whole numbers and 32-bit values, as Criteo writes them."""
    columns = [pa.array(log.labels)]
    columns += [pa.array(x, from_pandas=True).cast(pa.int64()) for x in log.numbers.T]
    for values in log.categories.T:
        digits = np.frombuffer(values.astype(">u4").tobytes().hex().encode(), "S8")
        columns.append(pa.array(digits, pa.binary(), mask=values == MISSING).cast(pa.string()))
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    text = pa.BufferOutputStream()
    csv.write_csv(pa.table(columns, names=COLUMNS), text, options)
    return text.getvalue().to_pybytes()


def _recognise(text: TextBlock, number: int, line: str, labels: bool) -> _Form:
    delimiter = max("\t,;", key=line.count)
    cells = [cell.strip(' "').lower() for cell in line.split(delimiter)]
    named = [_NAMES.get(cell, f"field {i}") for i, cell in enumerate(cells)]
    # C1 is also a hexadecimal value, so only the numbers' names mark a header.
    if any(name in NUMERIC_COLUMNS for name in named):
        for name in COLUMNS if labels else COLUMNS[1:]:
            if (count := named.count(name)) != 1:
                raise text.error(number, f"the header has {count} columns for {name}, not one.")
        return _Form(delimiter, tuple(named), has_header=True)
    if len(cells) == len(COLUMNS) + 1 and not cells[-1]:
        return _Form(delimiter, (*COLUMNS, _LINE_END), has_header=False)
    if len(cells) not in (len(COLUMNS), len(COLUMNS) - 1):
        raise text.error(number, f"found {_fields(len(cells))}, but {_LAYOUT}.")
    if labels and len(cells) < len(COLUMNS):
        raise text.error(
            number, f"found {len(cells)} fields, so there is no label. Only 'predict' needs none."
        )
    return _Form(delimiter, COLUMNS[-len(cells) :], has_header=False)


def _parse(text: TextBlock, form: _Form, labels: bool) -> Block:
    cells = _split(text, form)
    converters = {LABEL: _labels} if labels else {}
    converters |= dict.fromkeys(NUMERIC_COLUMNS, _numbers)
    converters |= dict.fromkeys(CATEGORICAL_COLUMNS, _categories)
    if _LINE_END in form.columns:
        converters[_LINE_END] = _nothing
    is_padded = " " in text.text or '"' in text.text
    values, faults = {LABEL: np.full(len(cells), MISSING, np.int8)}, []
    for name, convert in converters.items():
        column = cells[name].combine_chunks()
        try:
            values[name] = convert(_trimmed(column) if is_padded else column)
        except _BadCell as fault:
            faults.append((fault.row, form.columns.index(name), fault.cause))
    if faults:
        row, field, cause = min(faults)
        number, line = next(itertools.islice(text.lines(), row, None))
        cell = line.split(form.delimiter)[field]
        shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
        raise text.error(number, f"field {field + 1} ({form.columns[field]}) is {shown}, {cause}.")
    rows = ClickLog(
        values[LABEL],
        np.stack([values[name] for name in NUMERIC_COLUMNS], axis=1),
        np.stack([values[name] for name in CATEGORICAL_COLUMNS], axis=1),
    )
    return Block(text.path, rows, cells)


def _warn_of_doubts(text: TextBlock, form: _Form, block: Block, is_first: bool) -> None:
    """Two faults leave a file that is well-formed."""
    first_column = block.rows.numbers[:, 0]
    is_unlabelled = form.columns == COLUMNS[1:] and not form.has_header
    if is_first and is_unlabelled and len(first_column) >= 20 and set(first_column) == {0, 1}:
        message = "has 39 fields, so its first is read as a number, but that looks like a label."
        warnings.warn(f"{text.path} {message}", stacklevel=1)
    last_cell = text.text.rpartition(form.delimiter)[2]
    if "\n" not in last_cell and 0 < len(last_cell.strip(' "')) < 8:
        warnings.warn(f"{text.path} ends in {last_cell!r}, and may be cut short.", stacklevel=1)


def _split(text: TextBlock, form: _Form) -> pa.Table:
    data = text.text.encode()
    try:
        return csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=form.columns, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(delimiter=form.delimiter, quote_char=False),
            csv.ConvertOptions(
                column_types=dict.fromkeys(form.columns, pa.string()), strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid as error:
        for number, line in text.lines():
            if (count := line.count(form.delimiter) + 1) != len(form.columns):
                raise text.error(
                    number,
                    f"found {_fields(count)}, but the lines before it have {len(form.columns)}.",
                ) from None
        raise text.error(text.first_line, f"this or a later line is unreadable: {error}") from None


def _fields(count: int) -> str:
    return "1 field" if count == 1 else f"{count} fields"


def _trimmed(column: pa.Array) -> pa.Array:
    column = compute.ascii_trim(column, ' "')
    return compute.if_else(compute.equal(column, ""), None, column)


def _as_floats(column: pa.Array) -> np.ndarray:
    """NaN where a cell is missing, and infinity where it is no number."""
    try:
        return column.cast(pa.float32()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return _as_floats(
            compute.if_else(compute.match_substring_regex(column, _NUMBER), column, "inf")
        )


def _labels(column: pa.Array) -> np.ndarray:
    labels = _as_floats(column)
    if (wrong := (labels != 0) & (labels != 1)).any():
        raise _BadCell(wrong, "but a label is 0 or 1")
    return labels.astype(np.int8)


def _numbers(column: pa.Array) -> np.ndarray:
    numbers = _as_floats(column)
    wrong = np.isinf(numbers)
    # 12.0 is 12, as pandas writes it. But 4.718 or 4.000 may have a thousands separator.
    if compute.any(compute.match_substring(column, ".")).as_py():
        doubtful = compute.match_substring_regex(column, r"\.\d{3}$").fill_null(False)
        wrong |= doubtful.to_numpy(zero_copy_only=False) | (np.modf(numbers)[0] ** 2 > 0)
    if wrong.any():
        raise _BadCell(wrong, "but it must be a whole number, with no thousands separator")
    return numbers


def _nothing(column: pa.Array) -> np.ndarray:
    if (wrong := column.is_valid().to_numpy(zero_copy_only=False)).any():
        raise _BadCell(wrong, f"but {_LAYOUT}")
    return wrong


def _categories(column: pa.Array) -> np.ndarray:
    present = column.fill_null("0")
    lengths = compute.binary_length(present).to_numpy()
    if lengths.max() > _MOST_DIGITS:
        present = compute.if_else(pa.array(lengths > _MOST_DIGITS), "?", present)
    # At one width, the strings' buffer is a matrix of digits.
    width = 8 if lengths.max() <= 8 else 16
    padded = compute.ascii_lpad(present, width, "0")
    digits = _DIGITS[np.frombuffer(padded.buffers()[2], np.uint8, len(column) * width)]
    if digits.max() > 15:
        wrong = digits.reshape(-1, width).max(axis=1) > 15
        raise _BadCell(wrong, f"which is not a hexadecimal value of up to {_MOST_DIGITS} digits")
    values = (digits[0::2] << 4 | digits[1::2]).view(f">u{width // 2}").astype(np.int64)
    values[column.is_null().to_numpy(zero_copy_only=False)] = MISSING
    return values

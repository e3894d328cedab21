"""JSON Lines, and Python's dicts."""

import decimal
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np

from jagrec.data.reading.block import MOST_COLUMNS, Block, Fault, check_names, key_of
from jagrec.data.reading.streams import Chunk
from jagrec.data.values.cells import ITEM_MARK, Cells
from jagrec.errors import InputError


class _Fraction(str):
    """It had no quotes, so its point is a decimal one."""


# Numbers stay text. Arrow's reader rounds ids beyond int64, and refuses a change of type.
_decode = json.JSONDecoder(parse_int=str, parse_float=_Fraction, parse_constant=str).decode


def read_json(chunks: Iterable[Chunk], origin: str, skip: int) -> Iterator[Block | None]:
    """None for each of the first `skip` blocks."""
    for number, chunk in enumerate(chunks):
        if number < skip:
            yield None
            continue
        records, lines, faults = [], [], []
        for line, text in enumerate(chunk.text.decode().split("\n"), chunk.first_line):
            if not text.strip():
                continue
            try:
                if not isinstance(record := _decode(text), dict):
                    raise ValueError("it is no object")
                if "\\ud" in text or "\\uD" in text:
                    json.dumps(record, ensure_ascii=False).encode()  # Half a surrogate pair fails.
                records.append(record)
                lines.append(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                faults.append((line, f"JSON Lines has one {{...}} a line, and here: {cause}."))
        yield from_records(records, origin, np.array(lines, np.int64), "line", faults)


def from_records(
    records: Sequence[Mapping[Any, Any]],
    origin: str,
    lines: np.ndarray,
    unit: str,
    faults: Sequence[Fault] = (),
) -> Block:
    """A key that a record lacks is an empty cell, and {"a": {"b": 1}} has the column a.b."""
    columns: dict[str, list[Any]] = {}
    by_spelling: dict[Any, list[Any]] = {}
    spellings: dict[str, str] = {}

    def add(row: int, record: Mapping[Any, Any], prefix: str) -> None:
        for name, value in record.items():
            name = f"{prefix}{name}" if prefix else name
            if isinstance(value, dict):
                add(row, value, f"{name}.")
                continue
            if (column := by_spelling.get(name)) is None:
                first = spellings.setdefault(key_of(str(name)), str(name))
                column = by_spelling[name] = columns.setdefault(first, [None] * len(records))
                if len(columns) > MOST_COLUMNS:
                    check_names(list(columns), f"{origin}, {unit} {lines[row]}")
            if column[row] is not None:
                raise InputError(f"{origin}, {unit} {lines[row]}: '{name}' is given twice.")
            column[row] = value

    for row, record in enumerate(records):
        add(row, record, "")
    getters = {name: functools.partial(cells_of, values) for name, values in columns.items()}
    block = Block(origin, "JSON Lines", getters, lines, unit, faults, may_omit_columns=True)
    return replace(block, has_typed_numbers=lambda name: has_fractions(columns.get(name, ())))


def has_fractions(values: Iterable[Any]) -> bool:
    kinds = _Fraction | float | np.floating | decimal.Decimal
    return any(isinstance(value, kinds) and value == value for value in values)


def cells_of(values: Iterable[Any]) -> Cells:
    return Cells.of([value if isinstance(value, str) else _text_of(value) for value in values])


def _text_of(value: Any) -> str:
    if value is None:
        return ""
    if type(value) is int:
        return str(value)
    if isinstance(value, float | np.floating) and -(2**53) <= value <= 2**53 and not value % 1:
        return str(int(value))
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, np.ndarray) and not value.ndim:
        return _text_of(value[()])
    if isinstance(value, np.ndarray | Sequence | Set) and not isinstance(value, str | bytes):
        items = [_text_of(item).replace(ITEM_MARK, " ") for item in value]
        return ITEM_MARK + ITEM_MARK.join(sorted(items) if isinstance(value, Set) else items)
    if hasattr(value, "tolist") and not isinstance(value, np.generic):  # A tensor, or a series.
        return _text_of(value.tolist())
    if " at 0x" in (text := str(value)) and not isinstance(value, str | bytes):
        raise InputError(f"a cell is a {type(value).__name__}, and no number, text, time or list.")
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else text

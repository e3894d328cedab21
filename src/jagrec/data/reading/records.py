"""JSON Lines, and Python's dicts."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jagrec.data.reading.block import (
    DEEPEST_NESTING,
    MOST_COLUMNS,
    TOO_DEEP,
    Block,
    Fault,
    check_names,
    key_of,
)
from jagrec.data.reading.streams import Chunk
from jagrec.data.values.conversion import JsonFraction, JsonInteger, TypedColumn
from jagrec.support.errors import InputError, quoted

# A row costs a cell in every column, however few of the keys it has.
_BLOCK_LINES = 1 << 13
_LONGEST_PREFIX = 1_000

# Numbers stay text. Arrow's reader rounds ids beyond int64, and refuses a change of type.
_decode = json.JSONDecoder(
    parse_int=functools.lru_cache(1 << 12)(JsonInteger),  # Most are small, and recur.
    parse_float=JsonFraction,
    parse_constant=lambda name: None if name == "NaN" else name,
).decode


def read_json(chunks: Iterable[Chunk], origin: str, skip: int) -> Iterator[Block | None]:
    """None for each of the first `skip` blocks."""
    for number, (first_line, texts) in enumerate(_runs_of_lines(chunks)):
        if number < skip:
            yield None
            continue
        records, lines, faults = [], [], []
        for line, text in enumerate(texts, first_line):
            if not text.strip():
                continue
            try:
                records.append(_record(text))
                lines.append(line)
            except ValueError as error:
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

    def place(row: int) -> str:
        return f"{origin}, {unit} {lines[row]}"

    typed = _alike_columns(records) or _any_columns(records, place)
    return Block(
        origin,
        "JSON Lines",
        {name: column.cells for name, column in typed.items()},
        lines,
        unit,
        faults,
        may_omit_columns=True,
        has_typed_numbers=lambda name: name in typed and typed[name].has_fractions(),
        typed_column=typed.get,
    )


def _alike_columns(records: Sequence[Mapping[Any, Any]]) -> dict[str, TypedColumn]:
    """Of flat records with the same keys, which need no loop over their values. Or else none."""
    keys = tuple(records[0]) if records else ()
    if len(keys) > MOST_COLUMNS or any(tuple(record) != keys for record in records):
        return {}
    values = list(itertools.chain.from_iterable(record.values() for record in records))
    has_objects = any(issubclass(kind, dict) for kind in set(map(type, values)))
    names = list(map(str, keys))
    if has_objects or len(set(map(key_of, names))) < len(names):
        return {}
    return {n: TypedColumn(values[i :: len(names)], len(records)) for i, n in enumerate(names)}


def _any_columns(
    records: Sequence[Mapping[Any, Any]], place: Callable[[int], str]
) -> dict[str, TypedColumn]:
    columns: dict[str, tuple[list[int], list[Any]]] = {}  # The rows that have a value, and those.
    by_spelling: dict[Any, tuple[list[int], list[Any]]] = {}
    spellings: dict[str, str] = {}

    def add(row: int, record: Mapping[Any, Any], prefix: str, depth: int) -> None:
        if depth > DEEPEST_NESTING:
            raise InputError(f"{place(row)}: {TOO_DEEP}.")
        if len(prefix) > _LONGEST_PREFIX:
            raise InputError(
                f"{place(row)}: the nested name {quoted(prefix)} has over {_LONGEST_PREFIX:,} "
                "characters, which is the limit."
            )
        for name, value in record.items():
            name = f"{prefix}{name}" if prefix else name
            if isinstance(value, dict):
                add(row, value, f"{name}.", depth + 1)
                continue
            if (column := by_spelling.get(name)) is None:
                first = spellings.setdefault(key_of(str(name)), str(name))
                column = by_spelling[name] = columns.setdefault(first, ([], []))
                if len(columns) > MOST_COLUMNS:
                    check_names(list(columns), place(row))
            if value is not None:
                rows, values = column
                if rows and rows[-1] == row:
                    raise InputError(f"{place(row)}: {quoted(str(name))} is given twice.")
                rows.append(row)
                values.append(value)

    for row, record in enumerate(records):
        add(row, record, "", 1)
    return {n: TypedColumn(values, len(records), rows) for n, (rows, values) in columns.items()}


def _runs_of_lines(chunks: Iterable[Chunk]) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its first line."""
    for chunk in chunks:
        texts = chunk.text.decode().split("\n")
        size = len(texts) // (len(texts) // _BLOCK_LINES + 1) + 1
        for first in range(0, len(texts), size):
            yield chunk.first_line + first, texts[first : first + size]


def _record(text: str) -> dict[str, Any]:
    try:
        record = _decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if not isinstance(record, dict):
        raise ValueError("it is no object")
    if text.count("[") + text.count("{") > DEEPEST_NESTING and _is_too_deep(record):
        raise ValueError(TOO_DEEP)
    if "\\ud" in text or "\\uD" in text:
        json.dumps(record, ensure_ascii=False).encode()  # Half a surrogate pair fails.
    return record


def _is_too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(DEEPEST_NESTING):
        parts = (part for one in level for part in (one.values() if type(one) is dict else one))
        if not (level := [part for part in parts if type(part) in (dict, list)]):
            return False
    return True

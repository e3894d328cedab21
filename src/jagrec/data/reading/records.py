"""From dicts, as JSON and Python have them, to columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jagrec.data.reading.block import (
    DEEPEST_NESTING,
    MOST_COLUMNS,
    TOO_DEEP,
    Records,
    header_of,
    key_of,
    too_many_columns,
)
from jagrec.data.values.base import Values
from jagrec.data.values.python_values import PythonValues, SparseValues
from jagrec.support.errors import InputError, quoted

_LONGEST_PREFIX = 1_000

Place = Callable[[int], str]  # Names a record in messages, given its index.


def columns_of(records: Sequence[Mapping[Any, Any]], place: Place) -> Mapping[str, Values]:
    """Return the columns. An absent key is an empty cell, and {"a": {"b": 1}} gives a.b."""
    values: list[Any] = []
    for record in records:
        values += record.values()
    types = set(map(type, values))
    if any(issubclass(kind, dict) for kind in types):
        flat = [_flattened(record, {}, "", 1, place(row)) for row, record in enumerate(records)]
        return columns_of(flat, place)
    # Comparing lists is quick, since equal keys are usually the same object.
    names = list(records[0]) if records else []
    if records and all(map(names.__eq__, map(list, records))) and header_of(tuple(names)).is_valid:
        return Records(tuple(names), values, types)
    return _uneven_columns(records, place)


def _flattened(
    record: Mapping[Any, Any], flat: dict[str, Any], prefix: str, depth: int, place: str
) -> dict[str, Any]:
    if depth > DEEPEST_NESTING:
        raise InputError(f"{place}: {TOO_DEEP}.")
    if len(prefix) > _LONGEST_PREFIX:
        raise InputError(
            f"{place}: the nested name {quoted(prefix)} has over {_LONGEST_PREFIX:,} characters, "
            "which is the limit."
        )
    for key, value in record.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            _flattened(value, flat, f"{name}.", depth + 1, place)
        elif flat.get(name) is None:
            flat[name] = value
        elif value is not None:
            raise InputError(f"{place}: {quoted(name)} is given twice.")
    if len(flat) > MOST_COLUMNS:
        raise too_many_columns(place)
    return flat


def _uneven_columns(records: Sequence[Mapping[Any, Any]], place: Place) -> dict[str, Values]:
    by_key: dict[str, tuple[str, list[int], list[Any]]] = {}  # A name, rows, and their values.
    by_spelling: dict[Any, tuple[str, list[int], list[Any]]] = {}
    for row, record in enumerate(records):
        for name, value in record.items():
            if (column := by_spelling.get(name)) is None:
                column = by_key.setdefault(key_of(str(name)), (str(name), [], []))
                by_spelling[name] = column
                if len(by_key) > MOST_COLUMNS:
                    raise too_many_columns(place(row))
            if value is not None:
                _, rows, values = column
                if rows and rows[-1] == row:
                    raise InputError(f"{place(row)}: {quoted(str(name))} is given twice.")
                rows.append(row)
                values.append(value)
    columns: dict[str, Values] = {}
    for name, rows, values in by_key.values():
        columns[name] = present = PythonValues(values)
        if len(rows) < len(records):
            columns[name] = SparseValues(present, np.array(rows, np.int64), len(records))
    return columns

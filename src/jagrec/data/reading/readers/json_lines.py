"""JSON Lines. Arrow's reader rounds ids beyond int64, and refuses a column that changes type."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jagrec.data.reading.block import DEEPEST_NESTING, TOO_DEEP, Block
from jagrec.data.reading.data_file import DataFile
from jagrec.data.reading.records import columns_of
from jagrec.data.values.python_values import JsonFraction, JsonInteger
from jagrec.support.errors import InputError

SUFFIXES = "json", "jsonl", "ndjson"
_BLOCK_LINES = 1 << 13  # A row costs a cell in every column, however few of the keys it has.

_decode = json.JSONDecoder(
    parse_int=functools.lru_cache(1 << 12)(JsonInteger),  # Most are small, and recur.
    parse_float=JsonFraction,
    parse_constant=lambda name: None if name == "NaN" else name,
).decode


def recognises(file: DataFile) -> bool:
    if re.match(rb'\s*\[\s*\{\s*"', file.head.text):
        remedy = "Write an object a line, as jq -c '.[]' does."
        raise InputError(f"{file.origin} is one JSON array. {remedy}")
    return re.match(rb'(\s*(//|```).*\n)?\s*\{\s*["}]', file.head.text) is not None


def read(file: DataFile) -> Iterator[Block | None]:
    for number, (first_line, texts) in enumerate(_runs_of_lines(file)):
        yield None if number < file.skipped_blocks else _block(texts, first_line, file.origin)


def _runs_of_lines(file: DataFile) -> Iterator[tuple[int, list[str]]]:
    for chunk in file.chunks():
        texts = chunk.text.decode().split("\n")
        size = len(texts) // (len(texts) // _BLOCK_LINES + 1) + 1
        for first in range(0, len(texts), size):
            yield chunk.first_line + first, texts[first : first + size]


def _block(texts: list[str], first_line: int, origin: str) -> Block:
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
    columns = columns_of(records, lambda row: f"{origin}, line {lines[row]}")
    numbers = np.array(lines, np.int64)
    return Block(origin, "JSON Lines", columns, numbers, faults=faults, may_omit_columns=True)


def _record(text: str) -> dict[str, Any]:
    try:
        record = _decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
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

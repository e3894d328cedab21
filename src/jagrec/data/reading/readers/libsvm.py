"""Sparse lines of libsvm, libfm and libffm: a label, and then index:value or field:index:value.

An index whose value is always 1 is an id, in the list `features` or in that of its field. Any other
index is a numeric column, such as `feature_61`, which is 0 in the lines that lack it.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.reading.block import MOST_COLUMNS, Block, Fault, key_of
from jagrec.data.reading.data_file import DataFile
from jagrec.data.reading.layouts import Layout
from jagrec.data.reading.streams import Chunk
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.numbers import TEXT
from jagrec.data.values.tokens import matches
from jagrec.support.errors import InputError, quoted

SUFFIXES = "svm", "libsvm", "svmlight", "libfm", "ffm", "libffm"
_NUMBER = r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
_ENTRY = rf"(\d+:)?\d+:({_NUMBER}|nan|NaN)"
_LINE = rf"^({_NUMBER}|qid:\S+|{_ENTRY})(\s+qid:\S+)?(\s+{_ENTRY})*$"
# Wider than _LINE, so that a file which is nearly right is refused under its format's name.
_LOOKS_LABELLED = re.compile(r"[+-]?\d[\d.,]*(\s+[^\s:]+:\S+)+")
_SEPARATOR = re.compile(r"[,\t;|]")
_COLUMN = re.compile(r"label|qid|features|field_\d+|feature_(\d+_)?\d+")
_HEAD_LINES = 50
# A column costs as much where it is 0. Beyond a few, they have to be filled, or the file small.
_FEW_COLUMNS, _FEW_CELLS, _MOST_CELLS_PER_ENTRY = 256, 1 << 24, 32
_BLOCK_CELLS = 1 << 22


class _Lines(NamedTuple):
    """Parsed lines, with their entries that are not 0, in the order in which they were written."""

    numbers: np.ndarray  # In the file.
    heads: dict[str, pa.Array]  # The label and the qid, if any line has them.
    keys: pa.Array  # Each distinct index, or field:index.
    rows: np.ndarray  # Of each entry.
    codes: np.ndarray  # Of each entry, into `keys`.
    values: np.ndarray


def recognises(file: DataFile) -> bool:
    if file.options.delimiter or file.options.header or file.expected.without_header:
        return False
    found = re.finditer(rb"(?m)^[ \t]*([^#\s][^#\n]*)", file.head.text)
    lines = [line[1].decode().strip() for line in itertools.islice(found, _HEAD_LINES)]
    if not any(":" in line for line in lines):
        return False
    if any(_SEPARATOR.search(line) for line in lines if ":" not in line):
        return False  # A header, perhaps under a title.
    is_line = matches(pa.array(lines, pa.string()), _LINE)
    labelled = sum(_LOOKS_LABELLED.fullmatch(line) is not None for line in lines)
    if is_line[0] and 2 * is_line.sum() >= len(lines):
        return True
    may_be_first = _LOOKS_LABELLED.fullmatch(lines[0]) or not _SEPARATOR.search(lines[0])
    return bool(may_be_first) and 2 * labelled >= len(lines)


def read(file: DataFile) -> Iterator[Block]:
    """Once there is a schema, blocks have its columns, whatever this file's values are."""
    is_open = file.expected.schema_columns is None
    known = file.expected.schema_columns or file.expected.names
    names = dict.fromkeys(filter(_COLUMN.fullmatch, map(key_of, known)))
    rows = entries = 0
    for chunk in file.chunks():
        texts, numbers, faults = _well_formed(chunk)
        lines = _parsed(texts, numbers)
        if is_open:
            names |= dict.fromkeys(_columns_in(lines))
            rows, entries = rows + len(numbers), entries + len(lines.rows)
            _check_cost(len(names), rows, entries, file.origin)
        step = max(_BLOCK_CELLS // max(len(names), 1), 1)
        for start in range(0, max(len(numbers), 1), step):
            if len(numbers) > step:
                lines = _parsed(texts[start : start + step], numbers[start : start + step])
            block = _block(lines, list(names), file.origin, faults if start == 0 else [])
            block.may_omit_columns = is_open  # Any later line may bring another column.
            yield block


def _well_formed(chunk: Chunk) -> tuple[pa.Array, np.ndarray, list[Fault]]:
    """Return the lines that are rows, without comments; their numbers; and the others' faults."""
    texts = pa.array(chunk.text.decode().split("\n"), pa.string())
    texts = compute.ascii_trim_whitespace(compute.replace_substring_regex(texts, "#.*", ""))
    is_row = matches(texts, _LINE)
    bad = np.flatnonzero(~is_row & matches(texts, "."))
    faults = [(chunk.first_line + row, _cause(texts[row].as_py())) for row in bad.tolist()]
    # So that 007:1 is 7:1.
    texts = compute.replace_substring_regex(texts.filter(is_row), r"(^|[\s:])0+(\d+:)", r"\1\2")
    return texts, chunk.first_line + np.flatnonzero(is_row), faults


def _cause(line: str) -> str:
    first, *others = line.split()
    wrong = [] if re.fullmatch(rf"{_NUMBER}|qid:\S+|{_ENTRY}", first) else [first]
    wrong += [word for word in others if not re.fullmatch(rf"qid:\S+|{_ENTRY}", word)]
    return (
        "a libsvm line has one number as its label, perhaps qid:N, and then index:value or "
        f"field:index:value, all numbers. This one has {quoted(wrong[0] if wrong else line)}."
    )


def _parsed(texts: pa.Array, numbers: np.ndarray) -> _Lines:
    split = compute.ascii_split_whitespace(texts)
    words, rows = split.flatten(), compute.list_parent_indices(split).to_numpy()
    is_qid = compute.starts_with(words, "qid:").to_numpy(zero_copy_only=False)
    is_label = compute.count_substring(words, ":").to_numpy() == 0
    heads = {}
    for name, is_head, prefix in ("label", is_label, ""), ("qid", is_qid, "qid:"):
        if is_head.any():
            places = np.full(len(texts), -1)
            places[rows[is_head]] = np.flatnonzero(is_head)
            found = words.take(pa.array(places, mask=places < 0))
            heads[name] = compute.utf8_slice_codeunits(found, len(prefix))
    is_entry = ~(is_label | is_qid)
    halves = compute.split_pattern(words.filter(is_entry), ":", max_splits=1, reverse=True)
    values, kinds = ArrowValues(compute.list_element(halves, 1)).numbers(".")
    values[kinds == TEXT] = np.inf  # They are too large.
    kept = np.flatnonzero(values != 0)
    keys = compute.list_element(halves, 0).take(kept).dictionary_encode()
    codes = keys.indices.to_numpy()
    return _Lines(numbers, heads, keys.dictionary, rows[is_entry][kept], codes, values[kept])


def _list_names(keys: pa.Array) -> pa.Array:
    """Return, for each key, the list that it belongs in."""
    fields = compute.replace_substring_regex(keys, r"^(\d+):.*", r"field_\1")
    return compute.if_else(compute.match_substring(keys, ":"), fields, "features")


def _columns_in(lines: _Lines) -> list[str]:
    is_numeric = np.zeros(len(lines.keys), bool)
    is_numeric[lines.codes[lines.values != 1]] = True
    lists = _list_names(lines.keys.filter(~is_numeric)).unique().to_pylist()
    numeric = lines.keys.filter(is_numeric).to_pylist()
    return [*lists, *(f"feature_{key.replace(':', '_')}" for key in numeric)]


def _check_cost(columns: int, rows: int, entries: int, origin: str) -> None:
    is_sparse = columns * rows > max(_FEW_CELLS, _MOST_CELLS_PER_ENTRY * entries)
    if columns > MOST_COLUMNS or (columns > _FEW_COLUMNS and is_sparse):
        raise InputError(
            f"{origin} is in libsvm's format, where each index with a value other than 1, and each "
            f"field, becomes a column. Its first {rows:,} rows have {columns:,}, and the limit is "
            f"{_FEW_COLUMNS} that are nearly always 0, or {MOST_COLUMNS:,} in all. Write ids and "
            "words as index:1, which has no limit."
        )


def _block(lines: _Lines, names: Sequence[str], origin: str, faults: list[Fault]) -> Block:
    numeric = [name for name in names if name.startswith("feature_")]
    lists = [name for name in names if name == "features" or name.startswith("field_")]
    numeric_keys = [name.removeprefix("feature_").replace("_", ":") for name in numeric]
    places = compute.coalesce(
        compute.index_in(lines.keys, pa.array(numeric_keys, pa.string())),
        compute.add(
            compute.index_in(_list_names(lines.keys), pa.array(lists, pa.string())), len(numeric)
        ),
        len(numeric) + len(lists),  # Of a field that the model has never seen.
    ).to_numpy()[lines.codes]
    order = np.argsort(places, kind="stable")
    groups = np.split(order, np.searchsorted(places[order], range(1, len(numeric + lists) + 1)))

    arrays, count = dict(lines.heads), len(lines.numbers)
    repeated: dict[int, str] = {}
    for name, group in zip(numeric, groups, strict=False):
        rows, values = lines.rows[group], np.zeros(count)
        values[rows] = lines.values[group]
        arrays[name] = pa.array(values)
        repeated |= dict.fromkeys(rows[1:][rows[1:] == rows[:-1]].tolist(), name)
    indices = compute.replace_substring_regex(lines.keys, r"^\d+:", "")
    for name, group in zip(lists, groups[len(numeric) :], strict=False):
        bounds = np.searchsorted(lines.rows[group], np.arange(count + 1))
        arrays[name] = pa.LargeListArray.from_arrays(bounds, indices.take(lines.codes[group]))

    cause = "a libsvm line has each index once, and this one has two values for {}."
    faults = faults + [(int(lines.numbers[row]), cause.format(n)) for row, n in repeated.items()]
    kinds = dict.fromkeys(numeric, "numeric") | dict.fromkeys(lists, "multi-valued")
    layout = Layout("libsvm", "label", kinds | {"qid": "ignored"}, has_signed_labels=True)
    columns = {name: ArrowValues(array) for name, array in arrays.items()}
    block = Block(origin, "libsvm", columns, lines.numbers, "line", faults, ".", declared=layout)
    return block.take(np.setdiff1d(np.arange(count), list(repeated))) if repeated else block

"""Write predictions, and other tables, as CSV or Parquet."""

import codecs
import contextlib
import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from jagrec.errors import InputError
from jagrec.files import belongs_to_a_run, writing

_OTHER_FORMAT = re.compile(
    r"\.((jsonl?|ndjson|tsv|xlsx?|npy|arrow|feather|bz2|xz|zst|lz4|zip)(\.gz)?|(parquet|pq)\.gz)$"
)
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"


def is_parquet(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".parquet", ".pq")


def write_file(tables: Iterator[pa.Table], path: Path, inputs: Iterable[Path]) -> int:
    """Write Parquet or CSV, by the extension, and count the rows. A failure leaves no file."""
    if path.is_file() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input. Write the predictions to another file.")
    if path.is_file() and belongs_to_a_run(path):
        raise InputError(f"{path} is part of a run or a model. Write to another file.")
    if other := _OTHER_FORMAT.search(path.name.lower()):
        raise InputError(f"{path}: predictions are written as .csv or .parquet, not {other[0]}.")
    with writing(path) as file:
        if not is_parquet(path):
            return write_csv(tables, codecs.getwriter("utf-8")(file))
        first, rows = next(tables), 0
        with parquet.ParquetWriter(file, first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(_with_types(table, first.schema))
                rows += len(table)
        return rows


def write_records(records: list[dict[str, Any]], path: Path) -> None:
    """As CSV, with the keys of the first."""
    with writing(path) as file:
        write_csv([pa.Table.from_pylist(records)], codecs.getwriter("utf-8")(file))


def write_json(tables: Iterable[pa.Table], file: Any) -> None:
    """One list for each column. Columns wait in temporary files, so memory stays bounded."""
    with contextlib.ExitStack() as stack:
        spools: dict[str, Any] = {}
        for table in tables:
            for name, column in zip(table.column_names, table.columns, strict=True):
                if name not in spools:
                    spools[name] = stack.enter_context(tempfile.TemporaryFile("w+"))
                values = [None if value != value else value for value in column.to_pylist()]
                spools[name].write(", " * bool(spools[name].tell()) + json.dumps(values)[1:-1])
        file.write("{")
        for i, (name, spool) in enumerate(spools.items()):
            file.write(f"{',' * bool(i)}\n  {json.dumps(name)}: [")
            spool.seek(0)
            shutil.copyfileobj(spool, file)
            file.write("]")
        file.write("\n}\n")


def write_csv(tables: Iterable[pa.Table], file: Any) -> int:
    writer, rows = csv.writer(file, lineterminator="\n"), 0
    for table in tables:
        if not rows:
            writer.writerow(_as_text(pa.array(table.column_names)))
        writer.writerows(zip(*map(_as_text, table.columns), strict=True))
        rows += len(table)
    return rows


def _as_text(column: Any) -> list[str]:
    """A spreadsheet would run a text such as =1+1, unless an apostrophe comes first."""
    texts = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        return texts.to_pylist()
    is_formula, is_number = (compute.match_substring_regex(texts, p) for p in (_FORMULA, _NUMBER))
    marked = compute.binary_join_element_wise("'", texts, "")
    texts = compute.if_else(compute.and_not(is_formula, is_number), marked, texts)
    # Python's writer puts a cell in quotes for a \n, and not for a lone \r.
    return compute.replace_substring_regex(texts, "\r\n?", "\n").to_pylist()


def _with_types(table: pa.Table, schema: pa.Schema) -> pa.Table:
    try:
        return table.cast(schema)
    except pa.ArrowException as error:
        raise InputError(
            f"a column to keep has another type than in the first file ({error}). Write CSV."
        ) from None

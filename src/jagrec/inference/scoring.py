"""Score files block by block, so that their size does not matter."""

import codecs
import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from jagrec.data import criteo
from jagrec.data.click_log import COLUMNS
from jagrec.errors import InputError, suggest
from jagrec.files import belongs_to_a_run, writing
from jagrec.inference.click_model import ClickModel
from jagrec.metrics import BinaryMetrics


def evaluate(model: ClickModel, paths: Sequence[Path]) -> dict[str, Any]:
    metrics, rows = BinaryMetrics(), 0
    for block in criteo.read(paths, labels=True):
        examples = model.encoder.encode(block.rows)
        metrics.update(model.score(examples), examples.labels)
        rows += len(examples)
    generated = model.trained_on_generated_data
    return {**metrics.compute(), "rows": rows, "trained_on_generated_data": generated}


def predict(model: ClickModel, paths: Sequence[Path], keep: Sequence[str]) -> Iterator[pa.Table]:
    """The columns of `keep`, as they were written, and a prediction for each row, in order."""
    for name in keep:
        if name not in COLUMNS:
            raise InputError(f"there is no column '{name}' to keep. {suggest(name, COLUMNS)}")
    for block in criteo.read(paths, labels=False):
        for name in set(keep) - set(block.cells.column_names):
            raise InputError(f"{block.path} has no column '{name}' to keep.")
        scores = model.score(model.encoder.encode(block.rows)).numpy()
        yield pa.table({**{name: block.cells[name] for name in keep}, "prediction": scores})


def write_file(tables: Iterator[pa.Table], path: Path, inputs: Iterable[Path]) -> int:
    """Write Parquet or CSV, by the extension, and count the rows. A failure leaves no file."""
    if path.is_file() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input. Write the predictions to another file.")
    if path.is_file() and belongs_to_a_run(path):
        raise InputError(f"{path} is part of a run. Write the predictions to another file.")
    with writing(path) as file:
        if path.suffix.lower() not in (".parquet", ".pq"):
            return write_csv(tables, codecs.getwriter("utf-8")(file))
        first = next(tables)
        with parquet.ParquetWriter(file, first.schema) as writer:
            rows = 0
            for table in itertools.chain([first], tables):
                writer.write_table(table)
                rows += len(table)
        return rows


def write_csv(tables: Iterable[pa.Table], file: Any) -> int:
    writer, rows = csv.writer(file, lineterminator="\n"), 0
    for table in tables:
        if not rows:
            writer.writerow(table.column_names)
        columns = [compute.cast(column, pa.string()).to_pylist() for column in table.columns]
        writer.writerows(zip(*columns, strict=True))
        rows += len(table)
    return rows

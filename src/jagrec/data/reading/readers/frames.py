"""Data frames: pandas, Polars, and anything with Arrow's PyCapsule interface, such as DuckDB's."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from jagrec.data.id_rules import IdRules
from jagrec.data.reading.block import BLOCK_ROWS, Block, check_names
from jagrec.data.reading.data_file import DataFile
from jagrec.data.reading.records import columns_of
from jagrec.data.reading.tables import flattened, from_table
from jagrec.data.values.python_values import PythonValues
from jagrec.support.errors import InputError


def is_frame(value: object) -> bool:
    """Return whether this is pandas, Polars, Arrow or DuckDB data."""
    is_arrow = hasattr(type(value), "__arrow_c_stream__") and not _is_a(value, "pandas", "Series")
    return is_arrow or _is_a(value, "pandas", "DataFrame") or _is_a(value, "polars", "LazyFrame")


class Frame:
    """A data frame that can be read any number of times. Its rows count from 0.

    Args:
        scratch: A file for the rows of a stream or query, which are otherwise held in memory.
    """

    def __init__(self, frame: Any, origin: str, scratch: Path | None = None) -> None:
        self._origin = origin
        self._objects: dict[str, list[Any]] = {}  # pandas' columns that Arrow has no type for.
        try:
            self._table = flattened(self._as_table(frame, scratch), origin)
        except (pa.ArrowException, OSError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{origin} cannot be read: {cause}") from error
        # These give columns, as structs do. A block in which they are all None has none of those.
        self._with_dicts = {
            name
            for name, objects in self._objects.items()
            if any(issubclass(kind, dict) for kind in set(map(type, objects)))
        }

    def read(self, file: DataFile) -> Iterator[Block]:
        for first in range(0, len(self._table), BLOCK_ROWS):
            yield self.block(file.expected.rules, first, BLOCK_ROWS)

    def block(self, rules: IdRules, first: int = 0, most: int | None = None) -> Block:
        table = self._table.slice(first, most)
        block = from_table(table, self._origin, first, "a data frame", rules)
        if not self._objects:
            return block
        columns = dict(block.columns)
        for name, objects in self._objects.items():
            columns[name] = values = PythonValues(objects[first : first + len(table)])
            if name in self._with_dicts:
                records = [{} if value is None else {name: value} for value in values.objects]
                del columns[name]
                columns |= columns_of(records, lambda row: f"{self._origin}, row {first + row}")
        check_names(list(columns), self._origin)
        return replace(block, columns=columns, may_omit_columns=bool(self._with_dicts))

    def _as_table(self, frame: Any, scratch: Path | None) -> pa.Table:
        if _is_a(frame, "pandas", "DataFrame"):
            return self._from_pandas(frame)
        if _is_a(frame, "polars", "DataFrame"):
            return frame.to_arrow()  # Unlike its capsule, with types that every pyarrow takes.
        if _is_a(frame, "polars", "LazyFrame"):
            is_batched = hasattr(frame, "collect_batches")  # From Polars 1.34 on.
            parts = frame.collect_batches() if is_batched else [frame.collect()]
            batches = (batch for part in parts for batch in part.to_arrow().to_batches())
            schema = frame.clear().collect().to_arrow().schema
            frame = pa.RecordBatchReader.from_batches(schema, batches)
        if scratch is None or isinstance(frame, pa.Table | pa.RecordBatch):
            return frame if isinstance(frame, pa.Table) else pa.table(frame)
        # A stream can be read only once, and a query may give another order each time.
        reader = pa.RecordBatchReader.from_stream(frame)
        with pa.ipc.new_stream(str(scratch), reader.schema) as writer:
            for batch in reader:
                writer.write_batch(batch)
        return pa.ipc.open_stream(pa.memory_map(str(scratch))).read_all()

    def _from_pandas(self, frame: Any) -> pa.Table:
        """Convert the typed columns. Objects may mix types or exceed int64, so they stay."""
        named = [name for name in frame.index.names if name and name not in frame.columns]
        names: list[str] = []
        arrays = []
        for name, series in (frame.reset_index(named) if named else frame).items():
            names.append(str(name) or f"unnamed column {len(names) + 1}")
            array, dtype = None, getattr(series.dtype, "categories", series).dtype
            # Arrow would hold periods and intervals as numbers, and not as they print.
            if series.dtype != object and not dtype.name.startswith(("period", "interval")):
                with contextlib.suppress(pa.ArrowException, TypeError):
                    array = pa.array(series, from_pandas=True)
            if array is None:
                array, self._objects[names[-1]] = pa.nulls(len(frame)), series.tolist()
            arrays.append(array)
        return pa.table(arrays, names)


def _is_a(value: object, module: str, name: str) -> bool:
    """isinstance without the import: no instance can exist before its module is loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))

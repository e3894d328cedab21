"""Encode rows that are in memory."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from jagrec.data.columns.parser import Parser
from jagrec.data.columns.speller import Speller
from jagrec.data.encoding import encoded
from jagrec.data.features import Arrays, Features
from jagrec.data.frames import is_frame, table_of
from jagrec.data.reading import records, typed
from jagrec.data.reading.block import Block
from jagrec.data.reading.scanning import BadRows
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.conversion import TypedColumn

_ORIGIN = "the input"


class RowEncoder:
    """Turns rows in memory into the arrays that a `Batcher` takes. Threads may share one."""

    def __init__(self, features: Features, speller: Speller) -> None:
        self._features, self._speller = features, speller

    def encode(self, rows: Any) -> Arrays:
        """Encode a list of dicts, or pandas, Polars, Arrow or DuckDB data."""
        block = _block_of(rows)
        parser = Parser(self._features.schema, BadRows(None), speller=self._speller)
        if not len(block):
            return self._features.encode(parser.parse(replace(block, may_omit_columns=True)))
        ((_, arrays),) = encoded(self._features, iter([block]), _ORIGIN, parser)
        return arrays


def _block_of(rows: Any) -> Block:
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        named = [name for name in rows.index.names if name and name not in rows.columns]
        return _block_of_frame(rows.reset_index(named) if named else rows)
    if is_frame(rows):
        return typed.from_table(table_of(rows), _ORIGIN, 0)
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        return records.from_records(rows, _ORIGIN, np.arange(len(rows)), "row")
    raise TypeError(
        f"predict takes a data frame or a list of dicts, and got this "
        f"{type(rows).__name__}: {str(rows)[:60]}. For one row, pass [row]; for a dict of "
        "columns, pyarrow.table(columns)."
    )


def _block_of_frame(frame: Any) -> Block:
    """A column is converted when it is read, so those that the model lacks may hold anything."""
    blank = [pa.nulls(len(frame))] * len(frame.columns)
    block = typed.from_table(pa.table(blank, list(map(str, frame.columns))), _ORIGIN, 0)
    series = dict(zip(block.columns, (values for _, values in frame.items()), strict=True))

    @functools.cache
    def column(name: str) -> TypedColumn | None:
        return _column_of(series[name]) if name in series else None

    return replace(
        block,
        columns={name: functools.partial(_cells_of, values) for name, values in series.items()},
        has_typed_numbers=lambda name: bool((found := column(name)) and found.has_fractions()),
        typed_column=column,
    )


def _column_of(series: Any) -> TypedColumn:
    if series.dtype != object:  # Objects may mix types, or be ids beyond int64.
        with contextlib.suppress(pa.ArrowException, TypeError):
            column = pa.table([pa.array(series, from_pandas=True)], ["cells"])[0]
            return TypedColumn(column.combine_chunks(), len(series))
    return TypedColumn(list(series), len(series))


def _cells_of(series: Any) -> StringColumn:
    return _column_of(series).cells()

"""Score rows that are in memory."""

import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagrec.data.columns.parser import Parser
from jagrec.data.encoding import encoded
from jagrec.data.reading import records, typed
from jagrec.data.reading.block import Block
from jagrec.data.reading.scanning import BadRows
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.conversion import TypedColumn
from jagrec.serving.few_rows import MOST_ROWS, FewRows
from jagrec.serving.known_ids import speller_for
from jagrec.serving.tabular_model import TabularModel

_ORIGIN = "the input"


class Predictor:
    """A trained model with its feature processing. Threads may share one."""

    def __init__(self, model: TabularModel) -> None:
        self._model, self._speller = model, speller_for(model)
        self._few = FewRows(model, self._speller)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Predictor":
        """From a MODEL, or from the RUN that holds one."""
        return cls(TabularModel.load(Path(folder)))

    def predict(self, rows: Any) -> np.ndarray:
        """A float32 for each row of an Arrow table, a pandas frame or a list of dicts.

        It is what `jagrec predict` gives for the same rows in a file, up to rounding. Errors count
        rows from 0.
        """
        are_few = type(rows) is list and 0 < len(rows) <= MOST_ROWS and {*map(type, rows)} == {dict}
        if are_few and (found := self._few.predict(rows)) is not None:
            return found
        block = _block_of(rows)
        if not len(block):
            return np.empty(0, np.float32)
        parser = Parser(self._model.features.schema, BadRows(None), speller=self._speller)
        ((_, arrays),) = encoded(self._model.features, iter([block]), _ORIGIN, parser)
        if are_few:
            self._few.learn(rows, block)
        return self._model.predict(arrays)


def _block_of(rows: Any) -> Block:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return typed.from_table(pa.table(rows), _ORIGIN, 0)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        named = [name for name in rows.index.names if name and name not in rows.columns]
        return _block_of_frame(rows.reset_index(named) if named else rows)
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        return records.from_records(rows, _ORIGIN, np.arange(len(rows)), "row")
    raise TypeError(
        f"predict takes an Arrow table, a pandas frame or a list of dicts, and got this "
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

"""Encode rows that are in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.columns.ids import IdReader
from jagrec.data.columns.parser import Parser
from jagrec.data.columns.speller import Speller
from jagrec.data.encoding import FEWEST_FOR_NOTICE, warn_of_unfamiliar
from jagrec.data.features import Features
from jagrec.data.id_rules import IdRules
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block
from jagrec.data.reading.joins import joined
from jagrec.data.reading.readers.frames import Frame, is_frame
from jagrec.data.reading.records import columns_of

_ORIGIN = "the input"


class RowEncoder:
    """Turns rows in memory into the arrays that a `Batcher` takes. Threads may share one."""

    def __init__(self, features: Features, speller: Speller) -> None:
        self._features, self._ids, self._bad_rows = features, IdReader(speller), BadRows(None)
        self._rules = features.schema.expected.rules

    def encode(self, rows: Any) -> Arrays:
        """Encode a list of dicts, or pandas, Polars, Arrow or DuckDB data.

        Raises:
            InputError: If a column is absent, or a value does not fit it. Rows count from 0.
        """
        features, block = self._features, _block_of(rows, self._rules)
        block.may_omit_columns = not (count := len(block.lines))
        for key in features.schema.join_keys:
            block.values(key)  # So that the error names the key, and not a column that it brings.
        block = joined(block, features.lookups)
        arrays = features.encode(Parser(features.schema, self._ids, self._bad_rows).parse(block))
        if count >= FEWEST_FOR_NOTICE:
            warn_of_unfamiliar(_ORIGIN, count, features.unfamiliar(arrays))
        return arrays


def _block_of(rows: Any, rules: IdRules) -> Block:
    if isinstance(rows, list | tuple) and all(issubclass(t, Mapping) for t in set(map(type, rows))):
        columns = columns_of(rows, lambda row: f"{_ORIGIN}, row {row}")
        return Block(_ORIGIN, "dicts", columns, np.arange(len(rows)), "row")
    if is_frame(rows):
        return Frame(rows, _ORIGIN).block(rules)
    raise TypeError(
        f"the rows must be a list of dicts, or pandas, Polars, Arrow or DuckDB data, and not this "
        f"{type(rows).__name__}: {str(rows)[:60]}. For one row, pass [dict(row)]; for a dict of "
        "columns, pyarrow.table(columns)."
    )

"""The one path from a block to the values of a schema's columns, for training and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.ids import Bags, IdReader, Ids
from jagrec.data.columns.labels import read_labels
from jagrec.data.columns.quantities import TimeReader, read_numbers, read_weights
from jagrec.data.columns.schema import LABEL, MULTI_VALUED, TIME, WEIGHT, Schema
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block
from jagrec.data.values import times
from jagrec.data.values.python_values import UnreadableValueError


class Parsed(NamedTuple):
    """A block's good rows. The ids have no table rows yet."""

    # float32 `numbers` [n, inputs], with NaN where missing; and `labels` and `weights`, if read.
    arrays: Arrays
    times: list[np.ndarray]  # float64, for each time column
    ids: list[Ids]  # Runs of the categorical columns.
    bags: list[Bags]


@dataclass
class Parser:
    schema: Schema
    ids: IdReader
    bad_rows: BadRows
    times: TimeReader = field(default_factory=TimeReader)

    def parse(self, block: Block, targets: Sequence[str] = ()) -> Parsed:
        """Read the features, and those of LABEL and WEIGHT that are in `targets`."""
        reader = BlockReader(block, self.schema)
        try:
            parsed = self._read(reader, targets)
        except UnreadableValueError as error:
            raise block.located(error) from None
        if block.faults or reader.faults:
            self.bad_rows.add(block, [*block.faults, *reader.faults.values()])
        return _without(parsed, list(reader.faults)) if reader.faults else parsed

    def _read(self, reader: BlockReader, targets: Sequence[str]) -> Parsed:
        schema, block, arrays = self.schema, reader.block, {}
        if LABEL in targets and (labels := schema.names(LABEL)):
            arrays["labels"] = read_labels(reader, labels[0]).astype(np.float32)
        if WEIGHT in targets and (weights := schema.names(WEIGHT)):
            arrays["weights"] = read_weights(reader, weights[0])
        time_columns = schema.by_kind[TIME]
        seconds = [self.times.read(reader, column) for column in time_columns]
        inputs = [read_numbers(reader, *run) for run in block.stacked(schema.numeric_names)]
        for column, values in zip(time_columns, seconds, strict=True):
            inputs.append(times.model_inputs(values).ravel() if column.is_date else values)
        arrays["numbers"] = by_row(inputs, len(schema.number_inputs), len(block), np.float32)
        ids = self.ids.categories(reader)
        bags = [self.ids.bags(reader, column) for column in schema.by_kind[MULTI_VALUED]]
        return Parsed(arrays, seconds, ids, bags)


def by_row(runs: list[np.ndarray], columns: int, rows: int, dtype: type) -> np.ndarray:
    """Return [rows, columns], from runs of columns that are end to end."""
    if not runs:
        return np.empty((rows, 0), dtype)
    values = runs[0] if len(runs) == 1 else np.concatenate(runs, dtype=dtype)
    return values.reshape(columns, rows).T.astype(dtype, "C")


def _without(parsed: Parsed, rows: list[int]) -> Parsed:
    is_kept = np.ones(len(parsed.arrays["numbers"]), bool)
    is_kept[rows] = False
    return Parsed(
        {name: values[is_kept] for name, values in parsed.arrays.items()},
        [seconds[is_kept] for seconds in parsed.times],
        [ids.filtered(np.tile(is_kept, ids.columns)) for ids in parsed.ids],
        [Bags(sizes[is_kept], ids.filtered(is_kept.repeat(sizes))) for sizes, ids in parsed.bags],
    )

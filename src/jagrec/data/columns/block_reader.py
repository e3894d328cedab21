"""What the readers of numbers, labels and ids share while they work on one block."""

import numpy as np

from jagrec.data.columns.schema import Schema
from jagrec.data.reading.block import Block, Fault, Names, key_of
from jagrec.data.values.base import Values
from jagrec.data.values.numbers import AMBIGUOUS, Numbers
from jagrec.support.errors import quoted

_NO_MARK = "and the decimal mark is not known. Pass --decimal . or --decimal , to say which it is"


class BlockReader:
    """A block, its decimal mark, and the first fault that was found in each of its rows."""

    def __init__(self, block: Block, schema: Schema) -> None:
        self.block, self.schema = block, schema
        self.faults: dict[int, Fault] = {}
        self.decimal_mark = block.decimal_mark
        if block.decimal_mark == "?":
            self.decimal_mark = schema.decimal_mark or "?"
        elif block.decimal_mark is None and schema.decimal_mark == ",":
            self.decimal_mark = "?"  # Such files usually have points, so neither can be assumed.

    def numbers(self, names: Names, values: Values) -> Numbers:
        found = values.numbers(self.decimal_mark)
        if found.has(AMBIGUOUS):
            self.refuse(names, found.kinds == AMBIGUOUS, _NO_MARK)
        return found

    def refuse(self, names: Names, cells: np.ndarray, cause: str) -> None:
        """Record faults. `cells` is a mask or indices, over these columns' cells end to end."""
        places = cells.nonzero()[0] if cells.dtype == bool else cells
        if not len(places):
            return
        columns, all_rows = np.divmod(places, len(self.block))
        for column, name in enumerate(names):
            rows = np.setdiff1d(all_rows[columns == column], np.fromiter(self.faults, int))
            texts = self.block.values(name).take(rows).shown().to_pylist()
            for row, text in zip(rows.tolist(), texts, strict=True):
                what = f"column {quoted(name)} is {quoted(text) if text else 'empty'}"
                is_name = len(text) <= 2 * len(name) and key_of(text) == key_of(name)
                why = "so the header is repeated here" if is_name else cause
                self.faults[row] = int(self.block.lines[row]), f"{what}, {why}."

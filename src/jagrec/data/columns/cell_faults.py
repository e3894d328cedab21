"""The cells of a block that do not fit their column."""

import numpy as np

from jagrec.data.columns.schema import Column
from jagrec.data.reading.block import Block, Fault, key_of
from jagrec.support.errors import quoted


class CellFaults:
    """Each row keeps the first fault that is found in it."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.found: list[Fault] = []
        self.is_bad = np.zeros(len(block), bool)

    def refuse(self, column: Column, is_wrong: np.ndarray, cause: str) -> None:
        if is_wrong.any():
            self.refuse_rows(column, np.flatnonzero(is_wrong), cause)

    def refuse_rows(self, column: Column, rows: np.ndarray, cause: str) -> None:
        if not len(rows):
            return
        rows = np.unique(rows[~self.is_bad[rows]])
        texts = self._block.cells(column.name)[rows].shown().to_pylist()
        for line, text in zip(self._block.lines[rows].tolist(), texts, strict=True):
            what = f"column {quoted(column.name)} is {quoted(text) if text else 'empty'}"
            is_name = len(text) <= 2 * len(column.name) and key_of(text) == key_of(column.name)
            why = "so the header is repeated here" if is_name else cause
            self.found.append((line, f"{what}, {why}."))
        self.is_bad[rows] = True

"""Read a block's categorical and multi-valued columns."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jagrec.data.columns.cell_faults import CellFaults
from jagrec.data.columns.schema import Column, Schema
from jagrec.data.columns.speller import Speller
from jagrec.data.reading.block import Block, key_of
from jagrec.data.reading.streams import LONGEST_LINE
from jagrec.data.values import numbers, tokens
from jagrec.data.values.cells import Cells
from jagrec.data.values.conversion import TypedColumn
from jagrec.data.values.spelling import Spelling

_ROUNDED = "an id whose last digits are lost. Save the column as text, and not as numbers"
_AMBIGUOUS = (
    "which may be any of several ids, since those of the training files differ in their zeros or "
    "letter case. Give the column as text, spelled as it is there"
)


class Bags(NamedTuple):
    lengths: np.ndarray  # [n] int32
    items: Cells


class _Written(NamedTuple):
    """A column as its file has it."""

    column: Column
    cells: Cells
    typed: TypedColumn | None
    kept_words: int


@dataclass(frozen=True)
class IdReader:
    block: Block
    schema: Schema
    speller: Speller
    faults: CellFaults
    spellings: dict[str, Spelling] | None  # As a Parser has them.

    def ids(self, column: Column) -> Cells:
        written = self._written(column)
        mark = self.block.mark_of(column.name, self.schema.decimal_mark)
        tidy = tokens.tidy(written.cells, mark, self.schema.list_separator, written.kept_words)
        if tidy.seen & tokens.IS_NATIVE_LIST:
            is_list = tidy.flags & tokens.IS_NATIVE_LIST > 0
            self.faults.refuse(column, is_list, "a list, but the column has one value a row")
        if column.has_words:
            tidy = tidy.emptied(numbers.numbers_in(tidy.cells, mark).kinds != numbers.TEXT)
        elif written.typed and getattr(written.typed.values, "type", None) == pa.float32():
            is_inexact = np.abs(np.asarray(written.typed.values)) > 2**24
            self.faults.refuse(column, is_inexact, f"as a float32, and so {_ROUNDED}")
        ids, rounded = tokens.ids_in(tidy, self.speller.rules)
        self.faults.refuse_rows(column, rounded, _ROUNDED)
        return self._respelled(written, ids, tidy.seen, None)

    def bags(self, column: Column) -> Bags:
        written, declared = self._written(column), self.block.list_separators
        separator = column.list_separator or declared.get(key_of(column.name))
        separator = separator or self.schema.list_separator
        mark = self.block.mark_of(column.name, self.schema.decimal_mark)
        mark = None if separator == "," else mark  # Or 3,0 would be 3.
        lists = tokens.tidy(written.cells, mark, separator, written.kept_words)
        items, rows = tokens.items_in(lists, separator, written.kept_words)
        lengths = np.bincount(rows, minlength=len(self.block)).astype(np.int32)
        cause = f"a list of over {tokens.LONGEST_LIST:,} items, which is the limit"
        self.faults.refuse(column, lengths > tokens.LONGEST_LIST, cause)
        ids, rounded = tokens.ids_in(items, self.speller.rules)
        self.faults.refuse_rows(column, rows[rounded], f"which holds {_ROUNDED}")
        return Bags(lengths, self._respelled(written, ids, lists.seen | items.seen, rows))

    def _written(self, column: Column) -> _Written:
        typed = self.block.typed_column(self.block.name_for(column.name) or "")
        cells = typed.cells(self.speller.style(column)) if typed else self.block.cells(column.name)
        if typed and len(cells.data) > LONGEST_LINE:
            cause = f"a cell of over {LONGEST_LINE:,} bytes, which is the limit"
            self.faults.refuse(column, cells.ends - cells.starts > LONGEST_LINE, cause)
        return _Written(column, cells, typed, self.speller.kept_words(column, cells.is_typed))

    def _respelled(
        self, written: _Written, ids: Cells, seen: int, rows: np.ndarray | None
    ) -> Cells:
        """As the training files have them. If they are items, `rows` has the row of each."""
        column, cells, typed, _ = written
        if self.spellings is not None:
            spelling = (self.spellings.get(column.name) or Spelling()).with_ids(ids)
            if seen & tokens.ALL_WORDS:
                spelling = spelling.with_words(seen, cells.is_typed)
            if typed and not spelling.has_unspelled and typed.has_unspelled():
                spelling = replace(spelling, has_unspelled=True)
            self.spellings[column.name] = spelling
            return ids

        def are_unspelled() -> np.ndarray:
            found = typed.are_unspelled() if typed else np.zeros(len(cells), bool)
            return found if rows is None else found[rows]

        ids, unclear = self.speller.respelled(column, ids, are_unspelled)
        self.faults.refuse_rows(column, unclear if rows is None else rows[unclear], _AMBIGUOUS)
        return ids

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
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.conversion import TypedColumn
from jagrec.data.values.spelling import Spelling

_ROUNDED = "an id whose last digits are lost. Save the column as text, and not as numbers"
_AMBIGUOUS = (
    "which may be any of several ids, since those of the training files differ in their zeros or "
    "letter case. Give the column as text, spelled as it is there"
)


class Bags(NamedTuple):
    lengths: np.ndarray  # [n] int32
    items: StringColumn


class _Written(NamedTuple):
    """A column as its file has it. JSON has no cell where a row lacks the key."""

    column: Column
    cells: StringColumn
    typed: TypedColumn | None
    kept_words: int

    def rows_of(self, places: np.ndarray) -> np.ndarray:
        return self.typed.rows_of(places) if self.typed else places


@dataclass(frozen=True)
class IdReader:
    block: Block
    schema: Schema
    speller: Speller
    faults: CellFaults
    spellings: dict[str, Spelling] | None  # As a Parser has these two.
    notes_shapes: bool

    def ids(self, column: Column) -> StringColumn:
        written = self._written(column)
        mark, typed = self.block.mark_of(column.name, self.schema.decimal_mark), written.typed
        tidy = tokens.tidy(written.cells, mark, self.schema.list_separator, written.kept_words)
        if tidy.seen & tokens.IS_NATIVE_LIST:
            lists = np.flatnonzero(tidy.flags & tokens.IS_NATIVE_LIST)
            self._refuse(written, lists, "a list, but the column has one value a row")
        if column.has_words:
            tidy = tidy.emptied(numbers.numbers_in(tidy.cells, mark).kinds != numbers.TEXT)
        elif typed and getattr(typed.values, "type", None) == pa.float32():
            inexact = np.flatnonzero(np.abs(np.asarray(typed.values)) > 2**24)
            self._refuse(written, inexact, f"as a float32, and so {_ROUNDED}")
        ids, rounded = tokens.ids_in(tidy, self.speller.rules)
        self._refuse(written, rounded, _ROUNDED)
        ids = self._respelled(written, ids, tidy.seen, None)
        return typed.spread(ids) if typed else ids

    def bags(self, column: Column) -> Bags:
        written, declared = self._written(column), self.block.list_separators
        separator = column.list_separator or declared.get(key_of(column.name))
        separator = separator or self.schema.list_separator
        mark = self.block.mark_of(column.name, self.schema.decimal_mark)
        mark = None if separator == "," else mark  # Or 3,0 would be 3.
        lists = tokens.tidy(written.cells, mark, separator, written.kept_words)
        items, places = tokens.items_in(lists, separator, written.kept_words)
        lengths = np.bincount(written.rows_of(places), minlength=len(self.block)).astype(np.int32)
        cause = f"a list of over {tokens.LONGEST_LIST:,} items, which is the limit"
        self.faults.refuse(column, lengths > tokens.LONGEST_LIST, cause)
        ids, rounded = tokens.ids_in(items, self.speller.rules)
        self._refuse(written, places[rounded], f"which holds {_ROUNDED}")
        return Bags(lengths, self._respelled(written, ids, lists.seen | items.seen, places))

    def _written(self, column: Column) -> _Written:
        name = self.block.name_for(column.name)
        typed = self.block.typed_column(name or "")
        if name is None and self.block.may_omit_columns:
            typed = TypedColumn([], len(self.block), [])
        cells = typed.texts(self.speller.style(column)) if typed else self.block.cells(column.name)
        written = _Written(column, cells, typed, self.speller.kept_words(column, cells.is_typed))
        if typed and len(cells.data) > LONGEST_LINE:
            cause = f"a cell of over {LONGEST_LINE:,} bytes, which is the limit"
            self._refuse(written, np.flatnonzero(cells.ends - cells.starts > LONGEST_LINE), cause)
        return written

    def _respelled(
        self, written: _Written, ids: StringColumn, seen: int, places: np.ndarray | None
    ) -> StringColumn:
        """As the training files have them. If they are items, `places` has the cell of each."""
        column, cells, typed, _ = written
        if self.spellings is not None:
            spelling = self.spellings.get(column.name) or Spelling()
            spelling = spelling.with_ids(ids) if self.notes_shapes else spelling
            if seen & tokens.ALL_WORDS:
                spelling = spelling.with_words(seen, cells.is_typed)
            if typed and not spelling.has_unspelled and typed.has_unspelled():
                spelling = replace(spelling, has_unspelled=True)
            self.spellings[column.name] = spelling
            return ids

        def are_unspelled() -> np.ndarray:
            found = typed.are_unspelled() if typed else np.zeros(len(cells), bool)
            return found if places is None else found[places]

        ids, unclear = self.speller.respelled(column, ids, are_unspelled)
        self._refuse(written, unclear if places is None else places[unclear], _AMBIGUOUS)
        return ids

    def _refuse(self, written: _Written, places: np.ndarray, cause: str) -> None:
        if len(places):
            self.faults.refuse_rows(written.column, written.rows_of(places), cause)

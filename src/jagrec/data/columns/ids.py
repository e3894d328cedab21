"""Read a block's categorical and multi-valued columns."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jagrec.data.columns import schema
from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.schema import Column
from jagrec.data.columns.speller import IdGroup, Speller
from jagrec.data.columns.text import hashed_words
from jagrec.data.reading.block import Names, key_of
from jagrec.data.reading.streams import LONGEST_LINE
from jagrec.data.values import tokens
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.base import Items, Values
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.numbers import TEXT, parse_numbers
from jagrec.data.values.spelling import Spelling

_LONGEST_LIST = 10_000
_LARGEST_EXACT_FLOAT32 = 2**24
_ROUNDED = "an id whose last digits are lost. Save the column as text, and not as numbers"
_AMBIGUOUS = (
    "which may be any of several ids, since those of the training files differ in their zeros or "
    "letter case. Give the column as text, spelled as it is there"
)


class Ids(NamedTuple):
    """The ids of some columns, end to end, as vocabularies store them."""

    texts: StringColumn
    indices: np.ndarray | None = None  # Each cell's text, if only distinct values have one.
    columns: int = 1

    def for_cells(self, by_text: np.ndarray) -> np.ndarray:
        return by_text if self.indices is None else by_text[self.indices]

    def cells(self) -> StringColumn:
        return self.texts if self.indices is None else self.texts[self.indices]

    def filtered(self, is_kept: np.ndarray) -> "Ids":
        kept = is_kept if self.indices is None else self.indices[is_kept]
        return Ids(self.texts[kept], None, self.columns)


class Bags(NamedTuple):
    lengths: np.ndarray  # [n] int32
    items: Ids


@dataclass(slots=True)
class _Run:
    """Values that are being converted to ids, and the maps back to their rows for errors."""

    reader: BlockReader
    group: IdGroup
    values: Values
    indices: np.ndarray | None = None  # For each cell or item, its value, if those are distinct.
    rows: np.ndarray | None = None  # For each item.
    origins: np.ndarray | None = None  # For each id, its value, if those were split.

    def cleaned(self, decimal_mark: str | None, separator: str = "|") -> tokens.Cleaned:
        texts, is_typed = self.values.texts(self.group.style), self.values.is_typed
        if is_typed and len(texts.data) > LONGEST_LINE:
            sizes = Ids(texts, self.indices).for_cells(texts.ends - texts.starts)
            sizes = sizes if self.rows is None else np.bincount(self.rows, sizes)
            cause = f"a cell of over {LONGEST_LINE:,} bytes, which is the limit"
            self.reader.refuse(self.group.names, sizes > LONGEST_LINE, cause)
        if decimal_mark and not self.group.style.is_exact and self.values.are_unspelled().any():
            decimal_mark = None  # Typed numbers are written with a point, perhaps as 12.000.
        return tokens.clean(texts, decimal_mark, separator, self.group.kept_words[is_typed])

    def are_unspelled(self) -> np.ndarray:
        found = self.values.are_unspelled()
        return found if self.origins is None else found[self.origins]

    def refuse(self, ids: np.ndarray, cause: str) -> None:
        if len(ids):
            cells = ids if self.origins is None else self.origins[ids]
            cells = cells if self.indices is None else np.isin(self.indices, cells)
            rows = cells if self.rows is None else self.rows[cells]
            self.reader.refuse(self.group.names, rows, cause)


@dataclass
class IdReader:
    speller: Speller
    stacks_columns: bool = True  # Or else each `Ids` has one column.
    # For training files: ids are taken as they are written, and their spellings are recorded here.
    spellings: dict[str, Spelling] | None = None
    records_shapes: bool = True  # A vocabulary shows them more quickly, if there will be one.

    def categories(self, reader: BlockReader) -> list[Ids]:
        groups = self.speller.categorical_groups
        if not self.stacks_columns:
            groups = [(name,) for names in groups for name in names]
        runs = (run for names in groups for run in reader.block.stacked(names))
        return [self._categories(reader, names, values) for names, values in runs]

    def bags(self, reader: BlockReader, column: Column) -> Bags:
        values, count = reader.block.values(column.name), len(reader.block)
        if column.form == schema.TEXT:
            lengths, words = hashed_words(values)
            return Bags(lengths, Ids(words))
        lists = values.flattened() or Items(values, np.arange(count), np.zeros(count, bool))
        run = _Run(reader, self.speller.group((column.name,)), lists.values, rows=lists.rows)
        are_items, rows = lists.are_lists[lists.rows], lists.rows
        if np.count_nonzero(are_items) == len(are_items):
            run.values, run.indices = run.values.distinct()
            items = run.cleaned(None)
        else:
            separator = _separator(reader, column)
            mark = None if separator == "," else reader.decimal_mark  # Or 3,0 would be 3.
            whole = run.cleaned(mark, separator)
            texts, run.origins = tokens.split_lists(whole, separator, are_items)
            items = tokens.clean(texts, kept=run.group.kept_words[values.is_typed])
            items, rows = items._replace(seen=items.seen | whole.seen), rows[run.origins]
        ids = Ids(self._spelled(run, items, f"which holds {_ROUNDED}"), run.indices)
        if np.count_nonzero(is_empty := ids.texts.are_empty()):
            is_kept = ids.for_cells(~is_empty)
            ids, rows = ids.filtered(is_kept), rows[is_kept]
        lengths = np.bincount(rows, minlength=count).astype(np.int32)
        if len(rows) > _LONGEST_LIST:
            cause = f"a list of over {_LONGEST_LIST:,} items, which is the limit"
            reader.refuse(run.group.names, lengths > _LONGEST_LIST, cause)
        return Bags(lengths, ids)

    def _categories(self, reader: BlockReader, names: Names, values: Values) -> Ids:
        if (lists := values.flattened()) is not None:
            reader.refuse(names, lists.are_lists, "a list, but the column has one value a row")
        run = _Run(reader, self.speller.group(names), values)
        if len(names) == 1:
            run.values, run.indices = values.distinct()
        cleaned = run.cleaned(reader.decimal_mark)
        if run.group.has_words is not None:  # Its numbers are in the numeric column of this name.
            is_word = parse_numbers(cleaned.cells, reader.decimal_mark).kinds == TEXT
            has_words = run.group.has_words.repeat(len(is_word) // len(names))
            cleaned = cleaned.emptied(has_words & ~is_word)
        if type(run.values) is ArrowValues and run.values.type == pa.float32():
            is_large = np.abs(run.values.numbers(None).values) > _LARGEST_EXACT_FLOAT32
            inexact = np.flatnonzero(is_large & ~cleaned.cells.are_empty())
            run.refuse(inexact, f"as a float32, and so {_ROUNDED}")
        return Ids(self._spelled(run, cleaned, _ROUNDED), run.indices, len(names))

    def _spelled(self, run: _Run, cleaned: tokens.Cleaned, if_rounded: str) -> StringColumn:
        """Return the ids as the training files have them."""
        ids, rounded = tokens.canonical_ids(cleaned, self.speller.normalize, self.speller.rules)
        run.refuse(rounded, if_rounded)
        if self.spellings is None:
            ids, ambiguous = self.speller.respelled(run.group, ids, run.are_unspelled)
            run.refuse(ambiguous, _AMBIGUOUS)
            return ids
        (name,) = run.group.names
        spelling = self.spellings[name]
        if self.records_shapes:
            spelling = spelling.with_ids(ids)
        if cleaned.seen & tokens.ALL_WORDS:
            spelling = spelling.with_words(cleaned.seen, run.values.is_typed)
        if not spelling.has_unspelled and run.values.are_unspelled().any():
            spelling = replace(spelling, has_unspelled=True)
        self.spellings[name] = spelling
        return ids


def _separator(reader: BlockReader, column: Column) -> str:
    """Return the list separator: the model's own, or else that of a RecBole header."""
    if column.list_separator or key_of(column.name).endswith(":token_seq"):
        return reader.schema.separator_of(column)
    return reader.block.list_separator(column.name) or reader.schema.list_separator

"""Spell ids as a model's training files spelled them, so that 123 finds the row of 00123."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagrec.data.columns import format_1
from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, Column, Schema
from jagrec.data.reading.block import Names
from jagrec.data.values import tokens
from jagrec.data.values.base import FOR_IDS, Style
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.spelling import Alternatives, shapes_of
from jagrec.support.errors import quoted


class IdGroup(NamedTuple):
    """What kernels need to know of id columns that are read in one call, with a row for each."""

    names: Names
    style: Style
    kept_words: dict[bool, np.ndarray]  # By whether the values are typed.
    odd_shapes: np.ndarray
    has_words: np.ndarray | None  # None if no column has.


class Speller:
    """Gives ids the spelling of a schema's training files. Threads may share one.

    Args:
        known: For each id column, the ids of training. Empty if there is no vocabulary.
        mapped_ids: Returns the 64-bit ids that a model's id maps hold, if it has such maps.
    """

    def __init__(
        self,
        schema: Schema,
        known: Sequence[StringColumn] = (),
        mapped_ids: Callable[[], np.ndarray] | None = None,
    ) -> None:
        self.rules = schema.rules
        self.normalize: tokens.Normalizer = format_1.AccentGuess(mapped_ids)
        if schema.accents:
            self.normalize = functools.partial(tokens.normalized, form=schema.accents)
        self._columns = {c.name: c for c in schema.of_kind(CATEGORICAL, MULTI_VALUED)}
        self._known = dict(zip(self._columns, known, strict=False))
        self._groups: dict[Names, IdGroup] = {}
        self._alternatives: dict[str, Alternatives] = {}
        by_style = itertools.groupby(schema.names(CATEGORICAL), self._style)
        self.categorical_groups = [tuple(names) for _, names in by_style]

    def group(self, names: Names) -> IdGroup:
        if names not in self._groups:
            columns = [self._columns[name] for name in names]
            has_words = np.array([column.has_words for column in columns])
            self._groups[names] = IdGroup(
                names,
                self._style(names[0]),
                {t: np.array([self.kept_words(c, t) for c in columns]) for t in (False, True)},
                np.array([column.spelling.odd_shapes for column in columns]),
                has_words if has_words.any() else None,
            )
        return self._groups[names]

    def kept_words(self, column: Column, is_typed: bool) -> int:
        """Return the bits of the words such as NA that are values in this column."""
        return column.spelling.kept_words(is_typed) if self.rules.keeps_words else 0

    def respelled(
        self, group: IdGroup, ids: StringColumn, are_unspelled: Callable[[], np.ndarray]
    ) -> tuple[StringColumn, np.ndarray]:
        """Return the ids, and the places of those that may be any of several ids of training."""
        shapes, is_any_odd = shapes_of(ids, group.odd_shapes)
        if not is_any_odd:
            return ids, tokens.NO_ROWS
        owners = np.arange(len(group.names)).repeat(len(ids) // len(group.names))
        places = np.flatnonzero(group.odd_shapes[owners, shapes])
        about = (values[places].tolist() for values in (owners, shapes, are_unspelled()))
        texts = []
        for text, owner, shape, is_unspelled in zip(ids[places].to_list(), *about, strict=True):
            column = self._columns[group.names[owner]]
            known = self._alternatives_of(column)
            texts.append(column.spelling.respelled(text, shape, is_unspelled, known))
        ids = ids.replaced(places, StringColumn.of([text or "" for text in texts]))
        return ids, places[[text is None for text in texts]]

    def _style(self, name: str) -> Style:
        if self.rules.has_exact_texts:
            return FOR_IDS
        return format_1.style(self._columns[name], has_vocabulary=name in self._known)

    def _alternatives_of(self, column: Column) -> Alternatives | None:
        if column.name not in self._alternatives and column.name in self._known:
            self._alternatives[column.name] = column.spelling.alternatives(self._known[column.name])
        return self._alternatives.get(column.name)


def with_known_ids(schema: Schema, known: Sequence[StringColumn]) -> tuple[Schema, list[str]]:
    """Return the schema with the spellings of all training ids, and notices of twins among them."""
    spellings, notices = {}, []
    for column, ids in zip(schema.of_kind(CATEGORICAL, MULTI_VALUED), known, strict=False):
        spelling = column.spelling.with_ids(ids)
        twins = spelling.twins_in(ids)
        spellings[column.name] = replace(spelling, has_twins=bool(twins))
        if twins:
            notices.append(
                f"column {quoted(column.name)} has both {quoted(twins[0])} and "
                f"{quoted(twins[1])}. They are two ids. If they are one, write them alike."
            )
    return schema.with_spellings(spellings), notices

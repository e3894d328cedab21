"""The ids of a schema's columns, spelled as its training files spelled them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jagrec.data.columns import format_1
from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, Column, Schema
from jagrec.data.values import tokens
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.conversion import FOR_IDS, Style
from jagrec.data.values.spelling import Alternatives, shapes_of
from jagrec.support.errors import quoted


class Speller:
    """Gives cells the spelling of a schema's training files. Threads may share one.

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
        self._is_format_1 = schema.id_rules == 1
        self._known = dict(zip(schema.names(CATEGORICAL, MULTI_VALUED), known, strict=False))
        self._alternatives: dict[str, Alternatives] = {}
        normalize = functools.partial(tokens.normalized, form=schema.accents or "NFC")
        guess = format_1.AccentGuess(mapped_ids)
        self.rules = tokens.IdRules(normalize if schema.accents else guess, self._is_format_1)

    def style(self, column: Column) -> Style:
        if self._is_format_1:
            return format_1.style(column, has_vocabulary=column.name in self._known)
        return FOR_IDS

    def kept_words(self, column: Column, is_typed: bool) -> int:
        return 0 if self._is_format_1 else column.spelling.kept_words(is_typed)

    def respelled(
        self, column: Column, ids: StringColumn, are_unspelled: Callable[[], np.ndarray]
    ) -> tuple[StringColumn, np.ndarray]:
        """The ids, and the places of those that may be any of several ids of training."""
        spelling = column.spelling
        shapes, is_any_odd = shapes_of(ids, spelling.odd_shapes[None])
        if not is_any_odd:
            return ids, np.empty(0, np.int64)
        rows = np.flatnonzero(spelling.odd_shapes[shapes])
        unspelled = are_unspelled()[rows]
        odd = ids[rows].to_arrow().to_pylist(), shapes[rows].tolist(), unspelled.tolist()
        known = self.alternatives(column)
        texts = [spelling.respelled(*one, known) for one in zip(*odd, strict=True)]
        return ids.replaced(rows, StringColumn.of(texts)), rows[[text is None for text in texts]]

    def alternatives(self, column: Column) -> Alternatives | None:
        if column.name not in self._alternatives and column.name in self._known:
            self._alternatives[column.name] = column.spelling.alternatives(self._known[column.name])
        return self._alternatives.get(column.name)


def with_twins_noted(schema: Schema, known: Sequence[StringColumn]) -> tuple[Schema, list[str]]:
    """The schema once all ids of its training files are known, and notices for the user."""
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

"""From a column's ids to the rows of its embedding table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionaries
from jagrec.data.values.hashing import hashes_of, raw_ids_of

_FIRST = slice(1)


@dataclass(frozen=True)
class Vocabulary:
    """Each known value has a row of its own. All others share the rows before those, by hash.

    With no known values, that is plain hashing. With `keeps_ids` the model maps the ids itself.
    """

    values: StringColumn  # In the order of their rows.
    unknown_rows: int
    keeps_ids: bool = False

    @staticmethod
    def ranked(values: StringColumn, unknown_rows: int) -> "Vocabulary":
        """Make one of values that come most frequent first.

        Steps of the golden ratio spread any number of first ones evenly over the table, and so over
        its row shards, however many there will be.
        """
        count = len(values)
        step = round(count * (math.sqrt(5) - 1) / 2)
        while count and math.gcd(step, count) != 1:
            step += 1
        ranks = np.empty(count, np.int64)
        ranks[np.arange(1, count + 1) * step % max(count, 1)] = np.arange(count)
        return Vocabulary(StringColumn.between(*values[ranks].packed()), unknown_rows)

    def __len__(self) -> int:
        return self.unknown_rows + len(self.values)


class VocabularyIndex:
    """Finds the table rows of ids, for several columns in one call. Threads may share one."""

    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self._keeps_ids = any(one.keeps_ids for one in vocabularies)
        self._shared = np.array([one.unknown_rows for one in vocabularies], np.uint64)
        self._hashes = any(one.unknown_rows > 1 for one in vocabularies)
        self._known: Dictionaries | None = None
        if any(len(one.values) for one in vocabularies):
            first_rows = [one.unknown_rows for one in vocabularies]
            self._known = Dictionaries([one.values for one in vocabularies], first_rows)

    def rows(self, ids: StringColumn, columns: slice = _FIRST) -> np.ndarray:
        """Return int32 rows for an equal run of ids in each column; with `keeps_ids`, int64 ids."""
        if self._keeps_ids:
            return raw_ids_of(ids)
        if self._known and not self._hashes:
            return self._known.find(ids, columns)
        shared = self._shared[columns].repeat(len(ids) // len(self._shared[columns]))
        if self._known is None:
            return (hashes_of(ids) % shared).astype(np.int32)
        rows = self._known.find(ids, columns)
        is_unknown = rows < shared
        rows[is_unknown] = hashes_of(ids[is_unknown]) % shared[is_unknown]
        return rows

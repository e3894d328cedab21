"""From a column's values to the rows of its table."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from jagrec.data.values.cells import Cells
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.values.hashing import hashes_of, raw_ids_of


@dataclass(frozen=True)
class Vocabulary:
    """Each known value has a row of its own. All others share the rows before those, by hash.

    With no known values, that is plain hashing. With `keeps_ids` the model maps the ids itself.
    """

    values: Cells  # In the order of their rows.
    unknown_rows: int
    keeps_ids: bool = False

    @staticmethod
    def ranked(values: Cells, unknown_rows: int) -> "Vocabulary":
        """For values that come most frequent first.

        Steps of the golden ratio spread any number of first ones evenly over the table, and so over
        its row shards, however many there will be.
        """
        count = len(values)
        step = round(count * (math.sqrt(5) - 1) / 2)
        while count and math.gcd(step, count) != 1:
            step += 1
        ranks = np.empty(count, np.int64)
        ranks[np.arange(1, count + 1) * step % max(count, 1)] = np.arange(count)
        return Vocabulary(Cells.between(*values[ranks].packed()), unknown_rows)

    def __len__(self) -> int:
        return self.unknown_rows + len(self.values)

    def rows(self, ids: Cells) -> np.ndarray:
        """int32; or with `keeps_ids`, the raw ids as int64."""
        if self.keeps_ids:
            return raw_ids_of(ids)
        if not len(self.values):
            return self.shared_rows(ids)
        rows = self._dictionary.find(ids) + np.int32(self.unknown_rows)
        if self.unknown_rows > 1:
            is_unknown = rows < self.unknown_rows
            rows[is_unknown] = self.shared_rows(ids[is_unknown])
        return rows

    def shared_rows(self, ids: Cells) -> np.ndarray:
        return (hashes_of(ids) % np.uint64(self.unknown_rows)).astype(np.int32)

    @functools.cached_property
    def _dictionary(self) -> Dictionary:
        return Dictionary(self.values)

"""Newcomers: values that get a table row only because of the held-out rows.

Validation must not know them, so the fitted features do not. The final model also learns the
held-out rows, and has these values at the ends of its tables.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.features import Features
from jagrec.data.preparing.array_files import ArrayFiles
from jagrec.data.values.cells import StringColumn

# Of the arrays in the validation part that only refitting reads.
REFIT = "refit-"


@dataclass(frozen=True)
class Newcomers:
    """The new values of one column, in the order of their rows."""

    values: StringColumn
    popularity: np.ndarray | None  # If the column has that input.

    def write(self, files: ArrayFiles, column: int) -> None:
        text, bounds = self.values.packed()
        arrays = {"text": text, "bounds": bounds, "popularity": self.popularity}
        for name, values in arrays.items():
            if values is not None:
                files.append(f"valid-{REFIT}new-{name}-{column}", values)

    @staticmethod
    def read(valid: Mapping[str, np.ndarray], column: int) -> "Newcomers | None":
        text, bounds, popularity = (
            valid.get(f"{REFIT}new-{name}-{column}") for name in ("text", "bounds", "popularity")
        )
        if text is None or bounds is None:
            return None
        return Newcomers(StringColumn.between(text, bounds), popularity)


def features_for_refit(features: Features, valid: Arrays) -> Features:
    """Return `features` with the newcomers and their events. Every known value keeps its row."""
    vocabularies, dense = list(features.vocabularies), features.dense
    popularity = dense.popularity_by_column()
    for column, vocabulary in enumerate(features.vocabularies):
        if (new := Newcomers.read(valid, column)) is None:
            continue
        (known, known_bounds), (text, bounds) = vocabulary.values.packed(), new.values.packed()
        values = StringColumn.between(
            np.r_[known, text], np.r_[known_bounds, bounds[1:] + len(known)]
        )
        vocabularies[column] = replace(vocabulary, values=values)
        if new.popularity is not None:
            popularity[column] = np.r_[popularity[column], new.popularity]
    history = features.history and features.history.with_rows(rows_for_refit(valid))
    dense = replace(dense, **packed(popularity))
    return replace(features, vocabularies=vocabularies, dense=dense, history=history)


def rows_for_refit(valid: Arrays) -> Arrays:
    """Return the held-out rows, as `features_for_refit` encodes them."""
    return {name: valid.get(REFIT + name, values) for name, values in valid.items()}


def packed(popularity: Mapping[int, np.ndarray]) -> Arrays:
    """Return the columns' popularity, as the fields of DenseInputs."""
    starts = np.cumsum([0, *map(len, popularity.values())])[:-1]
    return {
        "popular": np.array([list(popularity), starts], np.int64),
        "popularity": np.concatenate([np.empty(0, np.float32), *popularity.values()]),
    }

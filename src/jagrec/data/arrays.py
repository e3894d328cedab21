"""Encoded rows, as named arrays.

`numbers` [n, inputs], `ids` [n, categorical columns], `labels` and `weights` have an entry for each
row. List column i has `items-i`, and the n + 1 `bounds-i` between the rows' items. For earlier
events, `actors` [n, 2] has the user's and the item's 64-bit ids, and `clock` the time, or NaN.
"""

import numpy as np

Arrays = dict[str, np.ndarray]


def bounds_of(lengths: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=bounds[1:], dtype=np.int64)
    return bounds


def take_rows(arrays: Arrays, rows: np.ndarray) -> Arrays:
    """Return a copy of these rows. Arrays of other names are left out."""
    names = "numbers", "ids", "labels", "weights", "actors", "clock"
    taken = {name: arrays[name].take(rows, axis=0) for name in names if name in arrays}
    column = 0
    while (bounds := arrays.get(f"bounds-{column}")) is not None:
        starts = bounds[rows]
        lengths = bounds[rows + 1] - starts
        taken[f"bounds-{column}"] = new = bounds_of(lengths)
        places = (starts - new[:-1]).repeat(lengths) + np.arange(new[-1])
        taken[f"items-{column}"] = arrays[f"items-{column}"][places]
        column += 1
    return taken

"""The records that kernels read. On the Python side each is a row of a 64-bit tensor."""

from typing import NamedTuple

import numpy as np

from jagrec.kernels.interface import Lookup
from jagrec.kernels.optimizers import Hyperparameters
from jagrec.kernels.records import DIRECTORY_FIELDS, TableRecord, Visit
from jagrec.kernels.slots import Probing, Run

_SLOTS = "owners", "stamps", "held", "pinned", "pins"  # Addresses, and their lengths.
_FILL = "shard", "values", "dim", "first_column", "key", "start", "end"
_ADAM = "size", "weights", "gradient", "means", "squares", "step"
_MOVE = "target", "target_bytes", "source", "source_bytes", "row_bytes", "start", "end"


class Product(NamedTuple):
    """out = left @ right, of [rows, depth] and [depth, columns]. `out` is contiguous."""

    rows: int
    depth: int
    columns: int
    left: int  # An address, and the steps between its rows and between its columns.
    left_row: int
    left_column: int
    right: int
    right_row: int
    right_column: int
    out: int
    bias: int = 0  # An address, or 0.
    relu: int = 0
    passed: int = 0  # A ReLU's output, of the result's shape, which masks the result.
    sums: int = 0  # Where to write the sum of each of the left's rows.


_DTYPES: dict[str, list[tuple[str, type]]] = {
    "Table": [(name, np.int64) for name in TableRecord._fields],
    "Lookup": [(name, np.int64) for name in Lookup._fields],
    "Hyperparameters": [(name, np.float64) for name in Hyperparameters._fields],
    "Product": [(name, np.int64) for name in Product._fields],
    "Run": [(name, np.int64) for name in Run._fields],
    "Slots": [(name, np.int64) for name in (*Probing._fields, *_SLOTS)],
    "Fill": [(name, np.int64) for name in _FILL],
    "Adam": [(name, np.int64) for name in _ADAM],
    "Move": [(name, np.int64) for name in _MOVE],
    "Directory": [(name, np.int64) for name in DIRECTORY_FIELDS],
    "Visit": [(name, np.int64) for name in Visit._fields],
    # One use of a row: where its gradient is, and the row's next use and the one before, or 0.
    # For a hot row, `before` is the complement of its place among the sums.
    "Use": [
        *((name, np.int64) for name in ("row", "position")),
        ("scale", np.float32),
        *((name, np.int32) for name in ("next", "before")),
    ],
}
RECORDS = {name: np.dtype(fields, align=True) for name, fields in _DTYPES.items()}

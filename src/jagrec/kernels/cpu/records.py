"""The records that kernels read. On the Python side each is a row of a 64-bit tensor."""

import numpy as np

from jagrec.kernels.interface import Lookup
from jagrec.kernels.optimizers import Hyperparameters
from jagrec.kernels.records import DIRECTORY_FIELDS, TableRecord, Visit
from jagrec.kernels.slots import Probing, Run

_SLOTS = "owners", "stamps", "held", "pinned", "pins"  # Addresses, and their lengths.
_FILL = "shard", "values", "dim", "first_column", "key", "start", "end"
_MOVE = "target", "target_bytes", "source", "source_bytes", "row_bytes", "start", "end"

_DTYPES: dict[str, list[tuple[str, type]]] = {
    "Table": [(name, np.int64) for name in TableRecord._fields],
    "Lookup": [(name, np.int64) for name in Lookup._fields],
    "Hyperparameters": [(name, np.float64) for name in Hyperparameters._fields],
    "Run": [(name, np.int64) for name in Run._fields],
    "Slots": [(name, np.int64) for name in (*Probing._fields, *_SLOTS)],
    "Fill": [(name, np.int64) for name in _FILL],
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

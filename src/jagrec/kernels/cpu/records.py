"""The records that kernels read. On the Python side each is a row of a 64-bit tensor."""

from typing import NamedTuple

import numpy as np

from jagrec.kernels.directories import DIRECTORY_FIELDS, Visit
from jagrec.kernels.interface import Hyperparameters, Lookup
from jagrec.kernels.slots import Probing, Run


class TableRecord(NamedTuple):
    weight: int  # addresses of the weights, then of the state in the order of STATE_SLOTS
    state0: int
    state1: int
    state2: int
    rows: int
    dim: int
    pitch: int  # from one row to the next, in values
    row_of: int  # an address, or 0
    own_rows: int
    first_row: int
    first_column: int
    whole_dim: int
    statistics: int  # an address
    statistics_pitch: int
    mean: int
    linear: int  # whether gradients may be added to the weights one by one
    rule: int
    key: int
    pool_kernel: int  # addresses of row kernels, 0 until they are needed
    dot_kernel: int
    scatter_kernel: int
    update_kernel: int
    table_kernel: int
    pool_cost: int  # about the bytes that one id moves
    update_cost: int  # 0 if the table is frozen


_SLOTS = "owners", "stamps", "held", "pinned", "pins"  # Addresses, and their lengths.
_FILL = "shard", "values", "dim", "first_column", "key", "start", "end"
_MOVE = "target", "target_bytes", "source", "source_bytes", "row_bytes", "start", "end"

_DTYPES: dict[str, list[tuple[str, type]]] = {
    "Table": [(name, np.int64) for name in TableRecord._fields],
    "Lookup": [(name, np.int64) for name in Lookup._fields],
    "Rule": [(name, np.float64) for name in Hyperparameters._fields],
    "Run": [(name, np.int64) for name in Run._fields],
    "Slots": [(name, np.int64) for name in (*Probing._fields, *_SLOTS)],
    "Fill": [(name, np.int64) for name in _FILL],
    "Move": [(name, np.int64) for name in _MOVE],
    "Directory": [(name, np.int64) for name in DIRECTORY_FIELDS],
    "Visit": [(name, np.int64) for name in Visit._fields],
    # One use of a row: where its gradient is, and the row's next use, or 0.
    "Use": [("row", np.int64), ("position", np.int64), ("scale", np.float32), ("next", np.int32)],
}
RECORDS = {name: np.dtype(fields, align=True) for name, fields in _DTYPES.items()}

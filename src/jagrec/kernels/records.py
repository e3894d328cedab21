"""Tables and cache directories as compiled kernels read them: rows of int64 words."""

from typing import NamedTuple

from jagrec.kernels.interface import Table

# The directory of an offloaded shard. Fields that end in _at are addresses.
_SETTINGS = "places_at", "row_of_at", "entries_at", "height", "capacity", "by_frequency"
_STATE = "homes", "filled", "evictions", "tick", "hand"
_LAST_CALL = "missed", "held", "written", "loaded", "initialised"
DIRECTORY_FIELDS = (*_SETTINGS, *_STATE, *_LAST_CALL)
# The fields of a cache slot's entry, and their number.
HOME, STAMP, USES, IS_DIRTY, ENTRY = range(5)


class Visit(NamedTuple):
    """One directory's part of a batch."""

    directory: int  # an address
    first_run: int
    end_run: int
    ids: int  # how many the runs have
    start: int  # of its part of each list, which has room for one more


class TableRecord(NamedTuple):
    weight: int  # addresses of the weights, and of the optimizer's state
    state0: int
    state1: int
    state2: int
    rows: int
    dim: int
    pitch: int  # from one row to the next: in values on a CPU, and in bytes on a GPU
    mean: int
    key: int
    row_of: int  # an address, or 0
    own_rows: int
    first_row: int
    first_column: int
    whole_dim: int
    statistics: int  # an address, or 0
    statistics_pitch: int
    param_group: int
    # For a GPU.
    variant: int = 0  # which launch serves it
    base: int = 0  # the rows of the tables before it
    # For a CPU.
    linear: int = 0  # whether gradients may be added to the weights one by one
    pool_kernel: int = 0  # addresses of row kernels, 0 until they are needed
    dot_kernel: int = 0
    scatter_kernel: int = 0
    fold_kernel: int = 0
    update_kernel: int = 0
    table_kernel: int = 0
    pool_cost: int = 0  # about the bytes that one id moves
    update_cost: int = 0  # 0 if the table is frozen


def record_of(table: Table, pitch: int, **back_end_fields: int) -> TableRecord:
    weight, statistics = table.weight, table.statistics
    state0, state1, state2 = [*(tensor.data_ptr() for tensor in table.state), 0, 0, 0][:3]
    return TableRecord(
        weight=weight.data_ptr(),
        state0=state0,
        state1=state1,
        state2=state2,
        rows=len(weight),
        dim=table.dim,
        pitch=pitch,
        mean=table.mean,
        key=table.key,
        row_of=0 if table.row_of is None else table.row_of.data_ptr(),
        own_rows=table.own_rows or len(weight),
        first_row=table.first_row,
        first_column=table.first_column,
        whole_dim=table.whole_dim,
        statistics=0 if statistics is None else statistics.data_ptr(),
        statistics_pitch=0 if statistics is None else statistics.size(1),
        param_group=table.param_group,
        **back_end_fields,
    )

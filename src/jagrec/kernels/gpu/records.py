"""Tables and lookups as rows of int64, and where kernels find each field."""

from itertools import islice
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jagrec.kernels.gpu.launching import Value
from jagrec.kernels.interface import Lookup, OptimizerKind, Table

_ELEMENTS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_NARROWEST = 4


class TableRecord(NamedTuple):
    weight: int  # addresses of the weights, then of the state in the order of STATE_SLOTS
    state0: int
    state1: int
    state2: int
    rows: int
    dim: int
    pitch: int  # from one row to the next, in bytes
    mean: int
    form: int  # which of the back end's forms it has
    base: int  # the rows of the tables before it
    key: int
    row_of: int  # an address, or 0
    first_row: int
    first_column: int
    whole_dim: int
    statistics: int  # an address
    statistics_pitch: int


_places = map(tl.constexpr, range(len(TableRecord._fields) + 1))
WEIGHT, STATE0, STATE1, STATE2, ROWS, DIM, PITCH, MEAN, FORM, BASE, KEY = islice(_places, 11)
ROW_OF, FIRST_ROW, FIRST_COLUMN, WHOLE_DIM, STATISTICS, STATISTICS_PITCH, TABLE_FIELDS = _places
TABLE, FEATURE, FIRST_BAG, BAGS, START, STRIDE, LOOKUP_FIELDS = map(
    tl.constexpr, range(len(Lookup._fields) + 1)
)


class Form(NamedTuple):
    """What kernels are compiled for. All tables of one form share a launch."""

    element: str  # or "packed"
    bits: int
    width: int  # the power of 2 that holds a row
    formula: OptimizerKind | None
    is_cut: bool
    only_measures: bool


def form_of(table: Table) -> Form:
    element = "packed" if table.weight.dtype == torch.uint8 else _ELEMENTS[table.weight.dtype]
    width = max(triton.next_power_of_2(table.dim), _NARROWEST)
    is_cut = table.statistics is not None
    return Form(element, table.bits, width, table.formula, is_cut, table.only_measures)


def record_of(table: Table, form: int, base: int) -> TableRecord:
    weight, statistics = table.weight, table.statistics
    state0, state1, state2 = [*(tensor.data_ptr() for tensor in table.state), 0, 0, 0][:3]
    return TableRecord(
        *(weight.data_ptr(), state0, state1, state2, len(weight), table.dim),
        *(weight.stride(0) * weight.element_size(), table.mean, form, base, table.key),
        0 if table.row_of is None else table.row_of.data_ptr(),
        *(table.first_row, table.first_column, table.whole_dim),
        *((0, 0) if statistics is None else (statistics.data_ptr(), statistics.size(1))),
    )


@triton.jit
def bags_of_program(lookups: Value, blocks: Value, COUNT: tl.constexpr) -> Value:
    """Each lookup has `blocks` programs. Returns this one's lookup, its bags, and which exist."""
    program = tl.program_id(0).to(tl.int64)
    lookup = lookups + program // blocks * LOOKUP_FIELDS
    bags = program % blocks * COUNT + tl.arange(0, COUNT)
    return lookup, bags, bags < tl.load(lookup + BAGS)

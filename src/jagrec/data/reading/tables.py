"""From an Arrow table to a block."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.id_rules import IdRules
from jagrec.data.reading.block import DEEPEST_NESTING, TOO_DEEP, Block, check_names
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.support.errors import InputError


def from_table(table: pa.Table, origin: str, first_row: int, format: str, rules: IdRules) -> Block:
    """Make a block of a table that is `flattened`."""
    arrays = map(_in_seconds, table.columns) if rules.has_exact_texts else table.columns
    parts = zip(table.column_names, arrays, strict=True)
    columns = {name: ArrowValues(_combined(part)) for name, part in parts}
    return Block(origin, format, columns, np.arange(first_row, first_row + len(table)), "row")


def flattened(table: pa.Table, origin: str) -> pa.Table:
    """Return the table with a column a.b for each field of a struct, and a name for each column."""
    check_nesting(table.schema, origin)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    names = [name or f"unnamed column {i}" for i, name in enumerate(table.column_names, 1)]
    check_names(names, origin)
    return table if all(table.column_names) else table.rename_columns(names)


def check_nesting(schema: pa.Schema, origin: str) -> None:
    if any(itertools.islice(levels_of(schema), DEEPEST_NESTING, None)):
        raise InputError(f"{origin}: {TOO_DEEP}.")


def levels_of(schema: pa.Schema) -> Iterator[list[pa.DataType]]:
    """Yield the types of the columns, then the types within those, and so on."""
    kinds = schema.types
    while kinds:
        yield kinds
        kinds = [kind.field(i).type for kind in kinds for i in range(kind.num_fields)]


def _in_seconds(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A duration's number would otherwise depend on its unit."""
    if not pa.types.is_duration(column.type):
        return column
    ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
    return compute.divide(ticks, 1000.0 ** ["s", "ms", "us", "ns"].index(column.type.unit))


def _combined(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:  # combine_chunks would copy it.
        return column.chunk(0)
    if pa.types.is_dictionary(column.type) and column.num_chunks > 1:
        # The chunks' categories together may overflow pandas' int8 indices.
        column = column.cast(pa.dictionary(pa.int32(), column.type.value_type))
    return column.combine_chunks()

"""Formats with types: Parquet, Arrow's tables, and TorchRec's .npy files."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from jagrec.data.reading import layouts, unpacking
from jagrec.data.reading.block import (
    DEEPEST_NESTING,
    MOST_COLUMNS,
    TOO_DEEP,
    Block,
    check_names,
    too_many_columns,
)
from jagrec.data.values.conversion import TypedColumn
from jagrec.support.errors import InputError

BLOCK_ROWS = 1 << 14


def read_parquet(path: Path, origin: str) -> Iterator[Block]:
    row = 1
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            if file.metadata.num_columns > MOST_COLUMNS:  # With those within structs.
                raise too_many_columns(origin)
            _check_nesting(file.schema_arrow, origin)
            check_names(file.schema_arrow.names, origin)
            for table in unpacking.bounded_tables(file, path, origin, BLOCK_ROWS):
                yield from_table(table, origin, row, "Parquet")
                row += len(table)
    except (pa.ArrowException, OSError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{origin}, at or after row {row}: the Parquet data is damaged or cut short ({cause})."
        ) from None


def read_npy(paths: Sequence[Path]) -> Iterator[Block]:
    """The labels, dense and sparse file of one day."""
    rows = [len(_mapped(path, part)) for path, part in zip(paths, layouts.NPY_COLUMNS, strict=True)]
    if len(set(rows)) > 1:
        counts = ", ".join(f"{path.name} {n:,}" for path, n in zip(paths, rows, strict=True))
        raise InputError(f"the files of {paths[1]} differ in their rows: {counts}.")
    for first in range(0, rows[0], BLOCK_ROWS):
        columns: dict[str, np.ndarray] = {}
        for path, (part, names) in zip(paths, layouts.NPY_COLUMNS.items(), strict=True):
            # Mapped anew, so that what was read does not stay resident.
            values = _mapped(path, part)[first : first + BLOCK_ROWS]
            columns |= dict(
                zip(names, values.T.astype(values.dtype.newbyteorder("=")), strict=True)
            )
        yield from_table(pa.table(columns), str(paths[1]), first + 1, "NumPy")


def from_table(table: pa.Table, origin: str, first_row: int, format: str = "Arrow") -> Block:
    _check_nesting(table.schema, origin)
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    names = [name or f"unnamed column {i}" for i, name in enumerate(table.column_names, 1)]
    check_names(names, origin)
    arrays = {name: part.combine_chunks() for name, part in zip(names, table.columns, strict=True)}
    typed = {name: TypedColumn(array, len(table)) for name, array in arrays.items()}
    return Block(
        origin,
        format,
        {name: column.cells for name, column in typed.items()},
        np.arange(first_row, first_row + len(table)),
        "row",
        typed=arrays,
        has_typed_numbers=lambda name: name in typed and typed[name].has_fractions(),
        typed_column=typed.get,
    )


def _check_nesting(schema: pa.Schema, origin: str) -> None:
    if any(itertools.islice(unpacking.levels_of(schema), DEEPEST_NESTING, None)):
        raise InputError(f"{origin}: {TOO_DEEP}.")


def _mapped(path: Path, part: str) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged or cut short: {error}.") from None
    array = array[:, None] if array.ndim == 1 else array
    width, kinds = len(layouts.NPY_COLUMNS[part]), "iu" if part == "sparse" else "biuf"
    if array.shape[1:] != (width,) or array.dtype.kind not in kinds:
        raise InputError(
            f"{path} holds {array.dtype} in the shape {array.shape}, and TorchRec's {part} file "
            f"has {width} {'integers' if part == 'sparse' else 'numbers'} a row."
        )
    return array

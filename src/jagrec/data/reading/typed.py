"""Formats with types: Parquet, Arrow's tables, and TorchRec's .npy files.

Their values are turned into text, so that a table gives the same model in every format.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from jagrec.data.reading import layouts
from jagrec.data.reading.block import Block, check_names
from jagrec.data.reading.records import cells_of
from jagrec.data.values.cells import ITEM_MARK, Cells
from jagrec.errors import InputError

BLOCK_ROWS = 1 << 14


def read_parquet(path: Path, origin: str) -> Iterator[Block]:
    row = 1
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            check_names(file.schema_arrow.names, origin)
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(BLOCK_ROWS, [group], use_threads=False):
                    yield from_table(pa.table(batch), origin, row, "Parquet")
                    row += len(batch)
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
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    names = [name or f"unnamed column {i}" for i, name in enumerate(table.column_names, 1)]
    check_names(names, origin)
    typed = {name: part.combine_chunks() for name, part in zip(names, table.columns, strict=True)}
    columns = {name: functools.partial(cells_in, array) for name, array in typed.items()}
    rows = np.arange(first_row, first_row + len(table))
    numbers = {name for name, array in typed.items() if _is_fractional(array.type)}
    block = Block(origin, format, columns, rows, "row", typed=typed)
    return replace(block, has_typed_numbers=numbers.__contains__)


def _is_fractional(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_floating(kind) or pa.types.is_decimal(kind)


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


def cells_in(array: pa.Array) -> Cells:
    try:
        return Cells.of(_texts(array))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # Maps, or bytes that are no text.
        return cells_of(array.to_pylist())


def _texts(array: pa.Array) -> pa.Array:
    kind, text = array.type, pa.large_string()
    if pa.types.is_dictionary(kind):
        return _texts(array.dictionary_decode())
    if pa.types.is_timestamp(kind) and kind.tz:
        return array.cast(pa.timestamp(kind.unit)).cast(text)
    if pa.types.is_floating(kind):  # Arrow would write the id 10000000000.0 as 1e+10.
        values = array.to_numpy(zero_copy_only=False).astype(np.float64)
        is_whole = (np.abs(values) <= 2**53) & (values == np.floor(values))
        whole = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(text)
        return whole if is_whole.all() else compute.if_else(is_whole, whole, array.cast(text))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = compute.list_value_length(array).fill_null(0).to_numpy()
        items = _texts(array.flatten()).fill_null("")
        lists = pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum(dtype=np.int64)], items)
        mark, nothing = pa.scalar(ITEM_MARK, text), pa.scalar("", text)
        joined = compute.binary_join_element_wise(nothing, compute.binary_join(lists, mark), mark)
        return compute.if_else(array.is_valid(), joined, nothing)
    return array.cast(text)

"""Bound the memory that reading Parquet takes. A few bytes of it can stand for gigabytes.

Arrow unpacks whole rows, so the sizes have to come from the file's metadata and dictionaries.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
from pyarrow import compute, parquet

from jagrec.data.reading.tables import levels_of
from jagrec.support.errors import InputError, quoted

STREAMING = {"buffer_size": 1 << 16, "pre_buffer": False}
BLOCK_BYTES = 1 << 26  # Also the limit for a row.
_VALUE_BYTES = 16  # What a value takes as a cell, beside its text.
# More than this, packed so tightly, might all be in one row.
_MOST_HIDDEN_BYTES, _MOST_PACKING = 1 << 28, 10_000
_SHORT_TEXT, _FEW_ROWS = 256, 256


@dataclass(frozen=True)
class _ColumnChunk:
    """One column of a row group."""

    name: str
    rows: int
    values: int
    stored_bytes: int
    page_bytes: int  # Once they are decompressed.
    repeated_bytes: int = 0  # The longest text that any number of values may refer to.

    @property
    def row_bytes(self) -> float:
        """The mean size of a row, decompressed."""
        return (self.values * (_VALUE_BYTES + self.repeated_bytes) + self.page_bytes) / self.rows

    @property
    def hidden_bytes(self) -> int:
        """The most that one row can have, if that is out of all proportion to the file."""
        most = (self.values - self.rows) * (_VALUE_BYTES + self.repeated_bytes) + self.page_bytes
        return most if most > _MOST_PACKING * self.stored_bytes else 0


def bounded_tables(
    file: parquet.ParquetFile, path: Path, origin: str, most_rows: int
) -> Iterator[pa.Table]:
    """Yield the file's rows, at most `most_rows` and about BLOCK_BYTES at a time."""
    # The size of a dictionary array does not tell that of its values.
    kinds = itertools.chain.from_iterable(levels_of(file.schema_arrow))
    may_join = not any(map(pa.types.is_dictionary, kinds))
    for group in range(file.num_row_groups):
        if not file.metadata.row_group(group).num_rows:
            continue
        batch_rows = min(_safe_rows(file, path, origin, group), most_rows)
        held: list[pa.RecordBatch] = []
        size = 0
        for batch in file.iter_batches(batch_rows, [group], use_threads=False):
            held.append(batch)
            size += batch.nbytes
            if not may_join or 2 * size > BLOCK_BYTES or (len(held) + 1) * batch_rows > most_rows:
                yield pa.Table.from_batches(held)
                held, size = [], 0
        if held:
            yield pa.Table.from_batches(held)


def _safe_rows(file: parquet.ParquetFile, path: Path, origin: str, group: int) -> int:
    """Return how many rows of a group can be unpacked at once."""
    about = file.metadata.row_group(group)
    columns = list(map(about.column, range(about.num_columns)))
    chunks = [
        _ColumnChunk(
            column.path_in_schema,
            about.num_rows,
            column.num_values,
            column.total_compressed_size,
            column.total_uncompressed_size,
            max(file.schema.column(i).length or 0, 0),
        )
        for i, column in enumerate(columns)
    ]
    rows = _checked_rows(chunks, origin)
    for i, (column, chunk) in enumerate(zip(columns, chunks, strict=True)):
        if column.physical_type != "BYTE_ARRAY":
            continue
        if "DELTA_BYTE_ARRAY" in column.encodings:  # Each text may repeat the one before it.
            rows = min(rows, _FEW_ROWS)
            is_packed = chunk.page_bytes > _MOST_PACKING // 10 * chunk.stored_bytes
            chunks[i] = replace(chunk, repeated_bytes=chunk.page_bytes if is_packed else 0)
        elif any("DICTIONARY" in encoding for encoding in column.encodings):
            longest = chunk.page_bytes
            if longest > _SHORT_TEXT and longest * chunk.values * len(chunks) > BLOCK_BYTES:
                longest = _longest_entry(file, path, group, i, min(rows, 4 * _FEW_ROWS))
            chunks[i] = replace(chunk, repeated_bytes=longest)
    return min(rows, _checked_rows(chunks, origin))


def _checked_rows(chunks: list[_ColumnChunk], origin: str) -> int:
    row_bytes = sum(chunk.row_bytes for chunk in chunks)
    if row_bytes > BLOCK_BYTES:
        largest = max(chunks, key=lambda chunk: chunk.row_bytes)
        raise InputError(
            f"{origin}: with column {quoted(largest.name)}, a row unpacks to over "
            f"{BLOCK_BYTES >> 20} MiB, which is the limit. Shorten its cells, or write the file "
            "without it."
        )
    if sum(chunk.hidden_bytes for chunk in chunks) > _MOST_HIDDEN_BYTES:
        largest = max(chunks, key=lambda chunk: chunk.hidden_bytes)
        raise InputError(
            f"{origin}: column {quoted(largest.name)} can unpack to over {_MOST_HIDDEN_BYTES >> 20}"
            f" MiB and {_MOST_PACKING:,} times its size in one row group, which is the limit. "
            "Write the file with smaller row groups, or without it."
        )
    return int(BLOCK_BYTES / max(row_bytes, 1))


def _longest_entry(file: parquet.ParquetFile, path: Path, group: int, leaf: int, rows: int) -> int:
    """Return the longest text in a column's dictionary, which comes with its first value."""
    options = {"metadata": file.metadata, **STREAMING}
    with parquet.ParquetFile(path, read_dictionary=[leaf], **options) as encoded:
        name = file.schema.column(leaf).path
        for batch in encoded.iter_batches(rows, [group], [name], use_threads=False):
            found = [entries for array in batch.columns for entries in _dictionaries_in(array)]
            if lengths := [compute.max(compute.binary_length(e)).as_py() for e in found if len(e)]:
                return max(lengths)
    return 0


def _dictionaries_in(array: pa.Array) -> list[pa.Array]:
    if isinstance(array, pa.ExtensionArray):
        return _dictionaries_in(array.storage)
    if pa.types.is_dictionary(array.type):
        return [array.dictionary]
    if pa.types.is_struct(array.type):
        return [found for part in array.flatten() for found in _dictionaries_in(part)]
    return _dictionaries_in(array.values) if array.type.num_fields else []

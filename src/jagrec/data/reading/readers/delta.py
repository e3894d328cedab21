"""The current version of a Delta Lake table. Its folder also holds rows that were removed.

deltalake reads the log. The files are read here, since its own scan gives no order of rows.
"""

import json
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.id_rules import IdRules
from jagrec.data.reading.block import Block
from jagrec.data.reading.data_file import DataFile
from jagrec.data.reading.partitions import NULL_MARKER
from jagrec.data.reading.readers import parquet
from jagrec.data.reading.tables import flattened
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.base import Values
from jagrec.support.errors import InputError

LOG = "_delta_log"
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"),
    *("vacuumProtocolCheck", "variantType", "variantType-preview"),
}


@dataclass(frozen=True)
class DeltaFile:
    """A Parquet file of the current version, with what the log says about it."""

    path: Path
    version: str  # The table's id and version.
    written: int  # In milliseconds since 1970.
    stored_names: Mapping[str, str]  # For each of the table's columns, its name in the files.
    types: Mapping[str, pa.DataType]
    partition: Mapping[str, pa.Scalar]
    deleted: np.ndarray  # The rows that a deletion vector has removed, counted from 1.

    def read(self, file: DataFile) -> Iterator[Block]:
        """Yield the rows that are left, with the table's columns. Those added since are empty."""
        for block in parquet.read(file):
            columns = {name: self._column(block, name, file.expected.rules) for name in self.types}
            block = replace(block, format="Delta Lake", columns=columns)
            is_deleted = np.isin(block.lines, self.deleted)
            yield block.take(np.flatnonzero(~is_deleted)) if is_deleted.any() else block

    def _column(self, block: Block, name: str, rules: IdRules) -> Values:
        if (value := self.partition.get(name)) is not None:
            is_marked = not value.is_valid and not rules.follows_hive
            return ArrowValues(pa.repeat(NULL_MARKER if is_marked else value, len(block)))
        if block.name_for(self.stored_names[name]) is None:
            return ArrowValues(pa.nulls(len(block), self.types[name]))
        return block.values(self.stored_names[name])


def current_files(root: Path) -> list[DeltaFile]:
    """Return the files of the table in `root`, which is a resolved path, that have rows left."""
    try:
        import deltalake
    except ImportError:
        raise InputError(
            f"{root} is a Delta table, whose files also hold rows that it has removed. To read "
            "it, run: pip install deltalake"
        ) from None
    try:
        table = deltalake.DeltaTable(root.as_uri())
        _check_supported(table, root)
        actions = pa.table(table.get_add_actions())
        deletions = dict(_deletions(table, root))
    except (deltalake.exceptions.DeltaError, OSError, pa.ArrowException) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{root}: the Delta table's log cannot be read ({cause}).") from None
    is_mapped = _mapping_mode(table) == "name"
    names = dict(_stored_names(json.loads(table.schema().to_json())["fields"], is_mapped, root))
    schema = flattened(pa.schema(table.schema().to_arrow()).empty_table(), str(root)).schema
    types = dict(zip(schema.names, schema.types, strict=True))
    version, files = f"{table.metadata().id} {table.version()}", []
    partitions = actions.select({"partition"} & set(actions.column_names)).flatten()
    keys = table.metadata().partition_columns
    for row, uri in enumerate(actions["path"].to_pylist()):
        path, written = _local_path(uri, root), actions["modification_time"][row].as_py()
        deleted = deletions.pop(path, np.empty(0, np.int64))
        if actions["num_records"][row].as_py() != len(deleted):
            partition = {key: partitions[f"partition.{key}"][row] for key in keys}
            files.append(DeltaFile(path, version, written, names, types, partition, deleted))
    if deletions:
        raise InputError(f"{root}: a deletion vector of this Delta table is for none of its files.")
    return files


def _mapping_mode(table: Any) -> str:
    return table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()


def _check_supported(table: Any, root: Path) -> None:
    unknown = sorted(set(table.protocol().reader_features or ()) - _READER_FEATURES)
    if _mapping_mode(table) == "id":
        unknown.append("column mapping by id")
    if unknown:
        raise _unsupported(root, ", ".join(unknown))


def _unsupported(root: Path, what: str) -> InputError:
    return InputError(
        f"{root} is a Delta table with {what}, which jagrec cannot read. Export it as Parquet."
    )


def _deletions(table: Any, root: Path) -> Iterator[tuple[Path, np.ndarray]]:
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, is_kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            rows = compute.indices_nonzero(compute.invert(is_kept.values)).to_numpy()
            yield _local_path(uri.as_py(), root), rows.astype(np.int64) + 1


def _local_path(uri: str, root: Path) -> Path:
    """Return the path of a file in the log. A shallow clone's lie outside its folder."""
    from urllib.request import url2pathname  # It imports much of the standard library.

    parts = urllib.parse.urlsplit(uri)
    if parts.scheme not in ("", "file"):
        raise _unsupported(root, f"files in {parts.scheme}://")
    return root / (url2pathname(parts.path) if parts.scheme else urllib.parse.unquote(uri))


def _stored_names(fields: Sequence[Any], is_mapped: bool, root: Path) -> Iterator[tuple[str, str]]:
    """Yield each column's name in the table and in its files. A struct gives a.b and a.c."""
    for field in fields:
        name, kind = field["name"], field["type"]
        stored = field["metadata"]["delta.columnMapping.physicalName"] if is_mapped else name
        if kind == "variant":
            raise _unsupported(root, f"the variant column '{name}'")
        if isinstance(kind, dict) and kind["type"] == "struct":
            for inner, stored_inner in _stored_names(kind["fields"], is_mapped, root):
                yield f"{name}.{inner}", f"{stored}.{stored_inner}"
        else:
            yield name, stored

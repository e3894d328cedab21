"""Tables' vectors with their raw ids, as Parquet for a nearest-neighbour index."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor

from jagrec.data.reading.block import key_of
from jagrec.support.errors import InputError, quoted, suggest
from jagrec.tables.configs import TableConfig
from jagrec.tables.quantized import decode
from jagrec.tasks.ranking.known_ids import KnownIds, tables_of
from jagrec.tasks.ranking.model import RankingModel

_GROUP_VALUES = 1 << 22


def write_vectors(model: RankingModel, wanted: Sequence[str], folder: Path) -> dict[str, str]:
    """Write the tables of these id columns, or of all. Returns the file of each column.

    If a column has several tables, each is named `column@collection.table`.
    """
    columns, keys, written = model.features.id_columns, model.batcher.keys, {}
    places = {
        key_of(name): i for i, name in enumerate(columns) if tables_of(model.network, keys[i])
    }
    if not places:
        raise InputError("the model has no column of ids with a table, and so no vectors.")
    for name in wanted or list(places):
        if (column := places.get(key_of(name))) is None:
            raise InputError(f"the model has no table {quoted(name)}. {suggest(name, columns)}")
        known, vocabulary = model.known_ids(column), model.features.vocabularies[column]
        if not len(known.rows) and vocabulary.unknown_rows > 1 and not vocabulary.keeps_ids:
            raise InputError(
                f"--format parquet is not supported for '{columns[column]}': its rows are hashed, "
                "so their ids are not known. Train with a vocabulary, or with mpzch."
            )
        tables = tables_of(model.network, keys[column])
        for path, collection, position in tables:
            config, weight = collection.configs[position], collection.table_weights()[position]
            suffix = f"@{path}.{config.name}" if len(tables) > 1 else ""
            file = f"vectors-{quote(keys[column], safe='')}{quote(suffix, safe='@')}.parquet"
            _write_table(known, config, weight.detach(), folder / file)
            written[columns[column] + suffix] = file
    return written


def _write_table(known: KnownIds, config: TableConfig, weight: Tensor, path: Path) -> None:
    """Rows that unknown ids share are left out."""
    dim, step = config.embedding_dim, max(_GROUP_VALUES // config.embedding_dim, 1)
    kind = pa.list_(pa.float32(), dim)
    schema = pa.schema({"id": known.ids.type, "row": pa.int64(), "vector": kind})
    with parquet.ParquetWriter(path, schema) as writer:
        for first in range(0, len(known.rows), step):
            rows = known.rows[first : first + step]
            values = decode(config, weight[torch.from_numpy(rows)]).flatten().numpy()
            vectors = pa.FixedSizeListArray.from_arrays(values, dim)
            writer.write_table(
                pa.table([known.ids.slice(first, step), rows, vectors], schema=schema)
            )

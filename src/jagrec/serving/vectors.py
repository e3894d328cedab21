"""A table's vectors with their raw ids, as Parquet for a nearest-neighbour index."""

from pathlib import Path

import pyarrow as pa
import torch
from pyarrow import parquet

from jagrec.support.errors import InputError, quoted
from jagrec.tables.quantized import decode
from jagrec.tasks.ranking.known_ids import table_of
from jagrec.tasks.ranking.model import RankingModel

_GROUP_VALUES = 1 << 22


def write_vectors(model: RankingModel, table: int, path: Path) -> None:
    """Write the vectors of one id column. Rows that unknown ids share are left out."""
    known, vocabulary = model.known_ids(table), model.features.vocabularies[table]
    if not len(known.rows) and vocabulary.unknown_rows > 1 and not vocabulary.keeps_ids:
        raise InputError(
            f"--format parquet is not supported for '{model.features.id_columns[table]}': its "
            "rows are hashed, so their ids are not known. Train with a vocabulary, or with mpzch."
        )
    if (found := table_of(model.network, key := model.batcher.keys[table])) is None:
        raise InputError(f"the model has no table for {quoted(key)}.")
    collection, place = found
    config, weight = collection.configs[place], collection.table_weights()[place].detach()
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

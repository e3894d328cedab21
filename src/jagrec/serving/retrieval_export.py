"""Export a retrieval model: quantized, with an index, or as its vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from torch import Tensor

from jagrec.data.reading.block import key_of
from jagrec.serving.model_folder import load_model, save_model
from jagrec.support.errors import InputError, quoted, suggest
from jagrec.tasks.retrieval.index import build_clusters
from jagrec.tasks.retrieval.model import RetrievalModel

_SAMPLED_USERS, _TOP, _AT_ONCE = 2000, 10, 1 << 14


def write_model(
    model: RetrievalModel,
    original: RetrievalModel,
    recall: float | None,
    folder: Path,
    version: str | None,
) -> dict[str, Any]:
    """Write `model`, with an index of this recall. Returns how its lists and `original`'s agree."""
    users = np.flatnonzero(model.histories.lengths)
    users = np.random.default_rng(0).permutation(users)[:_SAMPLED_USERS]
    histories, allows_seen = model.histories[users], model.allows_seen("auto")
    model, result = replace(model, clusters=None), dict[str, Any]()
    if recall is not None:
        asked = model.ranker.blended_queries(histories, allows_seen)
        clusters = build_clusters(model.item_vectors, model.ranker.bias, *asked, recall)
        model, result["index"] = replace(model, clusters=clusters), clusters.facts
    save_model(folder, model.network, *model.to_stored(), version)
    written = load_model(folder)
    assert isinstance(written, RetrievalModel)
    found, wanted = (
        replace(one.ranker, clusters=None).lists(histories, _TOP, allows_seen).items
        for one in (written, original)
    )
    in_common = (wanted[:, :, None] == found[:, None, :]).any(2).mean()
    return result | {"checked_users": len(users), "lists_in_common": float(in_common)}


def write_vectors(model: RetrievalModel, wanted: Sequence[str], folder: Path) -> dict[str, str]:
    """Write the items' and the users'. Their dot product and the bias are the dense terms."""
    catalogue, written = model.catalogue, {}
    kinds = {catalogue.items.name: ("items", _items), catalogue.users.name: ("users", _users)}
    for name in wanted or kinds:
        if (column := {key_of(c): c for c in kinds}.get(key_of(name))) is None:
            raise InputError(f"the model has no table {quoted(name)}. {suggest(name, kinds)}")
        written[column], tables = f"vectors-{kinds[column][0]}.parquet", kinds[column][1](model)
        first = next(tables)
        with parquet.ParquetWriter(folder / written[column], first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
    return written


def _items(model: RetrievalModel) -> Iterator[pa.Table]:
    items = model.catalogue.items.by_text()
    items = items[model.ranker.is_candidate[items]]
    for some in np.split(items, range(_AT_ONCE, len(items), _AT_ONCE)):
        columns = {
            "vector": _as_lists(model.item_vectors[some]),
            "bias": model.ranker.bias[some].numpy(),
        }
        yield pa.table({"id": model.catalogue.items.spelled(some), **columns})


def _users(model: RetrievalModel) -> Iterator[pa.Table]:
    users = np.flatnonzero(model.histories.lengths)
    for some in model.histories[users].chunks(users=_AT_ONCE):
        queries, _ = model.ranker.blended_queries(model.histories[users[some]], allows_seen=False)
        yield pa.table(
            {"id": model.catalogue.users.spelled(users[some]), "vector": _as_lists(queries)}
        )


def _as_lists(vectors: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.flatten().numpy(), vectors.size(1))

"""The rows that the id maps are compared on, and what plain hashing does to their ids."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from jagrec.data import order
from jagrec.data.batch import Batch
from jagrec.data.batching import Batcher
from jagrec.data.config import DataConfig
from jagrec.data.preparing.cache import load_prepared, prepare_for_one_use
from jagrec.data.preparing.prepared import Prepared, is_prepared
from jagrec.idmaps.multi_probe import Hashing
from jagrec.support.errors import InputError
from jagrec.support.files import temporary_folder
from jagrec.support.progress import showing_progress

# For each column: how many ids are in use at a time, and how often all of them are replaced.
_DRIFTS = {"user": (2000, 8), "item": (500, 16), "place": (50, 0)}


class Stream:
    """Training and held-out batches in file order, since eviction depends on time."""

    def __init__(self, settings: Mapping[str, Any], rows: int, input_hash_size: int | None) -> None:
        config = DataConfig().updated(settings)
        with showing_progress("Reading the data", False) as report:
            if not config.data:
                self.prepared = _drifting(config, rows)
            elif is_prepared(Path(config.data[0])):
                self.prepared = load_prepared(config, report)[0]
            else:
                self.prepared = load_prepared(replace(config, id_map="mpzch"), report)[0]
        features = self.prepared.features
        if not features.keeps_ids or [label.task for label in features.schema.labels] != ["binary"]:
            raise InputError(
                "the benchmark needs a binary label and a column of ids. Prepared data must have "
                "kept its raw ids, with --id-map mpzch."
            )
        self.batcher = Batcher(features)
        self._first_hash = Hashing(input_hash_size) if input_hash_size else None

    def batches(self, part: str, size: int) -> Iterator[Batch]:
        arrays = self.prepared.parts[part]
        for rows in order.batches_of(len(arrays["labels"]), size, None):
            batch = self.batcher.batch(arrays, rows)
            if self._first_hash is not None:
                ids = self._first_hash.rows_of(batch.sparse_features.values())
                batch = replace(batch, sparse_features=batch.sparse_features.replace(values=ids))
            yield batch

    def counts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each column's distinct training ids, in order of arrival, and how often each occurs."""
        columns: list[list[np.ndarray]] = [[] for _ in self.batcher.keys]
        for batch in self.batches("train", 1 << 16):
            for parts, bags in zip(columns, batch.sparse_features.to_dict().values(), strict=True):
                parts.append(bags.values().numpy())
        found = (
            np.unique(np.concatenate(p), return_index=True, return_counts=True) for p in columns
        )
        return [(ids[first.argsort()], counts[first.argsort()]) for ids, first, counts in found]


def hash_collisions(
    counts: list[tuple[np.ndarray, np.ndarray]], table_rows: int
) -> dict[str, float]:
    """Return the shares of look-ups, and of ids, whose row an earlier id already has."""
    uses = ids_lost = 0
    for ids, occurrences in counts:
        rows = Hashing(table_rows).rows_of(torch.from_numpy(ids)).numpy()
        firsts = np.unique(rows, return_index=True)[1]
        uses += int(occurrences.sum() - occurrences[firsts].sum())
        ids_lost += len(ids) - len(firsts)
    return {
        "collision_rate": uses / max(sum(int(n.sum()) for _, n in counts), 1),
        "colliding_ids": ids_lost / max(sum(len(ids) for ids, _ in counts), 1),
    }


def _drifting(config: DataConfig, rows: int) -> Prepared:
    """Generate rows whose Zipf-distributed ids are replaced over time, and affect the label."""
    random, progress = np.random.default_rng(0), np.linspace(0, 1, rows, endpoint=False)
    number = random.normal(size=rows)
    columns, logits = {"number": number}, 0.5 * number - 1
    for name, (alive, turnovers) in _DRIFTS.items():
        ranks = ((alive + 1) ** random.random(rows)).astype(np.int64) - 1
        generations = (progress * turnovers + random.random(alive)[ranks]).astype(np.int64)
        ids = generations * alive + ranks
        columns[name] = random.integers(-(2**63), 2**63, ids.max() + 1)[ids]
        logits += random.normal(0, 0.8, ids.max() + 1)[ids]
    columns["label"] = (random.logistic(size=rows) < logits).astype(np.int8)
    with temporary_folder() as folder:
        parquet.write_table(pa.table(columns), path := Path(folder, "drifting.parquet"))
        config = replace(config, data=[str(path)], categorical=list(_DRIFTS), id_map="mpzch")
        return prepare_for_one_use(config, lambda *_: None)

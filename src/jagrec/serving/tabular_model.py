"""A MODEL folder: a network together with the feature processing that it was trained on."""

import functools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from jagrec.comm.communicator import Communicator
from jagrec.data import order
from jagrec.data.batching import Batcher
from jagrec.data.features import Arrays, Features
from jagrec.distributed.model_parallel import ranks_of
from jagrec.engine.sharded.moving import geometry_of, stream_rows
from jagrec.metrics import Metrics
from jagrec.models.deepfm import DeepFMLogits
from jagrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection
from jagrec.modules.collection import Device, PooledCollection, resolve_device
from jagrec.modules.managed import manage_collisions
from jagrec.modules.quantized import QuantEmbeddingBagCollection
from jagrec.serving.tasks import Task, task_for
from jagrec.support import tensor_files
from jagrec.support.errors import InputError
from jagrec.support.files import RUN_MARKER, BundleFormat, stored_format
from jagrec.tables.configs import DataType, EmbeddingBagConfig, PoolingType

Tables = TypeVar("Tables", bound=PooledCollection)
_FORMAT = BundleFormat("model", version=2)
_SCORING_BATCH = 4096
# Small rows let a value that was seen only a few times say little.
_INITIAL_RANGE = 0.01


@dataclass(frozen=True)
class Architecture:
    model: str
    embedding_dim: int
    bottom_layers: list[int]  # hidden sizes; a last layer of embedding_dim follows
    top_layers: list[int]  # hidden sizes; a last layer of 1 follows
    multi_hot: str | list[int] | None
    id_map: str | None = None  # If the model gives ids their rows itself.
    ttl: int | None = None
    eviction_interval: int | None = None
    cross_layers: int | None = None
    cross_rank: int | None = None
    table_dtype: str = "fp32"
    projection_layers: list[int] | None = None  # hidden sizes
    projection_vectors: int | None = None

    def tables(self, features: Features, start_small: bool = True) -> list[EmbeddingBagConfig]:
        """A list is the mean of its items, so that a long one does not drown the others."""
        batcher = Batcher(features, self.multi_hot)
        return [
            EmbeddingBagConfig(
                *(rows, self.embedding_dim, key, DataType[self.table_dtype.upper()]),
                weight_init_min=-_INITIAL_RANGE if start_small else None,
                weight_init_max=_INITIAL_RANGE if start_small else None,
                pooling=PoolingType.SUM if i < batcher.singles else PoolingType.MEAN,
            )
            for i, (key, rows) in enumerate(zip(batcher.keys, batcher.table_rows, strict=True))
        ]

    def managed(self, tables: Tables) -> Tables:
        """With its id maps, if it has any."""
        if self.id_map == "mch":
            return manage_collisions(tables, "mch", eviction_interval=self.eviction_interval)
        if self.id_map == "mpzch":
            rows = tables.embedding_bag_configs()[0].num_embeddings
            return manage_collisions(tables, "mpzch", **multi_probe_options(rows, self.ttl))
        return tables

    def network(self, tables: PooledCollection, dense_width: int, device: Device) -> DLRM:
        bottom, top = [*self.bottom_layers, self.embedding_dim], [*self.top_layers, 1]
        if self.cross_layers and self.cross_rank:
            crosses = self.cross_layers, self.cross_rank
            return DLRM_DCN(tables, dense_width, bottom, top, *crosses, device)
        if self.projection_vectors:
            branch = [*(self.projection_layers or []), self.projection_vectors * self.embedding_dim]
            return DLRM_Projection(tables, dense_width, bottom, top, branch, branch, device)
        if self.model == "deepfm":
            with resolve_device(device):
                return DeepFMLogits(tables, [dense_width, *bottom], self.top_layers)
        return DLRM(tables, dense_width, bottom, top, device)


@dataclass(frozen=True)
class TabularModel:
    architecture: Architecture
    features: Features
    network: DLRM
    trained_on_generated_data: bool

    @functools.cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.features, self.architecture.multi_hot)

    @functools.cached_property
    def task(self) -> Task:
        return task_for(self.features)

    @functools.cached_property
    def _place(self) -> tuple[Communicator, torch.device]:
        return ranks_of(self.network), next(self.network.parameters()).device

    def save(self, folder: Path) -> None:
        """Collective. Rank 0 writes one file, from blocks of rows that it holds one at a time."""
        stored, arrays = self.features.to_stored()
        metadata = {
            "architecture": asdict(self.architecture),
            "features": stored,
            "trained_on_generated_data": self.trained_on_generated_data,
        }
        features = {name: torch.tensor(array) for name, array in arrays.items()}
        parts = {"features": features, "weights": self.network.state_dict()}
        ranks, tensors = ranks_of(self.network), tensor_files.widest_first(join_parts(parts))
        pairs = zip(tensors.values(), geometry_of(ranks, list(tensors.values())), strict=True)
        blocks = (block for pair in pairs for block in stream_rows(ranks, *pair))

        def write(path: Path) -> None:
            with tensor_files.writing(path, tensors) as file:
                for block in blocks:
                    tensor_files.write(file, block)

        with ranks.together("writing the model"):
            try:
                if ranks.rank == 0:
                    _FORMAT.save(folder, metadata, write)
            finally:
                deque(blocks, maxlen=0)  # The others are sending, even if the disk is full.

    @staticmethod
    def load(folder: Path) -> "TabularModel":
        """From a MODEL, or from the RUN that holds one."""
        if (folder / "model").is_dir() and not (folder / "model.json").exists():
            folder = folder / "model"
        for run in [folder, folder.parent] if folder.name == "model" else [folder]:
            if (run / RUN_MARKER).exists() and not (run / "model").exists():
                earlier = run / "replaced" / "model"
                raise InputError(
                    f"the run {run} has not finished, so it has no model. Use --resume."
                    + (f" The model that it replaces is {earlier}." if earlier.exists() else "")
                )
        if (form := stored_format(folder)) not in (None, "model"):
            raise InputError(f"{folder} is a {form} export, for other programs. Give a MODEL.")
        metadata, tensors = _FORMAT.load(folder, load_file)
        architecture = Architecture(**metadata["architecture"])
        arrays = {name: t.numpy() for name, t in take_part(tensors, "features").items()}
        features = Features.from_stored(metadata["features"], arrays)
        tables = QuantEmbeddingBagCollection(architecture.tables(features), device="meta")
        network = architecture.network(architecture.managed(tables), features.dense.width, "meta")
        network.load_state_dict(take_part(tensors, "weights"), assign=True)
        return TabularModel(
            architecture, features, network.eval(), metadata["trained_on_generated_data"]
        )

    def predict(self, arrays: Arrays) -> np.ndarray:
        return torch.cat([scores for _, scores in self._scores(arrays)]).numpy()

    def measure(self, arrays: Arrays, metrics: Metrics) -> None:
        for rows, scores in self._scores(arrays):
            if not scores.isfinite().all():
                raise FloatingPointError("a prediction is not finite")
            answers = (arrays[name][rows] for name in ("labels", "weights") if name in arrays)
            metrics.update(scores, *map(torch.from_numpy, answers))

    def _scores(self, arrays: Arrays) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Runs of rows, with their predictions on the CPU. Ranks share the work."""
        ranks, device = self._place
        for rows in order.batches_of(len(arrays["ids"]), _SCORING_BATCH * ranks.size, None):
            mine = order.share_of(rows, ranks.rank, ranks.size)
            batch = self.batcher.batch(arrays, mine).to(device)
            with torch.no_grad():
                outputs = self.network(batch.dense_features, batch.sparse_features).flatten()
            yield rows, torch.cat(ranks.gather(self.task.predictions(outputs).cpu()))


def multi_probe_options(table_rows: int, ttl: int | None) -> dict[str, Any]:
    """An id with no row gets a reserved one, and so does not pass for some other id."""
    return {"ttl": ttl, "clock": "steps", "percent_reserved_slots": int(table_rows >= 100)}


def join_parts(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{part}/{name}": t for part, tensors in parts.items() for name, t in tensors.items()}


def take_part(tensors: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    prefix = f"{part}/"
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}

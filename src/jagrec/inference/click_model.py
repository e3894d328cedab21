"""A MODEL folder: a network together with the feature processing that it was trained on."""

from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from jagrec import tensor_files
from jagrec.data.features import Examples, FeatureEncoder
from jagrec.distributed.model_parallel import ranks_of
from jagrec.engine.sharded.moving import geometry_of, stream_rows
from jagrec.errors import InputError
from jagrec.files import RUN_MARKER, BundleFormat
from jagrec.models.dlrm import DLRM
from jagrec.modules.collection import Device, PooledCollection
from jagrec.modules.plain import EmbeddingBagCollection
from jagrec.tables.configs import EmbeddingBagConfig

_FORMAT = BundleFormat("model", version=1)
_SCORING_BATCH = 4096
# Small rows let a value that was seen only a few times say little.
_INITIAL_RANGE = 0.01


@dataclass(frozen=True)
class Architecture:
    model: str
    embedding_dim: int
    bottom_layers: list[int]  # hidden sizes; a last layer of embedding_dim follows
    top_layers: list[int]  # hidden sizes; a last layer of 1 follows

    def tables(self, encoder: FeatureEncoder) -> list[EmbeddingBagConfig]:
        bounds = {"weight_init_min": -_INITIAL_RANGE, "weight_init_max": _INITIAL_RANGE}
        return [
            EmbeddingBagConfig(len(vocabulary), self.embedding_dim, name, **bounds)  # type: ignore[arg-type]
            for name, vocabulary in encoder.vocabularies.items()
        ]

    def network(self, tables: PooledCollection, encoder: FeatureEncoder, device: Device) -> DLRM:
        bottom, top = [*self.bottom_layers, self.embedding_dim], [*self.top_layers, 1]
        return DLRM(tables, encoder.dense_features, bottom, top, device)


@dataclass(frozen=True)
class ClickModel:
    architecture: Architecture
    encoder: FeatureEncoder
    network: DLRM
    trained_on_generated_data: bool

    def save(self, folder: Path) -> None:
        """Collective. Rank 0 writes one file, from blocks of rows that it holds one at a time."""
        facts = {
            "architecture": asdict(self.architecture),
            "layout": "criteo",
            "trained_on_generated_data": self.trained_on_generated_data,
        }
        parts = {"features": self.encoder.to_tensors(), "weights": self.network.state_dict()}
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
                    _FORMAT.save(folder, facts, write)
            finally:
                deque(blocks, maxlen=0)  # The others are sending, even if the disk is full.

    @staticmethod
    def load(folder: Path) -> "ClickModel":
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
        facts, tensors = _FORMAT.load(folder)
        architecture = Architecture(**facts["architecture"])
        encoder = FeatureEncoder.from_tensors(take_part(tensors, "features"))
        tables = EmbeddingBagCollection(architecture.tables(encoder), device="meta")
        network = architecture.network(tables, encoder, "meta")
        network.load_state_dict(take_part(tensors, "weights"), assign=True)
        return ClickModel(architecture, encoder, network.eval(), facts["trained_on_generated_data"])

    @torch.no_grad()
    def score(self, examples: Examples) -> Tensor:
        """The click probability of each example, on the CPU. Ranks share the work."""
        ranks, device = ranks_of(self.network), next(self.network.parameters()).device
        share, logits = -(-len(examples) // ranks.size), []
        end = (ranks.rank + 1) * share
        for first in range(end - share, end, _SCORING_BATCH):
            batch = examples.batch(slice(first, min(first + _SCORING_BATCH, end))).to(device)
            logits.append(self.network(batch.dense_features, batch.sparse_features).flatten())
        return torch.cat(ranks.gather(torch.cat(logits).sigmoid().cpu()))


def join_parts(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{part}/{name}": t for part, tensors in parts.items() for name, t in tensors.items()}


def take_part(tensors: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    prefix = f"{part}/"
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}

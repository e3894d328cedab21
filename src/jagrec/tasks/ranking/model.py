"""A trained ranking model: a network with the feature processing that it was trained on."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from jagrec.data import order
from jagrec.data.arrays import Arrays
from jagrec.data.batch import Batch
from jagrec.data.batching import Batcher
from jagrec.data.columns.speller import Speller
from jagrec.data.config import DataConfig, ReadOptions
from jagrec.data.encoding import encode_sources, no_labels
from jagrec.data.features import Features
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.sources import Source
from jagrec.data.rows import RowEncoder
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.base import Values
from jagrec.jagged import KeyedJaggedTensor
from jagrec.models.config import DEFAULT_MODEL, MODELS, ModelConfig, is_users_own
from jagrec.models.factories import import_factory
from jagrec.models.features import Factory
from jagrec.support.errors import InputError, quoted
from jagrec.tasks.interfaces import Earlier, SavedModel
from jagrec.tasks.ranking.known_ids import KnownIds, known_ids
from jagrec.tasks.ranking.network import build_network, outputs_of
from jagrec.tasks.ranking.objective import Measurement, Objective
from jagrec.tasks.task import Results

_PREDICTION = "prediction"
_SCORING_BATCH = 4096
_EXAMPLE = ("dense", "ids", "lengths", "predictions")
_EXAMPLE_TOLERANCE = 0.02  # Another device may multiply in TF32.
Value = TypeVar("Value")


@dataclass(frozen=True)
class RankingModel(SavedModel):
    config: ModelConfig
    features: Features
    network: nn.Module
    id_map: str | None  # If the network gives raw ids their rows itself.
    table_dtype: str  # As the tables are now. `config` has that of training.
    trained_on_generated_data: bool

    @functools.cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.features, self.config.multi_hot)

    @functools.cached_property
    def objective(self) -> Objective:
        return Objective(self.features)

    @property
    def titles(self) -> Mapping[str, str]:
        return self.objective.titles

    @property
    def output_names(self) -> list[str]:
        labels = self.features.schema.labels
        return [f"{_PREDICTION}_{label.name}" for label in labels] if labels[1:] else [_PREDICTION]

    def score(self, dense: Tensor, sparse: KeyedJaggedTensor) -> Tensor:
        """Return probabilities or values of the label: [batch], or [batch, labels] for several."""
        outputs = outputs_of(self.network, dense, sparse, self.batcher.num_labels)
        return self.objective.predictions(outputs)

    def known_ids(self, column: int) -> KnownIds:
        vocabulary = self.batcher.vocabularies[column]
        return known_ids(self.network, self.batcher.keys[column], vocabulary)

    def with_events(self, sources: Sequence[Source], options: ReadOptions) -> Self:
        if (history := self.features.history) is None:
            raise InputError("this model has no use for events. Train it with --user and --item.")
        parts = []
        for _, arrays in encode_sources(
            self.features, self.speller, sources, options, BadRows(None), "optional"
        ):
            arrays.setdefault("labels", no_labels(self.features, len(arrays["ids"])))
            parts.append({name: arrays[name] for name in ("actors", "clock", "labels", "ids")})
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        history = history.with_rows(rows, drops_known=True)
        return replace(self, features=replace(self.features, history=history))

    def evaluate(
        self, sources: Sequence[Source], options: DataConfig, seen: str = "auto"
    ) -> Results:
        if seen != "auto":
            raise InputError("--seen is for a retrieval model, and this one scores rows.")
        bad_rows, metrics, count = BadRows(options.skip_bad_rows), Measurement(self.objective), 0
        features, speller = self.features, self.speller
        for _, arrays in encode_sources(features, speller, sources, options, bad_rows, "required"):
            for rows, scores in self._scores(arrays):
                metrics.add(scores, arrays, rows)
            count += len(arrays["labels"])
        return {**metrics.results(), "rows": count, "skipped_rows": bad_rows.count}

    def score_files(
        self, sources: Sequence[Source], options: DataConfig
    ) -> Iterator[tuple[Arrays, np.ndarray]]:
        """Yield blocks of labelled rows with their predictions."""
        bad_rows, features = BadRows(options.skip_bad_rows), self.features
        for _, rows in encode_sources(
            features, self.speller, sources, options, bad_rows, "required"
        ):
            yield rows, self.predict_encoded(rows)

    def predict_files(
        self, sources: Sequence[Source], options: ReadOptions, keep: Sequence[str], typed: bool
    ) -> Iterator[pa.Table]:
        if twice := [name for name in self.output_names if name in keep]:
            raise InputError(f"--keep {twice[0]} would give two such columns. Rename it.")
        features, speller = self.features, self.speller
        blocks = encode_sources(features, speller, sources, options, BadRows(None), "ignored", keep)
        for block, arrays in blocks:
            if len(block):
                kept = {name: _kept(block.values(name), typed) for name in keep}
                columns = self.predict_encoded(arrays).reshape(-1, self.batcher.num_labels).T
                yield pa.table(kept | dict(zip(self.output_names, columns, strict=True)))

    def predict_rows(self, rows: Any) -> np.ndarray:
        return self.predict_encoded(self.encode_rows(rows))

    def encode_rows(self, rows: Any) -> Arrays:
        return self._row_encoder.encode(rows)

    def random_inputs(self, samples: int, longest: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return seeded dense features, table rows and [keys, samples] lengths up to `longest`."""
        random = torch.Generator().manual_seed(samples)
        sizes = torch.tensor(self.batcher.table_rows)
        lengths = torch.randint(longest + 1, (len(sizes), samples), generator=random)
        if is_users_own(self.config.model):  # It may rely on what holds for the user's data.
            lengths.clamp_(min=1)
            lengths[: 0 if self.config.multi_hot else self.batcher.singles] = 1
        limits = sizes.repeat_interleave(lengths.sum(1))
        ids = torch.randint(2**62, limits.shape, generator=random) % limits
        return torch.randn(samples, self.batcher.num_dense, generator=random), ids, lengths

    @torch.no_grad()
    def score_tensors(self, dense: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        """Return the predictions for inputs in the form of `random_inputs`."""
        device = next(self.network.parameters()).device
        sparse = KeyedJaggedTensor(self.batcher.keys, ids, lengths=lengths)
        return self.score(dense.to(device), sparse.to(device)).cpu()

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the JSON and the tensors beside the weights. Collective if it is sharded."""
        features, arrays = self.features.to_stored()
        own = {"id_map": self.id_map, "table_dtype": self.table_dtype}
        metadata = {
            "architecture": asdict(self.config) | own,
            "training_dtype": self.config.table_dtype,
            "features": features,
            "trained_on_generated_data": self.trained_on_generated_data,
        }
        tensors = {f"features/{name}": torch.tensor(array) for name, array in arrays.items()}
        if is_users_own(self.config.model):
            inputs = self.random_inputs(16, 3)
            example = zip(_EXAMPLE, (*inputs, self.score_tensors(*inputs)), strict=True)
            tensors |= {f"example/{name}": tensor for name, tensor in example}
        return metadata, tensors

    @classmethod
    def from_stored(
        cls,
        metadata: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        factory: Factory | None,
        earlier: Earlier | None = None,
    ) -> Self:
        settings = dict(metadata["architecture"])
        id_map, table_dtype = settings.pop("id_map", None), settings.pop("table_dtype", "fp32")
        config = ModelConfig(**settings, table_dtype=metadata.get("training_dtype", "fp32"))
        arrays = {name: t.numpy() for name, t in _part(tensors, "features").items()}
        if earlier and isinstance(earlier.model, RankingModel):
            changed = _part(earlier.changed, "features")
            features = earlier.model.features.after_delta(metadata["features"], arrays, changed)
        else:
            features = Features.from_stored(metadata["features"], arrays)
        batcher = Batcher(features, config.multi_hot)
        fitted = _part(tensors, "weights/encoder", ".") if config.model == DEFAULT_MODEL else {}
        factory = _factory_for(str(config.model), factory)
        network = build_network(factory, batcher, config, id_map, fitted)
        is_generated = metadata["trained_on_generated_data"]
        return cls(config, features, network.eval(), id_map, table_dtype, is_generated)

    def build_indices(self) -> None:
        self.features.build_indices()

    def check_loaded(self, tensors: Mapping[str, Tensor]) -> None:
        """Check a user's model on its stored example: its weights also fit an edited `forward`."""
        if not (example := _part(tensors, "example")):
            return
        dense, ids, lengths, wanted = (example[name] for name in _EXAMPLE)
        error = (self.score_tensors(dense, ids, lengths) - wanted).abs().max()
        if not error <= _EXAMPLE_TOLERANCE * wanted.std() + 1e-5 * wanted.abs().max():
            raise InputError(
                f"the factory's model gives other predictions than when it was saved, by up to "
                f"{error:.2g}. Use the code that it was trained with, and nothing random in eval "
                "mode."
            )

    @functools.cached_property
    def speller(self) -> Speller:
        if not self.features.keeps_ids:
            return self.features.speller

        def mapped_ids() -> np.ndarray:
            columns = range(len(self.features.vocabularies))
            return np.concatenate([self.known_ids(column).ids.to_numpy() for column in columns])

        return Speller(self.features.schema, mapped_ids=mapped_ids)

    @functools.cached_property
    def _row_encoder(self) -> RowEncoder:
        return RowEncoder(self.features, self.speller)

    def predict_encoded(self, arrays: Arrays) -> np.ndarray:
        if 0 < len(arrays["ids"]) <= _SCORING_BATCH:
            return self._score_batch(self.batcher.batch(arrays)).numpy()
        parts = (scores.numpy() for _, scores in self._scores(arrays))
        return np.concatenate([no_labels(self.features, 0), *parts])

    def _scores(self, arrays: Arrays) -> Iterator[tuple[np.ndarray, Tensor]]:
        for rows in order.batches_of(len(arrays["ids"]), _SCORING_BATCH, None):
            yield rows, self._score_batch(self.batcher.batch(arrays, rows))

    def _score_batch(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            return self.score(batch.dense_features, batch.sparse_features)


def _kept(values: Values, typed: bool) -> pa.Array:
    return values.original if typed and isinstance(values, ArrowValues) else values.shown()


def _factory_for(name: str, given: Factory | None) -> Factory:
    if name in MODELS and given is not None:
        raise InputError(f"it is the built-in model {name}, and needs no factory. Leave that out.")
    if name in MODELS:
        return import_factory(name)
    if given is None:
        raise InputError(
            f"it was built by {quoted(name)}, and jagrec imports no code that only a folder names. "
            "Name the factory too: --model package.module:factory, or in Python model=."
        )
    return given


def _part(tensors: Mapping[str, Value], part: str, separator: str = "/") -> dict[str, Value]:
    prefix = part + separator
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}

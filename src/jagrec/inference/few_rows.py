"""Score a few plain rows with few calls, since for those the calls take all of the time.

It takes only what is simple and in order. All else, and every error, is left to the general path.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from jagrec.data.columns.parser import logged
from jagrec.data.columns.schema import CATEGORICAL, NUMERIC
from jagrec.data.reading.block import Block
from jagrec.data.reading.records import cells_of
from jagrec.data.values import numbers, tokens
from jagrec.data.vocabulary import Vocabularies
from jagrec.inference.tabular_model import TabularModel
from jagrec.jagged import KeyedJaggedTensor

MOST_ROWS = 48  # From 50 on, the general path warns of unfamiliar columns.
_MOST_FOR_NUMPY, _MOST_SHAPES = 8, 256
_PLAIN = frozenset([str, int, float, bool, type(None)])
Layers = list[tuple[np.ndarray, np.ndarray]]


class FewRows:
    def __init__(self, model: TabularModel) -> None:
        features, schema = model.features, model.features.schema
        self._model, self._columns = model, schema.names(NUMERIC) + schema.names(CATEGORICAL)
        self._numeric = len(schema.of_kind(NUMERIC))
        self._vocabularies = Vocabularies(features.vocabularies)
        self._is_simple = (
            len(self._columns) == len(schema.features) > self._numeric
            and not (features.lookups or model.architecture.multi_hot)
            and schema.decimal_mark != ","
        )
        self._spellings: dict[tuple[Any, ...], list[str | None]] = {}  # By a row's keys.
        self._bottom, self._top = map(_layers, (model.network.dense_arch, model.network.over_arch))
        self._pairs = np.triu_indices(len(model.batcher.keys) + 1, 1)

    def learn(self, rows: Sequence[Mapping[Any, Any]], block: Block) -> None:
        """Which keys are which columns, from rows that the general path has taken."""
        keys = tuple(rows[0])
        if self._is_simple and keys == tuple(block.columns) and len(self._spellings) < _MOST_SHAPES:
            self._spellings[keys] = list(map(block.name_for, self._columns))

    def predict(self, rows: Sequence[Mapping[Any, Any]]) -> np.ndarray | None:
        keys, count, features = tuple(rows[0]), len(rows), self._model.features
        names = self._spellings.get(keys)
        if names is None or not all(
            tuple(row) == keys and _PLAIN.issuperset(map(type, row.values())) for row in rows
        ):
            return None
        cells = cells_of([row[name] for name in names for row in rows])
        cut = count * self._numeric
        texts, flags, seen = tokens.tidy(cells, None, features.schema.list_separator)
        values, kinds = numbers.numbers_in(texts[:cut], None)
        ids, rounded = tokens.ids_in(tokens.Tidy(texts[cut:], flags[cut:], seen))
        if (
            seen & tokens.IS_NATIVE_LIST
            or len(rounded)
            or max(kinds.tolist(), default=0) > numbers.FRACTION
        ):
            return None
        values = values if features.schema.numbers_are_logged else logged(values)
        found = self._vocabularies.rows(ids)
        by_row = values.reshape(self._numeric, count).T, found.reshape(-1, count).T
        dense = features.dense.of(by_row[0].astype(np.float32, "C"), by_row[1].copy())
        lengths = torch.from_numpy(np.ones_like(found))
        batch = KeyedJaggedTensor(self._model.batcher.keys, torch.from_numpy(found), None, lengths)
        with torch.no_grad():
            return self._model.task.predictions(self._outputs(dense, batch)).numpy()

    def _outputs(self, dense: np.ndarray, batch: KeyedJaggedTensor) -> torch.Tensor:
        """NumPy's operators cost a fifth of PyTorch's."""
        network = self._model.network
        if len(dense) > _MOST_FOR_NUMPY or self._model.architecture.model != "dlrm":
            return network(torch.from_numpy(dense), batch).flatten()
        first = _through(dense, self._bottom)
        pooled = network.sparse_arch.embedding_bag_collection.forward(batch).values().numpy()
        vectors = np.concatenate([first, pooled], 1).reshape(len(first), -1, first.shape[1])
        products = (vectors @ vectors.transpose(0, 2, 1))[:, *self._pairs]
        *hidden, (weight, bias) = self._top
        return torch.from_numpy(
            _through(np.concatenate([first, products], 1), hidden) @ weight[:, 0] + bias
        )


def _layers(part: nn.Module) -> Layers:
    linear = (module for module in part.modules() if isinstance(module, nn.Linear))
    return [(layer.weight.detach().numpy().T, layer.bias.detach().numpy()) for layer in linear]


def _through(values: np.ndarray, layers: Layers) -> np.ndarray:
    for weight, bias in layers:
        values = np.maximum(values @ weight + bias, 0)
    return values

"""Score a few plain rows with few calls, since for those the calls take all of the time.

It takes only what is simple and in order. All else, and every error, is left to the general path.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from jagrec.data.columns.parser import logged
from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, NUMERIC, TIME
from jagrec.data.columns.speller import Speller
from jagrec.data.reading.block import Block
from jagrec.data.reading.streams import LONGEST_LINE
from jagrec.data.values import numbers, tokens
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.conversion import Style, cells_of
from jagrec.data.values.spelling import shapes_of
from jagrec.data.vocabulary import Vocabularies
from jagrec.jagged import KeyedJaggedTensor
from jagrec.serving.tabular_model import TabularModel

MOST_ROWS = 48  # From 50 on, the general path warns of unfamiliar columns.
_MOST_FOR_NUMPY, _MOST_SHAPES = 8, 256
_PLAIN = frozenset([str, int, float, bool, type(None)])
Layers = list[tuple[np.ndarray, np.ndarray]]


class FewRows:
    def __init__(self, model: TabularModel, speller: Speller) -> None:
        features, schema = model.features, model.features.schema
        self._model, self._columns = model, schema.names(NUMERIC) + schema.names(CATEGORICAL)
        self._numeric = len(schema.of_kind(NUMERIC))
        self._vocabularies = Vocabularies(features.vocabularies)
        self._is_simple = (
            len(self._columns) > self._numeric
            and not schema.of_kind(TIME, MULTI_VALUED)
            and not (features.lookups or model.architecture.multi_hot)
            and schema.decimal_mark != ","
        )
        self._speller, self._id_columns = speller, schema.of_kind(CATEGORICAL)
        self._style = Style(is_exact=not speller.rules.is_format_1)
        kept = [speller.kept_words(column, is_typed=True) for column in self._id_columns]
        self._kept_words = np.array([0] * self._numeric + kept, np.int64)
        self._odd_shapes = np.array([column.spelling.odd_shapes for column in self._id_columns])
        has_words = [column.has_words for column in self._id_columns]
        self._has_words = np.array(has_words) if any(has_words) else None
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
        given = [row[name] for name in names for row in rows]
        cells, cut = cells_of(given, self._style), count * self._numeric
        separator = features.schema.list_separator
        texts, flags, seen = tokens.tidy(cells, None, separator, self._kept_words)
        values, kinds = numbers.numbers_in(texts[:cut], None)
        if (
            seen & tokens.IS_NATIVE_LIST
            or max(kinds.tolist(), default=0) > numbers.FRACTION
            or len(cells.data) > LONGEST_LINE
        ):
            return None
        ids = self._ids(tokens.Tidy(texts[cut:], flags[cut:], seen), given[cut:], count)
        if ids is None:
            return None
        values = values if features.schema.numbers_are_logged else logged(values)
        found = self._vocabularies.rows(ids)
        by_row = values.reshape(self._numeric, count).T, found.reshape(-1, count).T
        dense = features.dense.of(by_row[0].astype(np.float32, "C"), by_row[1].copy())
        lengths = torch.from_numpy(np.ones_like(found))
        batch = KeyedJaggedTensor(self._model.batcher.keys, torch.from_numpy(found), None, lengths)
        with torch.no_grad():
            return self._model.task.predictions(self._outputs(dense, batch)).numpy()

    def _ids(self, tidy: tokens.Tidy, given: list[Any], count: int) -> StringColumn | None:
        """Of each id column in turn, which has `count` cells."""
        if self._has_words is not None:  # Their cells are numbers, or else a word like "NA".
            if tidy.seen & tokens.ALL_WORDS:
                return None
            tidy = tidy.emptied(self._has_words.repeat(count))
        ids, rounded = tokens.ids_in(tidy, self._speller.rules)
        if len(rounded):
            return None
        shapes, is_any_odd = shapes_of(ids, self._odd_shapes)
        if not is_any_odd:
            return ids
        texts = ids.to_arrow().to_pylist()
        for i, shape in enumerate(shapes.tolist()):
            if self._odd_shapes[i // count, shape]:
                column, is_number = self._id_columns[i // count], type(given[i]) is not str
                known = self._speller.alternatives(column)
                texts[i] = column.spelling.respelled(texts[i], shape, is_number, known)
        return None if None in texts else StringColumn.of(texts)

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

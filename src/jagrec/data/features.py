"""What was fitted on the training rows, and how it turns parsed rows into a model's inputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from jagrec.data.arrays import Arrays, bounds_of
from jagrec.data.columns import format_1
from jagrec.data.columns.parser import Parsed, by_row
from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, NUMERIC, TIME, Schema
from jagrec.data.columns.speller import Speller, with_known_ids
from jagrec.data.columns.text import encoded_name
from jagrec.data.dense import DenseInputs
from jagrec.data.history import History
from jagrec.data.reading.joins import Lookup
from jagrec.data.side_tables import key_reader
from jagrec.data.values import tokens
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.vocabulary import Vocabulary, VocabularyIndex
from jagrec.support.settings import as_list

_TIME, _NONE = np.dtype("datetime64[us]"), np.empty(0, np.int64)


@dataclass(frozen=True)
class Features:
    """The schema, vocabularies and scaling that were fitted on the training rows."""

    schema: Schema
    dense: DenseInputs
    vocabularies: Sequence[Vocabulary]  # Of the categorical columns, then the multi-valued ones.
    lookups: Sequence[Lookup]
    label_means: list[float]
    label_scales: list[float]
    weight_mean: float
    history: History | None = None

    @property
    def id_columns(self) -> list[str]:
        return self.schema.names(CATEGORICAL, MULTI_VALUED)

    @functools.cached_property
    def keeps_ids(self) -> bool:
        return any(vocabulary.keeps_ids for vocabulary in self.vocabularies)

    @functools.cached_property
    def speller(self) -> Speller:
        """Converts the ids of later files to the training files' spelling."""
        return Speller(self.schema, _known_ids(self.vocabularies))

    @functools.cached_property
    def _index(self) -> VocabularyIndex:
        return VocabularyIndex(self.vocabularies)

    def build_indices(self) -> None:
        self._index  # noqa: B018
        if self.history is not None:
            self.history.features({"clock": np.zeros(1), "actors": np.zeros((1, 2), np.int64)})

    def after_delta(
        self, metadata: Mapping[str, Any], arrays: Arrays, changed: Mapping[str, np.ndarray]
    ) -> "Features":
        """Return `from_stored`, but keep the indices. See `Earlier.changed`."""
        touched = {name.split("-")[1] for name in changed if name.startswith("lookup-")}
        same = {i: one for i, one in enumerate(self.lookups) if str(i) not in touched}
        is_same = metadata["lookups"] == [[one.key, *one.columns] for one in self.lookups]
        new = Features.from_stored(metadata, arrays, same if is_same else None)
        pairs = list(zip(self.vocabularies, new.vocabularies, strict=False))
        is_alike = all(a.unknown_rows == b.unknown_rows and len(a) <= len(b) for a, b in pairs)
        if is_alike and (new.id_columns, new.keeps_ids) == (self.id_columns, self.keeps_ids):
            rows = [changed.get(f"vocabulary-{i}", _NONE) for i in range(len(new.vocabularies))]
            vars(new)["_index"] = self._index.revised(new.vocabularies, rows)
        return new

    def encode(self, parsed: Parsed) -> Arrays:
        """Return the arrays that a `Batcher` takes."""
        arrays, runs, column = dict(parsed.arrays), [], 0
        for ids in parsed.ids:
            rows = self._index.rows(ids.texts, slice(column, column + ids.columns))
            runs.append(ids.for_cells(rows))
            column += ids.columns
        dtype = np.int64 if self.keeps_ids else np.int32
        arrays["ids"] = by_row(runs, column, len(arrays["numbers"]), dtype)
        for i, (lengths, items) in enumerate(parsed.bags):
            rows = self._index.rows(items.texts, slice(column + i, column + i + 1))
            arrays[f"bounds-{i}"], arrays[f"items-{i}"] = bounds_of(lengths), items.for_cells(rows)
        if self.history is not None:
            time, names = self.history.time, self.schema.names(TIME)
            now = np.full(len(arrays["ids"]), np.nan)
            arrays["clock"] = now if time is None else parsed.times[names.index(time)]
        return arrays

    def unfamiliar(self, arrays: Arrays) -> list[str]:
        """Return the columns in which encoded rows have no number, or no id with its own row."""
        has_number = np.isfinite(arrays["numbers"]).sum(axis=0)
        names = [name for i, name in enumerate(self.schema.names(NUMERIC)) if not has_number[i]]
        bags = (arrays[f"items-{i}"] for i in range(len(self.schema.of_kind(MULTI_VALUED))))
        largest = [*arrays["ids"].max(axis=0, initial=0), *(bag.max(initial=0) for bag in bags)]
        for name, vocabulary, row in zip(self.id_columns, self.vocabularies, largest, strict=True):
            if row < vocabulary.unknown_rows < len(vocabulary):
                names.append(name)
        return names

    def to_stored(self) -> tuple[dict[str, Any], Arrays]:
        metadata: dict[str, Any] = {
            "schema": asdict(self.schema),
            "unknown_rows": [vocabulary.unknown_rows for vocabulary in self.vocabularies],
            **({"keeps_ids": True} if self.keeps_ids else {}),
            "lookups": [[lookup.key, *lookup.columns] for lookup in self.lookups],
            "answers": [self.label_means, self.label_scales, self.weight_mean],
        }
        texts = {f"vocabulary-{i}": v.values for i, v in enumerate(self.vocabularies)}
        arrays = {spec.name: getattr(self.dense, spec.name) for spec in fields(DenseInputs)}
        for i, lookup in enumerate(self.lookups):
            for j, cells in enumerate([lookup.ids.values(), *lookup.columns.values()]):
                if isinstance(cells, StringColumn):
                    texts[f"lookup-{i}-{j}"] = cells
                else:
                    arrays[f"lookup-{i}-{j}"] = (
                        cells.view(np.int64) if cells.dtype == _TIME else cells
                    )
        if self.history is not None:
            metadata["history"], events = self.history.to_stored()
            arrays |= events
        for name, cells in texts.items():
            arrays[f"{name}.text"], arrays[f"{name}.bounds"] = cells.packed()
        return metadata, arrays

    @staticmethod
    def from_stored(
        metadata: Mapping[str, Any], arrays: Arrays, same: Mapping[int, Lookup] | None = None
    ) -> "Features":
        """Rebuild what `to_stored` gave. `same` are lookups that the caller has already."""

        def texts(name: str) -> StringColumn:
            return StringColumn.between(arrays[f"{name}.text"], arrays[f"{name}.bounds"])

        def side_column(name: str) -> StringColumn | np.ndarray:
            if name not in arrays:
                return texts(name)
            return arrays[name].view(_TIME) if arrays[name].dtype == np.int64 else arrays[name]

        is_format_1, lookups = "id_rules" not in metadata["schema"], []
        for i, (key, *names) in enumerate(metadata["lookups"]):
            if same and i in same:
                lookups.append(same[i])
                continue
            columns = {name: side_column(f"lookup-{i}-{j}") for j, name in enumerate(names, 1)}
            keys = texts(f"lookup-{i}-0")
            if is_format_1:
                keys = StringColumn.of(tokens.normalized(keys.to_list()))
            lookup = Lookup(key, Dictionary(keys), columns)
            made_of = {encoded_name(name): name for name in names if encoded_name(name) in names}
            if not is_format_1:
                lookup = replace(lookup, read_keys=key_reader(key, keys), made_of=made_of)
            lookups.append(lookup)
        vocabularies = [
            Vocabulary(texts(f"vocabulary-{i}"), n, "keeps_ids" in metadata)
            for i, n in enumerate(metadata["unknown_rows"])
        ]
        schema = Schema.from_json(metadata["schema"])
        if is_format_1 and (known := _known_ids(vocabularies)):
            schema, _ = with_known_ids(format_1.completed(schema, known), known)
        means, scales = (as_list(one) for one in metadata["answers"][:2])  # Format 1 has numbers.
        history = metadata.get("history")
        return Features(
            schema,
            DenseInputs(*(arrays[spec.name] for spec in fields(DenseInputs))),
            vocabularies,
            lookups,
            means,
            scales,
            metadata["answers"][2],
            history and History.from_stored(history, arrays, means, scales),
        )


def _known_ids(vocabularies: Sequence[Vocabulary]) -> list[StringColumn]:
    """Return the ids of each column, or nothing if the ids are hashed or mapped."""
    known = [vocabulary.values for vocabulary in vocabularies]
    return known if any(map(len, known)) else []

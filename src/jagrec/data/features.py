"""What was fitted on the training rows, and how it turns parsed rows into a model's inputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from jagrec.data.columns import format_1
from jagrec.data.columns.parser import Parsed
from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, NUMERIC, Schema
from jagrec.data.columns.speller import Speller
from jagrec.data.dense import DenseInputs
from jagrec.data.reading.joins import Lookup
from jagrec.data.values import tokens
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.vocabulary import Vocabulary

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Features:
    schema: Schema
    dense: DenseInputs
    vocabularies: Sequence[Vocabulary]  # Of the categorical columns, then the multi-valued ones.
    lookups: Sequence[Lookup]
    label_mean: float
    label_scale: float
    weight_mean: float

    @property
    def id_columns(self) -> list[str]:
        return self.schema.names(CATEGORICAL, MULTI_VALUED)

    @property
    def keeps_ids(self) -> bool:
        return any(vocabulary.keeps_ids for vocabulary in self.vocabularies)

    @functools.cached_property
    def speller(self) -> Speller:
        """For a `Parser` of other files than those of training."""
        return Speller(self.schema, _known_ids(self.vocabularies))

    def encode(self, parsed: Parsed) -> Arrays:
        """The arrays that a `Batcher` takes."""
        ids = np.empty(
            (len(parsed.numbers), len(parsed.ids)), np.int64 if self.keeps_ids else np.int32
        )
        for i, cells in enumerate(parsed.ids):
            ids[:, i] = self.vocabularies[i].rows(cells)
        arrays = {"numbers": parsed.numbers, "ids": ids}
        for i, (lengths, items) in enumerate(parsed.bags):
            arrays[f"bounds-{i}"] = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            arrays[f"items-{i}"] = self.vocabularies[len(parsed.ids) + i].rows(items)
        answers = {"labels": parsed.labels, "weights": parsed.weights}
        return arrays | {name: values for name, values in answers.items() if values is not None}

    def unfamiliar(self, arrays: Arrays) -> list[str]:
        """The columns in which these encoded rows have no number, or no value with its own row."""
        has_number = np.isfinite(arrays["numbers"]).sum(axis=0)
        names = [name for i, name in enumerate(self.schema.names(NUMERIC)) if not has_number[i]]
        bags = (arrays[f"items-{i}"] for i in range(len(self.schema.of_kind(MULTI_VALUED))))
        largest = [*arrays["ids"].max(axis=0, initial=0), *(bag.max(initial=0) for bag in bags)]
        for name, vocabulary, row in zip(self.id_columns, self.vocabularies, largest, strict=True):
            names += [name] * bool(row < vocabulary.unknown_rows < len(vocabulary))
        return names

    def to_stored(self) -> tuple[dict[str, Any], Arrays]:
        metadata = {
            "schema": asdict(self.schema),
            "unknown_rows": [vocabulary.unknown_rows for vocabulary in self.vocabularies],
            **({"keeps_ids": True} if self.keeps_ids else {}),
            "lookups": [[lookup.key, *lookup.columns] for lookup in self.lookups],
            "answers": [self.label_mean, self.label_scale, self.weight_mean],
        }
        texts = {f"vocabulary-{i}": v.values for i, v in enumerate(self.vocabularies)}
        for i, lookup in enumerate(self.lookups):
            columns = [lookup.ids.values(), *lookup.columns.values()]
            texts |= {f"lookup-{i}-{j}": cells for j, cells in enumerate(columns)}
        arrays = dict(vars(self.dense))
        for name, cells in texts.items():
            arrays[f"{name}.text"], arrays[f"{name}.bounds"] = cells.packed()
        return metadata, arrays

    @staticmethod
    def from_stored(metadata: Mapping[str, Any], arrays: Arrays) -> "Features":
        def texts(name: str) -> StringColumn:
            return StringColumn.between(arrays[f"{name}.text"], arrays[f"{name}.bounds"])

        lookups = []
        for i, (key, *names) in enumerate(metadata["lookups"]):
            columns = {name: texts(f"lookup-{i}-{j}") for j, name in enumerate(names, 1)}
            keys = texts(f"lookup-{i}-0")
            if "id_rules" not in metadata["schema"]:
                keys = StringColumn.of(tokens.normalized(keys.to_arrow().to_pylist()))
            lookups.append(Lookup(key, Dictionary(keys), columns))
        vocabularies = [
            Vocabulary(texts(f"vocabulary-{i}"), n, "keeps_ids" in metadata)
            for i, n in enumerate(metadata["unknown_rows"])
        ]
        schema = Schema.from_json(metadata["schema"])
        if "id_rules" not in metadata["schema"] and (known := _known_ids(vocabularies)):
            schema = format_1.completed(schema, known)
        return Features(
            schema,
            DenseInputs(*(arrays[spec.name] for spec in fields(DenseInputs))),
            vocabularies,
            lookups,
            *metadata["answers"],
        )


def _known_ids(vocabularies: Sequence[Vocabulary]) -> list[StringColumn]:
    """For each column, or none if the ids are hashed or mapped."""
    known = [vocabulary.values for vocabulary in vocabularies]
    return known if any(map(len, known)) else []

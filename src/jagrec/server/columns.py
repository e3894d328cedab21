"""What a ranking model asks of a row, for the schema, the protocol's metadata and the page."""

import contextlib
import datetime
from typing import Any, NamedTuple

import numpy as np

from jagrec.data.columns.schema import (
    CATEGORICAL,
    IGNORED,
    LABEL,
    NUMERIC,
    TIME,
    VECTOR,
    WEIGHT,
    Column,
)
from jagrec.data.features import Features
from jagrec.data.vocabulary import are_vacant

_CHOICES, _TRIED = 20, 200
_ID = {"type": ["string", "number", "boolean", "null"]}


class Input(NamedTuple):
    name: str
    kind: str  # "number", "id", "list", "text", "time" or "vector".
    is_required: bool  # Or else a side table has it.
    example: Any
    choices: list[str]  # Some ids that the model knows.
    dim: int = 0

    def json_schema(self) -> dict[str, Any]:
        numbers = {"items": {"type": "number"}, "minItems": self.dim, "maxItems": self.dim}
        forms: dict[str, dict[str, Any]] = {
            "number": {"type": ["number", "string", "null"]},
            "id": _ID,
            "list": {"type": ["array", "string", "null"], "items": _ID},
            "text": {"type": ["string", "null"]},
            "time": {"type": ["string", "number", "null"]},
            "vector": {"type": ["array", "string", "null"], **numbers},
        }
        return forms[self.kind] | {"description": self.kind, "examples": [self.example]}


def inputs_of(features: Features) -> list[Input]:
    """A column that the model reads in two ways is listed once, and so is a side table's key."""
    schema, found = features.schema, dict[str, Input]()
    joined = {
        name for lookup in features.lookups for name in (*lookup.columns, *lookup.made_of.values())
    }
    for column in schema.columns:
        if column.kind not in (IGNORED, LABEL, WEIGHT) and not (
            column.kind == NUMERIC and column.has_words
        ):
            kind, choices = _kind_of(column), _choices(features, column)
            example = _example(features, column, kind, choices)
            found[column.name] = Input(
                column.name, kind, column.name not in joined, example, choices, column.dim
            )
    for lookup in features.lookups:
        if lookup.key not in found and lookup.key in schema.join_keys:
            keys = lookup.ids.values()[:_CHOICES].to_list()
            found[lookup.key] = Input(lookup.key, "id", True, keys[0], keys)
    return list(found.values())


def _kind_of(column: Column) -> str:
    if column.encoder or column.shown_kind == "text":
        return "text"
    if column.kind == TIME:
        return "time" if column.is_date else "number"
    return {NUMERIC: "number", CATEGORICAL: "id", VECTOR: "vector"}.get(column.kind, "list")


def _choices(features: Features, column: Column) -> list[str]:
    if column.name not in features.id_columns or _kind_of(column) == "text":
        return []
    some = features.vocabularies[features.id_columns.index(column.name)].values[:_TRIED]
    return sorted(some[~are_vacant(some) & ~some.are_empty()][:_CHOICES].to_list())


def _example(features: Features, column: Column, kind: str, choices: list[str]) -> Any:
    if kind in ("id", "list", "text", "vector"):
        forms = {"id": next(iter(choices), "1"), "list": choices[:2], "vector": [0.0] * column.dim}
        return forms.get(kind, "")
    inputs = features.schema.number_inputs
    place = [name for name, _ in inputs].index(column.name)
    _, most, mean, _ = features.dense.scaling[:, place].tolist()
    if kind == "time":
        with contextlib.suppress(ValueError, OverflowError, OSError):
            return f"{datetime.datetime.fromtimestamp(most, datetime.UTC):%Y-%m-%d %H:%M:%S}"
        return None
    usual = np.sign(mean) * np.expm1(abs(mean)) if inputs[place][1] == "signed_log" else mean
    return float(f"{usual:.3g}")

"""The kind of each column, and how it is read. A model and prepared data store this."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jagrec.data.id_rules import FORMAT_1, LATEST, IdRules, rules_of
from jagrec.data.reading.data_file import Expected
from jagrec.data.values import times
from jagrec.data.values.spelling import Spelling
from jagrec.data.values.tokens import NormalForm

NUMERIC, CATEGORICAL, MULTI_VALUED, TIME = "numeric", "categorical", "multi-valued", "time"
VECTOR, IGNORED, LABEL, WEIGHT = "vector", "ignored", "label", "weight"
TEXT, HISTORY = "text", "history"  # Forms of multi-valued columns.
ALSO_NUMERIC = "also numeric"  # A form of categorical ones.
SETTING_OF = {
    NUMERIC: "numeric",
    CATEGORICAL: "categorical",
    MULTI_VALUED: "multi_valued",
    TIME: "time",
    VECTOR: "vector",
    IGNORED: "ignore",
    TEXT: "text",
    HISTORY: "history",
}
LIST_INPUTS = "list_length", "list_matches", "list_recency"


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    reason: str
    date_order: str | None = None  # "dmy" or "mdy", if the training files showed it.
    time_unit: str | None = None  # For small numbers: "count" or "spreadsheet".
    list_separator: str | None = None  # If the user or its training files named one.
    # Numbers among words are two columns of one name: a numeric one, and a categorical one.
    has_words: bool = False
    spelling: Spelling = field(default_factory=Spelling)  # Of ids.
    form: str | None = None
    dim: int = 0  # Of a vector.
    encoder: str | None = None  # Of a vector that is made of the text in the column of its name.
    is_joined: bool = False

    @property
    def shown_kind(self) -> str:
        return self.form if self.form in (TEXT, HISTORY) else self.kind

    @property
    def is_date(self) -> bool:
        """Whether it has times that fall in a day and a week, and not a count such as day 3."""
        return self.kind == TIME and self.time_unit != "count"


@dataclass(frozen=True)
class Label:
    name: str
    task: str  # "binary" or "regression".
    threshold: float | None = None
    positive: str | None = None  # The value that counts as 1, if the user had to name it.
    # With `positive`, the other value and then that. Without, two values that need it.
    values: list[str] = field(default_factory=list)

    @property
    def is_binary(self) -> bool:
        return self.task == "binary"


@dataclass(frozen=True)
class Schema:
    columns: list[Column]  # By name, so that their order in a file does not matter.
    labels: list[Label]  # In the order that they were named.
    list_separator: str
    numbers_are_logged: bool
    header: list[str]  # If the user had to give one.
    date_order: str | None  # Likewise.
    decimal_mark: str | None  # Likewise, or if it was a comma.
    id_rules: int = LATEST.version
    accents: NormalForm | None = "NFC"  # None if format 1 leaves it open.
    user: str | None = None
    item: str | None = None
    join_keys: list[str] = field(default_factory=list)  # Rows need them, features or not.

    @staticmethod
    def from_json(metadata: Mapping[str, Any]) -> "Schema":
        columns = [
            Column(**{**column, "spelling": Spelling(**column.get("spelling", {}))})
            for column in metadata["columns"]
        ]
        unstated = {"id_rules": FORMAT_1.version, "accents": None}
        stored: dict[str, Any] = {**unstated, **metadata, "columns": columns}
        if "labels" not in stored:  # Format 1 has one label, whose settings are the schema's.
            about = [stored.pop(name, None) for name in ("task", "threshold", "positive")]
            about.append(stored.pop("label_values", []))
            return Schema(
                **stored, labels=[Label(c.name, *about) for c in columns if c.kind == LABEL]
            )
        stored["labels"] = [Label(**label) for label in stored["labels"]]
        return Schema(**stored)

    def with_spellings(self, spellings: Mapping[str, Spelling]) -> "Schema":
        """Return the schema with these spellings, which are by the names of id columns."""
        columns = [
            replace(column, spelling=spellings[column.name])
            if column.name in spellings and column.kind in (CATEGORICAL, MULTI_VALUED)
            else column
            for column in self.columns
        ]
        return replace(self, columns=columns)

    @functools.cached_property
    def by_kind(self) -> dict[str, list[Column]]:
        kinds = *SETTING_OF, LABEL, WEIGHT
        return {kind: [column for column in self.columns if column.kind == kind] for kind in kinds}

    def of_kind(self, *kinds: str) -> list[Column]:
        return [column for kind in kinds for column in self.by_kind[kind]]

    def names(self, *kinds: str) -> list[str]:
        return [column.name for column in self.of_kind(*kinds)]

    def of_form(self, form: str) -> list[Column]:
        return [column for column in self.columns if column.form == form]

    def separator_of(self, column: Column) -> str:
        return column.list_separator or self.list_separator

    @property
    def rules(self) -> IdRules:
        return rules_of(self.id_rules)

    @functools.cached_property
    def numeric_names(self) -> tuple[str, ...]:
        return tuple(self.names(NUMERIC))

    @functools.cached_property
    def ambiguous_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.of_form(ALSO_NUMERIC))

    @functools.cached_property
    def histories(self) -> list[Column]:
        return self.of_form(HISTORY)

    @functools.cached_property
    def number_inputs(self) -> list[tuple[str, str]]:
        """For each column of the array `numbers`: the column that it is from, and what it takes."""
        form = "number" if self.numbers_are_logged else "signed_log"
        inputs = [(name, form) for name in self.numeric_names]
        for column in self.of_kind(TIME):
            forms = times.INPUTS if column.is_date else ("number",)
            inputs += [(column.name, form) for form in forms]
        inputs += [(name, "signed_log") for name in self.ambiguous_names]
        for column in self.histories:
            inputs += [(column.name, form) for form in LIST_INPUTS[: None if self.item else 1]]
        for column in self.of_kind(VECTOR):
            inputs += [(column.name, "element")] * column.dim
        return inputs

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys(self.names(NUMERIC, TIME, CATEGORICAL, MULTI_VALUED, VECTOR)))

    @property
    def expected(self) -> Expected:
        targets = self.names(LABEL, WEIGHT)
        orders = [self.header, [name for name in self.header if name not in targets]]
        return Expected(
            list(dict.fromkeys([*self.join_keys, *self.features, *targets])),
            orders if self.header else (),
            [column.name for column in self.columns],
            self.rules,
        )


def schema_of(*columns: Column, date_order: str | None = None) -> Schema:
    return Schema(list(columns), [], "|", False, [], date_order, None)

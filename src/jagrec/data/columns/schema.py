"""What is read from which column. A model and prepared data store it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jagrec.data.reading.forms import Expected

NUMERIC, CATEGORICAL, MULTI_VALUED, TIME = "numeric", "categorical", "multi-valued", "time"
IGNORED, LABEL, WEIGHT = "ignored", "label", "weight"
SETTING_OF = {
    NUMERIC: "numeric",
    CATEGORICAL: "categorical",
    MULTI_VALUED: "multi_valued",
    TIME: "time",
    IGNORED: "ignore",
}


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    reason: str
    date_order: str | None = None  # "dmy" or "mdy", if the training files showed it.
    time_unit: str | None = None  # For small numbers: "count" or "spreadsheet".
    list_separator: str | None = None  # If its training files declared one.


@dataclass(frozen=True)
class Schema:
    columns: list[Column]  # By name, so that their order in a file does not matter.
    task: str
    threshold: float | None
    list_separator: str
    numbers_are_logged: bool
    header: list[str]  # If the user had to give one.
    date_order: str | None  # Likewise.
    decimal_mark: str | None  # Likewise, or if it was a comma.

    @staticmethod
    def from_json(facts: Mapping[str, Any]) -> "Schema":
        return Schema(**{**facts, "columns": [Column(**column) for column in facts["columns"]]})

    def of_kind(self, *kinds: str) -> list[Column]:
        return [column for kind in kinds for column in self.columns if column.kind == kind]

    def names(self, *kinds: str) -> list[str]:
        return [column.name for column in self.of_kind(*kinds)]

    def separator_of(self, column: Column) -> str:
        return column.list_separator or self.list_separator

    @property
    def features(self) -> list[str]:
        return self.names(NUMERIC, TIME, CATEGORICAL, MULTI_VALUED)

    @property
    def expected(self) -> Expected:
        answers = self.names(LABEL, WEIGHT)
        orders = [self.header, [name for name in self.header if name not in answers]]
        return Expected([*self.features, *answers], orders if self.header else ())

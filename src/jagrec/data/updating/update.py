"""What preparing an update takes, and what it gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.preparing.prepared import Prepared
from jagrec.support.errors import InputError

ALL_NEW, FEWEST_TO_JUDGE = 0.95, 50  # A share of unknown ids, and of how many, that looks wrong.


@dataclass(frozen=True)
class State:
    """What a run keeps for its next update, beside the model and the optimizers."""

    facts: Mapping[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    def __or__(self, other: "State") -> "State":
        return State({**self.facts, **other.facts}, self.arrays | other.arrays)

    @property
    def days(self) -> list[dict[str, Any]]:
        """A record of each update so far."""
        return self.facts.get("days", [])


@dataclass(frozen=True)
class Update:
    prepared: Prepared
    state: State
    freed: Mapping[str, np.ndarray]  # By column: the table rows that have lost their id.
    day: dict[str, Any]  # Its record: "rows", "new_ids", "evictions" and "drift".


def refuse(mistakes: list[str], force: bool) -> list[str]:
    """Raise the first of these. If the update is forced, return them as notices."""
    if mistakes and not force:
        raise InputError(f"{mistakes[0]} Nothing was changed. To learn it anyway, pass --force.")
    return mistakes

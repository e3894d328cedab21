"""What preparing an update takes, and what it gives."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.preparing.prepared import Prepared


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


def checksum_of(arrays: Arrays) -> int:
    """For the fingerprint, by which a command that is run again knows its earlier result."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(
            np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, checksum
        )
    return checksum

"""What is known of a log beside its events. Prepared data and a model both store it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.columns.schema import Column
from jagrec.data.events.id_lists import IdList
from jagrec.data.values.cells import StringColumn

# Real times; the numbers of the rows; or only positions within each user's history.
Order = Literal["times", "rows", "positions"]
_FIELDS = ("order", "is_sequences", "header", "joined_columns", "num_tokens")
_ARRAYS = ("feature_bounds", "feature_tokens")


@dataclass(frozen=True)
class Catalogue:
    users: IdList
    items: IdList
    time: Column | None
    order: Order
    is_sequences: bool
    header: list[str]  # If the user had to give one.
    joined_columns: list[str]
    num_tokens: int
    feature_bounds: np.ndarray  # [items + 1]
    feature_tokens: np.ndarray  # int32
    titles: StringColumn | None = None  # Of the items, if a joined file has them.

    @property
    def is_joined(self) -> np.ndarray:
        """Whether each item has features, and so needs no events to be recommended."""
        return np.diff(self.feature_bounds) > 0

    def to_stored(self) -> tuple[dict[str, Any], Arrays]:
        (users, of_users), (items, of_items) = (
            self.users.to_stored("users"),
            self.items.to_stored("items"),
        )
        metadata = {
            "users": users,
            "items": items,
            "time": asdict(self.time) if self.time else None,
        }
        arrays = of_users | of_items | {name: getattr(self, name) for name in _ARRAYS}
        if self.titles is not None:
            arrays["titles.text"], arrays["titles.bounds"] = self.titles.packed()
        return metadata | {name: getattr(self, name) for name in _FIELDS}, arrays

    @staticmethod
    def from_stored(metadata: Mapping[str, Any], arrays: Arrays) -> "Catalogue":
        time = {k: v for k, v in (metadata["time"] or {}).items() if k != "spelling"}
        plain: dict[str, Any] = {name: metadata[name] for name in _FIELDS} | {
            name: arrays[name] for name in _ARRAYS
        }
        users, items = (IdList.from_stored(r, metadata[r], arrays) for r in ("users", "items"))
        if "titles.text" in arrays:
            plain["titles"] = StringColumn.between(arrays["titles.text"], arrays["titles.bounds"])
        return Catalogue(users, items, Column(**time) if time else None, **plain)

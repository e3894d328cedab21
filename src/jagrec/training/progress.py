"""How far a run has come. A checkpoint holds it as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jagrec.metrics.tally import ratio

Record = dict[str, Any]  # One validation: the task's metrics, and the entries below.
_TRAINERS_ENTRIES = (
    *("step", "epoch", "samples", "train_loss", "valid_loss"),
    *("timed_samples", "seconds", "data_wait_seconds", "id_maps"),
)


@dataclass
class Progress:
    step: int = 0
    history: list[Record] = field(default_factory=list)
    tables_alone_after: int | None = None  # The step at which the dense layers were frozen.
    elapsed_seconds: float = 0.0  # With validations and saving, and without breaks.
    loss_scaling: dict[str, Any] | None = None
    # Since the last validation:
    loss_sum: float = 0.0
    weight_sum: float = 0.0
    timed_samples: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0

    def add_validation(self, found: Mapping[str, Any]) -> Record:
        """Record a validation with the sums since the last one, which then start again."""
        record = {
            "step": self.step,
            "train_loss": ratio(self.loss_sum, self.weight_sum),
            **found,
            "timed_samples": self.timed_samples,
            "seconds": self.seconds,
            "data_wait_seconds": self.data_wait_seconds,
        }
        self.history.append(record)
        self.loss_sum = self.weight_sum = self.seconds = self.data_wait_seconds = 0.0
        self.timed_samples = 0
        return record

    def best(self) -> Record | None:
        return min(self.history, key=lambda record: record["valid_loss"], default=None)

    def at_target(self, target_auc: float | None) -> Record | None:
        """Return the validation of this very step, if it has reached the target."""
        last = self.history[-1] if self.history else None
        if target_auc is None or last is None or last["step"] != self.step:
            return None
        return last if (last["auc"] or 0) >= target_auc else None

    def validations_without_gain(self) -> int:
        best = self.best()
        since = max(best["step"] if best else 0, self.tables_alone_after or 0)
        return sum(record["step"] > since for record in self.history)


def metrics_in(record: Record) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _TRAINERS_ENTRIES}

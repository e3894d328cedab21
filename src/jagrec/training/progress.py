"""How far a run has come. A checkpoint holds it as JSON."""

from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]  # What one validation found.


@dataclass
class Progress:
    step: int = 0
    history: list[Record] = field(default_factory=list)
    tables_alone_after: int | None = None  # The step at which the MLPs were frozen.
    elapsed_seconds: float = 0.0  # With validations and saving, and without breaks.
    loss_scaling: dict[str, Any] | None = None
    # Since the last validation:
    loss_sum: float = 0.0
    weight_sum: float = 0.0
    timed_samples: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0

    def best(self) -> Record | None:
        return min(self.history, key=lambda record: record["valid_loss"], default=None)

    def after(self, record: Record) -> "Progress":
        lasting = self.tables_alone_after, self.elapsed_seconds, self.loss_scaling
        return Progress(self.step, [*self.history, record], *lasting)

    def reaching(self, target_auc: float | None) -> Record | None:
        """The validation of this very step, if it is at the target."""
        last = self.history[-1] if self.history else None
        if target_auc is None or last is None or last["step"] != self.step:
            return None
        return last if (last["auc"] or 0) >= target_auc else None

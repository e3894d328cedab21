"""The interface between the Trainer and what it trains."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from jagrec.tasks.config import TaskConfig

Part = Literal["train", "valid"]
Predictions = Iterable[tuple[np.ndarray, Tensor]]
Results = dict[str, Any]


def figure(value: float | None, form: str = ".4f") -> str:
    return "undefined" if value is None or math.isnan(value) else format(value, form)


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[tuple[float, float]]
    is_reference: bool = False  # Drawn dotted, beside what was measured.


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]


@dataclass(frozen=True)
class Section:
    """A part of report.html. All of it is shown as text, and none as HTML."""

    title: str
    text: str = ""
    notices: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    charts: Sequence[Chart] = ()


class Task(ABC):
    """What a `Trainer` trains: the samples, the model, its loss and its metrics.

    A subclass defines `build_model`, `num_samples`, `batch` and `loss`, and overrides what else it
    needs. It knows nothing of ranks: the trainer asks each rank for its share of a batch, which
    may be empty, and gathers the predictions.
    """

    loss_metric: str = "loss"
    """The metric whose lowest value chooses the kept model."""
    quality_metric: str | None = None
    """A metric to show beside it."""
    titles: Mapping[str, str] = {}
    """The names under which metrics are shown, where those differ from their keys."""
    loss_unit: float = 1.0
    """The factor that brings `loss` to the scale of `loss_metric`."""
    trains_tables_alone: bool = True
    """Whether the dense layers are frozen once validation stalls, and in the refit."""
    has_quick_batches: bool = False
    """Whether `batch` only copies from memory, so that small ones are best made within the step."""
    has_sparse_batches: bool = True
    """Whether batches hold the tables' KeyedJaggedTensors, which can then be routed ahead."""
    shares_random_numbers: bool = False
    """Whether all ranks draw the same random numbers in a step, such as for shared negatives."""

    def defaults(self, given: Mapping[str, Any]) -> Results:
        """Return values for the settings that are None among `given`, which has all by name."""
        return {}

    @abstractmethod
    def build_model(self, config: TaskConfig) -> nn.Module:
        """Return the untrained model. Its collections may be on the meta device.

        Args:
            config: The run's `TrainConfig`, with its defaults filled in.
        """

    @abstractmethod
    def num_samples(self, part: Part) -> int:
        """Return the number of samples in "train" or "valid"."""

    @abstractmethod
    def batch(self, part: Part, indices: np.ndarray) -> Any:
        """Return these samples as a batch: tensors and jagged tensors, in any container.

        It runs ahead on another thread, so draw random numbers in `loss`, and not here.
        """

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the loss of each sample, as [batch]."""

    def weights(self, batch: Any) -> Tensor | None:
        """Return how much each sample counts in training, as [batch] with a mean of about 1."""
        return None

    def start_refit(self, kept_epochs: float) -> tuple[int, int]:
        """Return how many samples `refit_batch` has, and how many passes to take over them.

        No samples are left to check the result on, and more passes might overfit, so it takes one.
        """
        return self.num_samples("valid"), 1

    def refit_batch(self, indices: np.ndarray) -> Any:
        """Return validation samples for the kept model to learn, once it has been measured."""
        return self.batch("valid", indices)

    def start_validation(self, model: nn.Module) -> None:
        """Compute what all of a validation's `predict` calls share. Every rank calls it."""
        return None

    def predict(self, model: nn.Module, batch: Any) -> Tensor:
        """Return what `metrics` needs of each sample, as [batch, ...]. By default, its loss.

        A task that overrides this also has to override `metrics`. NaN counts as a divergence.
        """
        return self.loss(model, batch)

    def metrics(self, predictions: Predictions) -> Results:
        """Return the metrics by name, `loss_metric` among them. By default, the mean loss.

        Args:
            predictions: Pairs of validation indices and what `predict` gave for them, on the CPU.
                Each pass over it runs the model again.
        """
        total = sum(losses.double().sum().item() for _, losses in predictions)
        return {"loss": total / self.num_samples("valid")}

    def check_model(self, model: nn.Module) -> None:
        """Raise if the model, which is in eval mode, cannot be kept. Each validation calls it."""
        return None

    def review(self, model: nn.Module) -> None:
        """Examine the kept model, just after its `metrics`, for the methods below to report."""
        return None

    def baselines(self) -> dict[str, Results]:
        """Return the `metrics` of simple methods, by their names."""
        return {}

    def fingerprint(self) -> str:
        """Return text that changes if the data does. A run resumes only on the same."""
        return f"{self.num_samples('train')} and {self.num_samples('valid')} samples"

    def describe_samples(self) -> str:
        """Return what follows the words "Training on"."""
        return f"{self.num_samples('train'):,} rows, validating on {self.num_samples('valid'):,}"

    def introduction(self) -> list[str]:
        """Return lines to show before training starts."""
        return []

    def metadata(self) -> Results:
        """Return further entries for metrics.json."""
        return {}

    def summary(self) -> dict[str, str]:
        """Return further rows for the closing table."""
        return {}

    def closing_rows(self) -> dict[str, str]:
        """Return rows for that table that follow the metrics and the baselines."""
        return {}

    def report_sections(self) -> list[Section]:
        """Return parts of report.html. The last call of `metrics` was for the kept model."""
        return []

    def to_stored(self, model: nn.Module) -> tuple[Results, dict[str, Tensor]]:
        """Return the JSON and the tensors that the MODEL folder holds beside the weights."""
        return {"task": None}, {}

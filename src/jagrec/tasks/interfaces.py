"""What a task needs beyond `Task`, for the commands to train it and to use its saved models."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig, ReadOptions
from jagrec.data.reading.sources import Source
from jagrec.data.updating.update import State
from jagrec.models.features import Factory
from jagrec.support.errors import InputError
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.task import Results, Task

_NO_PREDICTIONS = (
    "this model does not score rows, which takes one that was trained with a label. For lists, use "
    "recommend."
)


class Earlier(NamedTuple):
    """The version of a model before a delta, whose indices the new one may take over."""

    model: "SavedModel"
    # The tensors that have changed; and each list of ids that has, with the places that differ.
    changed: Mapping[str, np.ndarray]


class SavedModel(ABC):
    """A loaded MODEL, as `evaluate`, `predict` and `Predictor` see it."""

    network: nn.Module
    table_dtype: str  # As the tables are stored.
    trained_on_generated_data: bool

    @property
    @abstractmethod
    def titles(self) -> Mapping[str, str]:
        """Of its metrics."""

    @classmethod
    @abstractmethod
    def from_stored(
        cls,
        metadata: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        factory: Factory | None,
        earlier: Earlier | None = None,
    ) -> Self:
        """Rebuild the model from what the task's `to_stored` gave. The caller loads the weights."""

    def build_indices(self) -> None:
        """Build now what a first call would, as far as that reads no weights."""
        return None

    @abstractmethod
    def check_loaded(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise if the model, now with its weights, is not the one that was saved."""

    @abstractmethod
    def evaluate(
        self, sources: Sequence[Source], options: DataConfig, seen: str = "auto"
    ) -> Results:
        """Return the metrics on these files, and their number of `rows`. `seen` is for lists."""

    def predict_files(
        self, sources: Sequence[Source], options: ReadOptions, keep: Sequence[str], typed: bool
    ) -> Iterator[pa.Table]:
        """Yield each row's prediction, after the columns of `keep`: as text, unless `typed`."""
        raise InputError(_NO_PREDICTIONS)

    def with_events(self, sources: Sequence[Source], options: ReadOptions) -> Self:
        """Return the model as one that also knows these rows as earlier events."""
        raise InputError(_NO_PREDICTIONS)

    def predict_rows(self, rows: Any) -> np.ndarray:
        """Return a prediction for each row of a data frame, or each of a list of dicts."""
        raise InputError(_NO_PREDICTIONS)


class BuiltInTask(Task):
    """A task that `jagrec train` can run. Its `to_stored` gives its name in TASKS as "task"."""

    saved_model: ClassVar[type[SavedModel]]

    @classmethod
    @abstractmethod
    def applies_to(cls, config: TaskConfig) -> bool:
        """Return whether these settings ask for this task."""

    @classmethod
    @abstractmethod
    def from_files(
        cls, config: TaskConfig, report: Report, factory: Factory | None, fingerprint: str | None
    ) -> Self:
        """Prepare the data that `config` names. `fingerprint` is that of a run of format 1."""

    @classmethod
    @abstractmethod
    def from_prepared(
        cls, folder: Path, names: Sequence[str], config: TaskConfig, factory: Factory | None
    ) -> Self:
        """Open the data that was prepared from the frames that messages call `names`."""

    def state(self) -> State:
        """Return what an update needs of this run, once the model is stored."""
        return State()

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return the settings of the data, as preparing it has resolved them."""

"""A model in training: everything that a checkpoint has to hold, and one step of it."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.errors import InputError
from jagrec.inference.click_model import Architecture, ClickModel, join_parts, take_part
from jagrec.metrics import BinaryMetrics
from jagrec.models.dlrm import DLRM, DLRMTrain
from jagrec.modules.fused import FusedEmbeddingBagCollection
from jagrec.optim.in_backward import in_backward_optimizer_filter
from jagrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from jagrec.optim.row_optimizers import RowWiseAdagrad
from jagrec.training.config import TrainConfig
from jagrec.training.dataset import Dataset

_VALIDATIONS_PER_EPOCH = 4
_FEWEST_STEPS_BETWEEN_VALIDATIONS = 10
_AVERAGED_STEPS = 50


@dataclass
class Progress:
    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)  # a record for each validation
    # Since the last validation:
    loss_sum: float = 0.0
    samples: int = 0
    timed_samples: int = 0
    seconds: float = 0.0

    def best(self) -> dict[str, Any] | None:
        return min(self.history, key=lambda record: record["log_loss"], default=None)


class Trainer:
    """Each step depends only on the settings, the data and the state, so a resumed run is exact.

    `model` is what gets validated and saved. It shares the tables of the network in training, and
    its MLPs are a running average of that network's, which takes out the noise of the last steps.
    """

    def __init__(self, config: TrainConfig, dataset: Dataset) -> None:
        assert config.batch_size is not None, "the config must be resolved"
        self.config, self.dataset, self.progress = config, dataset, Progress()
        self.batch_size = config.batch_size
        self.steps_per_epoch = math.ceil(len(dataset.train) / self.batch_size)
        self.last_step = config.epochs * self.steps_per_epoch
        self._device = usable_device(config.device)
        self._order = (-1, torch.empty(0))
        self._is_warm = False

        torch.manual_seed(config.seed)
        shape = Architecture(
            config.model, config.embedding_dim, config.bottom_layers, config.top_layers
        )
        self.tables = FusedEmbeddingBagCollection(
            shape.tables(dataset.encoder),
            RowWiseAdagrad,
            {"lr": config.table_lr},
            False,
            self._device,
        )
        self._training = DLRMTrain(shape.network(self.tables, dataset.encoder))
        averaged = shape.network(self.tables, dataset.encoder)
        averaged.load_state_dict(_dense(self._training.model), strict=False)
        self.model = ClickModel(shape, dataset.encoder, averaged, dataset.is_generated)
        self._dense = _dense(self._training.model)
        self._averages = _dense(averaged)
        mlps = KeyedOptimizerWrapper(
            self._dense, lambda parameters: torch.optim.Adam(parameters, config.lr, fused=True)
        )
        self._optimizer = CombinedOptimizer([mlps, self.tables.fused_optimizer()])
        self._optimizer.save_param_groups(False)  # They are in the settings.

    def stop_reason(self) -> str | None:
        history, best = self.progress.history, self.progress.best()
        if best is not None and 0 < self.config.patience <= len(history) - 1 - history.index(best):
            return "the validation loss stopped improving"
        return "all epochs are done" if self.progress.step >= self.last_step else None

    def train_step(self) -> None:
        started, progress = time.perf_counter(), self.progress
        batch = self.dataset.train.batch(self._next_rows()).to(self._device)
        loss, _ = self._training(batch)
        loss_value = loss.item()
        if not math.isfinite(loss_value):
            raise self.divergence(f"the loss is {loss_value}")
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        progress.step += 1
        # Early on the window is shorter, so that the initial weights fade out quickly.
        share = 1 / min(1 + progress.step / 10, _AVERAGED_STEPS)
        with torch.no_grad():
            for name, average in self._averages.items():
                average.lerp_(self._dense[name], share)

        progress.loss_sum += loss_value * len(batch.labels)
        progress.samples += len(batch.labels)
        if self._is_warm:  # A process's first step loads or compiles the kernels.
            progress.timed_samples += len(batch.labels)
            progress.seconds += time.perf_counter() - started
        self._is_warm = True

    def validation_is_due(self) -> bool:
        """At even intervals, one of which ends each epoch."""
        steps, step = self.steps_per_epoch, self.progress.step
        count = min(max(steps // _FEWEST_STEPS_BETWEEN_VALIDATIONS, 1), _VALIDATIONS_PER_EPOCH)
        return step * count // steps > (step - 1) * count // steps

    def measure(self) -> BinaryMetrics:
        scores, metrics = self.model.score(self.dataset.valid), BinaryMetrics()
        if scores.isnan().any():
            raise self.divergence("the validation loss is nan")
        metrics.update(scores, self.dataset.valid.labels)
        return metrics

    def validate(self) -> dict[str, Any]:
        progress = self.progress
        record = {
            "step": progress.step,
            "epoch": progress.step / self.steps_per_epoch,
            "train_loss": progress.loss_sum / progress.samples,
            **self.measure().compute(),
            "timed_samples": progress.timed_samples,
            "seconds": progress.seconds,
        }
        self.progress = Progress(progress.step, [*progress.history, record])
        return record

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        saved = self._optimizer.state_dict()["state"]
        parts = {
            "weights": self._training.model.state_dict(),
            "averages": self._averages,
            # Copied, since the tables' step counts are views of one tensor.
            "optimizer": join_parts(
                {name: {**state, "step": state["step"].clone()} for name, state in saved.items()}
            ),
        }
        return {"progress": asdict(self.progress)}, join_parts(parts)

    def load_state(self, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.load_weights(tensors)
        flat = take_part(tensors, "optimizer")
        names = {key.rpartition("/")[0] for key in flat}
        self._optimizer.load_state_dict({"state": {name: take_part(flat, name) for name in names}})
        self.progress = Progress(**facts["progress"])

    def load_weights(self, tensors: Mapping[str, Tensor]) -> None:
        self._training.model.load_state_dict(take_part(tensors, "weights"))
        self.model.network.load_state_dict(take_part(tensors, "averages"), strict=False)

    def divergence(self, symptom: str) -> InputError:
        return InputError(
            f"training diverged: {symptom} after step {self.progress.step}. Nothing more was "
            f"updated or saved. Start again with lower rates than lr {self.config.lr} and "
            f"table_lr {self.config.table_lr}; --lr sets both."
        )

    def _next_rows(self) -> Tensor:
        epoch, position = divmod(self.progress.step, self.steps_per_epoch)
        if self._order[0] != epoch:
            random = np.random.default_rng([self.config.seed, epoch + 1])
            self._order = (epoch, torch.from_numpy(random.permutation(len(self.dataset.train))))
        return self._order[1][position * self.batch_size : (position + 1) * self.batch_size]


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"--device {name} cannot be used: {cause}. Try --device cpu.") from None
    return device


def _dense(network: DLRM) -> dict[str, Tensor]:
    return dict(in_backward_optimizer_filter(network.named_parameters()))

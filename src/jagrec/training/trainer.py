"""A model in training: everything that a checkpoint has to hold, and one step of it."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jagrec.data.batch import Batch
from jagrec.distributed import checkpoints
from jagrec.distributed.model_parallel import DistributedModelParallel
from jagrec.distributed.pipelines import TrainPipelineSparseDist
from jagrec.engine.ranks import Ranks
from jagrec.errors import InputError
from jagrec.inference.click_model import Architecture, ClickModel
from jagrec.metrics import BinaryMetrics
from jagrec.modules.fused import FusedEmbeddingBagCollection
from jagrec.optim.in_backward import in_backward_optimizer_filter
from jagrec.optim.row_optimizers import RowWiseAdagrad
from jagrec.tables.sharded import pieces_of
from jagrec.training.config import TrainConfig
from jagrec.training.dataset import Dataset
from jagrec.training.job import device_for
from jagrec.training.planning import plan_for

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

    Every method is collective.

    `model` is what gets validated and saved. It shares the tables of the network in training, and
    its MLPs are a running average of that network's, which takes out the noise of the last steps.
    """

    def __init__(self, config: TrainConfig, dataset: Dataset, ranks: Ranks) -> None:
        assert config.batch_size is not None, "the config must be resolved"
        self.config, self.dataset, self.ranks, self.progress = config, dataset, ranks, Progress()
        self.batch_size = config.batch_size
        self.steps_per_epoch = math.ceil(len(dataset.train) / self.batch_size)
        self.last_step = config.epochs * self.steps_per_epoch
        self._batches: Iterator[Batch] | None = None

        torch.manual_seed(config.seed)
        device, encoder = device_for(config.device), dataset.encoder
        shape = Architecture(
            config.model, config.embedding_dim, config.bottom_layers, config.top_layers
        )
        declared = FusedEmbeddingBagCollection(
            shape.tables(encoder), RowWiseAdagrad, {"lr": config.table_lr}, device="meta"
        )
        network = shape.network(declared, encoder, device)
        self.plan = plan_for(config, network, ranks, device)
        self._network = DistributedModelParallel(
            network, device=device, plan=self.plan, timeout=config.timeout
        )
        self.tables: Any = network.sparse_arch.embedding_bag_collection
        averaged = shape.network(self.tables, encoder, device)
        self._dense, self._averages = _dense(network), _dense(averaged)
        averaged.load_state_dict(self._dense, strict=False)
        self.model = ClickModel(shape, encoder, averaged, dataset.is_generated)
        layers = {name: part for name, part in averaged.named_children() if name != "sparse_arch"}
        self._saved = nn.ModuleDict({"network": self._network, "averaged": nn.ModuleDict(layers)})
        self._optimizer = torch.optim.Adam(self._dense.values(), config.lr, fused=True)
        self._pipeline = TrainPipelineSparseDist(
            self._network, self._optimizer, device, custom_model_fwd=self._forward
        )

    def stop_reason(self) -> str | None:
        history, best = self.progress.history, self.progress.best()
        if best is not None and 0 < self.config.patience <= len(history) - 1 - history.index(best):
            return "the validation loss stopped improving"
        return "all epochs are done" if self.progress.step >= self.last_step else None

    def train_step(self) -> None:
        started, progress = time.perf_counter(), self.progress
        is_warm = self._batches is not None  # A process's first step loads or compiles the kernels.
        self._batches = self._batches or self._my_batches(progress.step)
        loss_sum, samples = self._pipeline.progress(self._batches)
        progress.step += 1
        # Early on the window is shorter, so that the initial weights fade out quickly.
        share = 1 / min(1 + progress.step / 10, _AVERAGED_STEPS)
        with torch.no_grad():
            for name, average in self._averages.items():
                average.lerp_(self._dense[name], share)

        progress.loss_sum += loss_sum
        progress.samples += samples
        if is_warm:
            progress.timed_samples += samples
            progress.seconds += time.perf_counter() - started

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

    def save(self, folder: Path, facts: Mapping[str, Any]) -> None:
        optimizers = (self._optimizer, self._network.fused_optimizer)
        state = [t for o in optimizers for slots in o.state.values() for t in slots.values()]
        held = [piece for t in (*self._saved.parameters(), *state) for piece, _ in pieces_of(t)]
        if not self.ranks.meet("saving", [all(piece.sum().isfinite() for piece in held)]).all():
            raise self.divergence("a weight or its optimizer state is not finite")
        facts = {**facts, "progress": asdict(self.progress)}
        checkpoints.save(folder, self._saved, self._optimizer, facts)

    def load(self, folder: Path, dry_run: bool = False) -> Progress:
        return Progress(
            **checkpoints.load(folder, self._saved, self._optimizer, dry_run)["progress"]
        )

    def divergence(self, symptom: str) -> InputError:
        return InputError(
            f"training diverged: {symptom} after step {self.progress.step}. Nothing more was "
            f"updated or saved. Start again with --overwrite, and lower rates than lr "
            f"{self.config.lr} and table_lr {self.config.table_lr}; --lr sets both."
        )

    def _forward(self, batch: Batch) -> tuple[Tensor, tuple[float, int]]:
        """Gradients are averaged over ranks, so this loss makes every sample count the same."""
        logits = self._network(batch.dense_features, batch.sparse_features).squeeze(-1)
        labels = batch.labels.to(logits.dtype)
        loss = functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        loss_sum, samples = self.ranks.floats("a step", [loss.item(), len(labels)]).sum(0).tolist()
        if not math.isfinite(loss_sum):
            raise self.divergence(f"the loss is {loss_sum}")
        return loss * (self.ranks.size / samples), (loss_sum, int(samples))

    def _my_batches(self, first_step: int) -> Iterator[Batch]:
        """This rank's share of each global batch, which does not depend on the number of ranks."""
        first_epoch, skipped = divmod(first_step, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            random = np.random.default_rng([self.config.seed, epoch + 1])
            order = torch.from_numpy(random.permutation(len(self.dataset.train)))
            for start in range(skipped * self.batch_size, len(order), self.batch_size):
                shares = order[start : start + self.batch_size].tensor_split(self.ranks.size)
                yield self.dataset.train.batch(shares[self.ranks.rank])
            skipped = 0


def _dense(network: nn.Module) -> dict[str, Tensor]:
    return dict(in_backward_optimizer_filter(network.named_parameters()))

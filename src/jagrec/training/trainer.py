"""A model in training: everything that a checkpoint has to hold, and one step of it."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from jagrec.checkpoint import full as checkpoints
from jagrec.comm.communicator import Communicator
from jagrec.comm.devices import device_for
from jagrec.data import order
from jagrec.data.batch import Batch
from jagrec.data.config import LEARNED_MAPS
from jagrec.data.features import Arrays
from jagrec.data.preparing.newcomers import features_for_refit, rows_for_refit
from jagrec.distributed.model_parallel import DistributedModelParallel
from jagrec.distributed.pipelines import TrainPipelineSparseDist
from jagrec.metrics import Metrics
from jagrec.metrics.tally import ratio
from jagrec.modules.fused import FusedEmbeddingBagCollection
from jagrec.modules.precision import set_precision
from jagrec.optim.in_backward import in_backward_optimizer_filter
from jagrec.serving.tabular_model import TabularModel
from jagrec.support.errors import InputError
from jagrec.tables.offload.sparse import held_values
from jagrec.tables.offload.store import COUNTERS
from jagrec.training import recipe
from jagrec.training.config import TrainConfig
from jagrec.training.dataset import Dataset
from jagrec.training.initial import start_additive
from jagrec.training.planning import plan_for
from jagrec.training.progress import Progress, Record
from jagrec.training.scaling import LossScaler

_VALIDATIONS_PER_EPOCH = 4
_FEWEST_STEPS_BETWEEN_VALIDATIONS = 10
_FEWEST_STEPS_FOR_EARLY_VALIDATION = 300
_AVERAGED_STEPS = 50
_LEAST_LOSS_SCALE = 2.0**-10


class Trainer:
    """Each step depends only on the settings, the data and the state, so a resumed run is exact.

    Every method is collective.

    `model` is what gets validated and saved. It shares the tables of the network in training, and
    its MLPs are a running average of that network's, which takes out the noise of the last steps.
    """

    def __init__(self, config: TrainConfig, dataset: Dataset, ranks: Communicator) -> None:
        assert config.batch_size is not None, "the config must be resolved"
        self.config, self.dataset, self.ranks, self.progress = config, dataset, ranks, Progress()
        self.batch_size = config.batch_size
        self.steps_per_epoch = math.ceil(dataset.prepared.rows("train") / self.batch_size)
        self.last_step = config.epochs * self.steps_per_epoch
        self._batches: Iterator[Batch] | None = None

        torch.manual_seed(config.seed)
        device, features = device_for(config.device), dataset.prepared.features
        if config.refit:
            features = features_for_refit(features, dataset.prepared.parts["valid"])
        if config.id_map in LEARNED_MAPS and not features.keeps_ids:
            raise InputError(f"the data has no column of ids for --id-map {config.id_map} to map.")
        shape = recipe.architecture_of(config, features.keeps_ids)
        declared = FusedEmbeddingBagCollection(
            shape.tables(features, start_small=config.start == "additive"),
            *recipe.table_optimizer(config),
            device="meta",
        )
        network = shape.network(shape.managed(declared), features.dense.width, device)
        if config.start == "additive":
            start_additive(network, dataset.prepared)
        self.plan = plan_for(config, network, ranks, device)
        self._network = DistributedModelParallel(
            network,
            device=device,
            plan=self.plan,
            timeout=config.timeout,
            offload_dir=config.offload_dir,
        )
        self.tables: Any = network.sparse_arch.embedding_bag_collection
        averaged = shape.network(self.tables, features.dense.width, device)
        self._dense, self._averages = _dense(network), _dense(averaged)
        averaged.load_state_dict(self._dense, strict=False)
        self.model = TabularModel(shape, features, averaged, dataset.is_generated)
        layers = {name: part for name, part in averaged.named_children() if name != "sparse_arch"}
        self._saved = nn.ModuleDict({"network": self._network, "averaged": nn.ModuleDict(layers)})
        self._optimizer = recipe.dense_optimizer(config, self._dense.values())
        self.precision = set_precision(network, config.precision, device)
        self.scaler = None
        if config.precision == "fp16":
            self.scaler = LossScaler(self._optimizer, network.sparse_arch, ranks)
        if config.compile:
            recipe.compile_network(network, config, ranks.size)
        stepper: Any = self.scaler or self._optimizer
        self._pipeline = TrainPipelineSparseDist(
            self._network, stepper, device, custom_model_fwd=self._forward
        )

    def resume(self, folder: Path) -> None:
        self.progress = self.load(folder)
        if self.scaler:
            vars(self.scaler).update(self.progress.loss_scaling or {})

    def kept(self) -> Record | None:
        """The validation whose model the run ends with."""
        return self.progress.reaching(self.config.target_auc) or self.progress.best()

    def samples_seen(self) -> int:
        epochs, steps = divmod(self.progress.step, self.steps_per_epoch)
        return epochs * self.dataset.prepared.rows("train") + steps * self.batch_size

    def stop_reason(self) -> str | None:
        if self.progress.reaching(self.config.target_auc):
            return "the target AUC was reached"
        if self._has_stalled():
            return "the validation loss stopped improving"
        return "all epochs are done" if self.progress.step >= self.last_step else None

    def should_freeze(self) -> bool:
        is_first_time = self.progress.tables_alone_after is None
        can_go_on = self.model.features.id_columns and self.progress.step < self.last_step
        is_there = self.progress.reaching(self.config.target_auc)
        return bool(is_first_time and can_go_on and not is_there and self._has_stalled())

    def freeze_at(self, best: Path) -> None:
        """Go back to this checkpoint, and from there train the tables alone.

        In a second epoch a row's vector has seen that row's label, and the MLPs learn to trust it
        far too much. The tables by themselves can go on learning for several epochs.
        """
        self.load(best)
        self._adopt_averages()
        self.progress.tables_alone_after = self.progress.step

    def train_step(self) -> None:
        started, progress = time.perf_counter(), self.progress
        is_warm = self._batches is not None  # A process's first step loads or compiles the kernels.
        rows = self.dataset.prepared.parts["train"]
        self._batches = self._batches or self._my_batches(rows, progress.step)
        share = recipe.rate_share(self.config, progress.step)
        self._set_rates(share, is_frozen=progress.tables_alone_after is not None)
        loss_sum, weight_sum, samples = self._learn(self._batches, progress.step + 1)
        progress.loss_scaling = self.scaler.state() if self.scaler else None
        progress.step += 1
        progress.loss_sum += loss_sum * self.model.task.loss_unit
        progress.weight_sum += weight_sum
        if is_warm:
            progress.timed_samples += samples
            progress.seconds += time.perf_counter() - started
            progress.data_wait_seconds += self._pipeline._last_wait_seconds

    def refit(self, kept_step: int) -> Iterator[None]:
        """Let the kept model, which has to be loaded, learn the held-out rows. Yields at each step.

        No rows are left to check it on. So it takes one pass, since more would overfit, with the
        MLPs frozen if there are tables to learn, and at the mean rate of the steps before.
        """
        rows = rows_for_refit(self.dataset.prepared.parts["valid"])
        steps = range(0, kept_step, math.ceil(kept_step / 100))
        share = statistics.fmean(recipe.rate_share(self.config, step) for step in steps)
        self._set_rates(share, is_frozen=bool(self.model.features.id_columns))
        self._adopt_averages()
        batches = self._my_batches(rows, 0)
        for step in range(1, math.ceil(len(rows["labels"]) / self.batch_size) + 1):
            self._learn(batches, kept_step + step)
            yield
        self._check_finite()

    def validation_is_due(self) -> bool:
        """At even intervals, one of which ends each epoch.

        Nothing overfits before the first has ended. With little data, a validation until then
        could only stop the run by chance.
        """
        steps, step = self.steps_per_epoch, self.progress.step
        if self.config.eval_every:
            return step % self.config.eval_every == 0 or step == self.last_step
        count = min(max(steps // _FEWEST_STEPS_BETWEEN_VALIDATIONS, 1), _VALIDATIONS_PER_EPOCH)
        if step < steps < _FEWEST_STEPS_FOR_EARLY_VALIDATION:
            return False
        return step * count // steps > (step - 1) * count // steps

    def measure(self) -> Metrics:
        metrics = self.model.task.new_metrics()
        try:
            self.tables.eval()  # So that id maps learn nothing of the validation rows.
            self.model.measure(self.dataset.prepared.parts["valid"], metrics)
        except FloatingPointError as error:
            raise self.divergence(str(error)) from None
        finally:
            self.tables.train()
        return metrics

    def id_counters(self) -> dict[str, dict[str, float]]:
        return self.tables.id_maps.counters() if self.model.architecture.id_map else {}

    def cache_counters(self) -> dict[str, float]:
        """Of all tables and ranks, since this process started."""
        found = [
            t for rank in self.ranks.gather(self.tables.cache_counters()) for t in rank.values()
        ]
        return {name: sum(table[name] for table in found) for name in COUNTERS if found}

    def validate(self) -> Record:
        progress, measured = self.progress, self.measure().compute()
        record = {
            "step": progress.step,
            "epoch": progress.step / self.steps_per_epoch,
            "samples": self.samples_seen(),
            "train_loss": ratio(progress.loss_sum, progress.weight_sum),
            "valid_loss": measured[self.model.task.loss_name],
            **measured,
            "timed_samples": progress.timed_samples,
            "seconds": progress.seconds,
            "data_wait_seconds": progress.data_wait_seconds,
            **({"id_maps": counters} if (counters := self.id_counters()) else {}),
        }
        self.progress = progress.after(record)
        return record

    def save(self, folder: Path, metadata: Mapping[str, Any]) -> None:
        self._check_finite()
        metadata = {**metadata, "progress": asdict(self.progress)}
        checkpoints.save(folder, self._saved, self._optimizer, metadata)

    def load(self, folder: Path, dry_run: bool = False) -> Progress:
        return Progress(
            **checkpoints.load(folder, self._saved, self._optimizer, dry_run)["progress"]
        )

    def divergence(self, symptom: str) -> InputError:
        return InputError(
            f"training diverged: {symptom} after step {self.progress.step}. Nothing more was "
            f"updated or saved. Start again with --overwrite, and lower rates than lr "
            f"{self.config.lr} and table_lr {self.config.table_lr}; --lr sets both."
            + " Or use --precision bf16, which has float32's range."
            * bool(self.scaler)
        )

    def _learn(self, batches: Iterator[Batch], step: int) -> tuple[float, float, int]:
        """One update, of the averages too. Returns what `_forward` has summed."""
        with self.precision.in_force(), recipe.explaining_compiler(self.config):
            sums = self._pipeline.progress(batches)
        if self.scaler and self.scaler.scale < _LEAST_LOSS_SCALE:
            raise self.divergence("gradients overflow float16 at any loss scale")
        # Early on the window is shorter, so that the initial weights fade out quickly.
        share = 1 / min(1 + step / 10, _AVERAGED_STEPS)
        get_ema_multi_avg_fn(1 - share)([*self._averages.values()], [*self._dense.values()], step)
        return sums

    @torch.no_grad()
    def _adopt_averages(self) -> None:
        for name, average in self._averages.items():
            self._dense[name].copy_(average)

    def _check_finite(self) -> None:
        optimizers = (self._optimizer, self._network.fused_optimizer)
        state = [t for o in optimizers for slots in o.state.values() for t in slots.values()]
        held = (part for t in (*self._saved.parameters(), *state) for part in held_values(t))
        if not self.ranks.meet("saving", [all(part.sum().isfinite() for part in held)]).all():
            raise self.divergence("a weight or its optimizer state is not finite")

    def _set_rates(self, share: float, is_frozen: bool) -> None:
        config = self.config
        self._optimizer.param_groups[0]["lr"] = 0.0 if is_frozen else config.lr * share
        for optimizer in self.tables.engine.store.optimizers:
            optimizer.options["lr"] = (config.table_lr or 0) * share

    def _has_stalled(self) -> bool:
        progress, best = self.progress, self.progress.best()
        since = max(best["step"] if best else 0, progress.tables_alone_after or 0)
        return 0 < (self.config.patience or 0) <= sum(r["step"] > since for r in progress.history)

    def _forward(self, batch: Batch) -> tuple[Tensor, tuple[float, float, int]]:
        """Gradients are averaged over ranks, so this loss makes every sample count the same."""
        outputs = self._network(batch.dense_features, batch.sparse_features).squeeze(-1)
        losses, weight = self.model.task.losses(outputs, batch.labels), float(len(outputs))
        if batch.weights is not None:
            weights = batch.weights / self.model.features.weight_mean
            losses, weight = losses * weights, weights.sum().item()
        loss = losses.sum()
        mine = [loss.item(), weight, len(outputs)]
        loss_sum, weight_sum, samples = self.ranks.floats("a step", mine).sum(0).tolist()
        if not math.isfinite(loss_sum):
            raise self.divergence(f"the loss is {loss_sum}")
        scale = self.scaler.scale if self.scaler else 1
        return loss * (scale * self.ranks.size / samples), (loss_sum, weight_sum, int(samples))

    def _my_batches(self, arrays: Arrays, first_step: int) -> Iterator[Batch]:
        """This rank's share of each global batch, which does not depend on the number of ranks."""
        count, seed = len(arrays["labels"]), self.config.seed
        place = self.ranks.rank, self.ranks.size
        first_epoch, skipped = divmod(first_step, math.ceil(count / self.batch_size))
        for epoch in itertools.count(first_epoch):
            for rows in order.batches_of(count, self.batch_size, seed, epoch, skipped):
                yield self.model.batcher.batch(arrays, order.share_of(rows, *place))
            skipped = 0


def _dense(network: nn.Module) -> dict[str, Tensor]:
    return dict(in_backward_optimizer_filter(network.named_parameters()))

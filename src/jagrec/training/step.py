"""A task's model in training: its sharding, its optimizers, one update, and their checkpoint."""

import math
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from jagrec.checkpoint import full as checkpoints
from jagrec.comm.communicator import Communicator
from jagrec.comm.devices import device_for
from jagrec.distributed.model_parallel import DistributedModelParallel
from jagrec.distributed.pipelines import TrainPipelineBase, TrainPipelineSparseDist
from jagrec.modules.fused import Fused
from jagrec.modules.precision import HasProducts, set_precision
from jagrec.support.devices import fetch
from jagrec.support.errors import InputError
from jagrec.tables.offload.sparse import held_values
from jagrec.tasks.task import Task
from jagrec.training import compiling, optimizers
from jagrec.training.averaging import AveragedModel
from jagrec.training.batch_norm import make_batch_norms_global
from jagrec.training.config import TrainConfig
from jagrec.training.loss_scaling import LossScaler
from jagrec.training.planning import plan_for

_LEAST_LOSS_SCALE = 2.0**-10
_MOST_SAMPLES_INLINE = 1024
_ONE_LOSS_EACH = "Return one loss for each sample, as with reduction='none'."


class StepSums(NamedTuple):
    """Over the samples of all ranks."""

    loss: float
    weight: float
    samples: int


class Diverged(InputError):
    def __init__(self, symptom: str, step: int, config: TrainConfig) -> None:
        message = (
            f"training diverged: {symptom} after step {step}. Nothing more was updated or saved. "
            f"Start again with --overwrite, and lower rates than lr {config.lr} and table_lr "
            f"{config.table_lr}; --lr sets both."
        )
        if config.precision == "fp16":
            message += " Or use --precision bf16, which has float32's range."
        super().__init__(message)


class TrainStep:
    """Every method is collective. The config has to be resolved."""

    def __init__(self, task: Task, config: TrainConfig, comm: Communicator) -> None:
        self._task, self._config, self._comm, self._step = task, config, comm, 0
        self.device = device = device_for(config.device)
        torch.manual_seed(config.seed)
        with comm.fail_together("building the model"):
            module = _built(task, config)
            optimizers.apply_table_optimizer(module, config)
            make_batch_norms_global(module, comm)
        self.model = DistributedModelParallel(
            module,
            device=device,
            plan=plan_for(config, module, comm, device),
            timeout=config.timeout,
            offload_dir=config.offload_dir,
        )
        module = self.model.module
        self.averaged = AveragedModel(module)
        self.optimizer = optimizers.dense_optimizer(config, self.averaged.live)
        self._table_rates = [group["lr"] for group in self.model.fused_optimizer.param_groups]
        self._saved = nn.ModuleDict({"network": self.model, "averaged": self.averaged.dense_part})
        self.precision = set_precision(module, config.precision, device)
        self.scaler = (
            LossScaler(self.optimizer, module, comm) if config.precision == "fp16" else None
        )
        if config.compile:
            compiling.compile_model(module, config, comm.size)
        self._stepper = cast(torch.optim.Optimizer, self.scaler or self.optimizer)
        self._pipeline = None
        if self._gains_from_a_pipeline():
            kind = TrainPipelineSparseDist if task.has_sparse_batches else TrainPipelineBase
            self._pipeline = kind(self.model, self._stepper, device, custom_model_fwd=self._forward)
        self.dense_rate = config.lr
        self._rates: tuple[float, bool] | None = None
        self.last_wait_seconds = 0.0  # For the last step's batch.

    def set_rates(self, share: float, tables_alone: bool) -> None:
        """Set each optimizer to this share of its full rate."""
        if self._rates == (share, tables_alone):
            return
        self._rates = share, tables_alone
        self.optimizer.param_groups[0]["lr"] = 0.0 if tables_alone else self.dense_rate * share
        groups = self.model.fused_optimizer.param_groups
        for group, rate in zip(groups, self._table_rates, strict=True):
            group["lr"] = rate * share

    def learn(self, batches: Iterator[Any], steps_done: int, samples: int) -> StepSums:
        """Take one step on the next batch, which has this many samples over all ranks."""
        self._step, self._samples = steps_done, samples
        self._seed_step()
        with self.precision.in_force(), compiling.explaining_compiler(self._config):
            sums = self._progress(batches)
        if self.scaler and self.scaler.scale < _LEAST_LOSS_SCALE:
            raise Diverged("gradients overflow float16 at any scale", steps_done, self._config)
        self._step += 1
        self.averaged.update(self._step)
        return sums

    def check_finite(self) -> None:
        both = self.optimizer, self.model.fused_optimizer
        state = [t for one in both for slots in one.state.values() for t in slots.values()]
        held = (part for t in (*self._saved.parameters(), *state) for part in held_values(t))
        if not self._comm.sync("saving", [all(part.sum().isfinite() for part in held)]).all():
            raise Diverged(
                "a weight or its optimizer state is not finite", self._step, self._config
            )

    def save(self, folder: Path, metadata: Mapping[str, Any]) -> None:
        self.check_finite()
        checkpoints.save(folder, self._saved, self.optimizer, metadata)

    def load(self, folder: Path, dry_run: bool = False) -> dict[str, Any]:
        """Load a checkpoint, or with `dry_run` only check it. Returns its metadata."""
        self._rates = None  # It has rates too.
        return checkpoints.load(folder, self._saved, self.optimizer, dry_run)

    def save_optimizers(self, folder: Path) -> None:
        checkpoints.save(folder, self._saved, self.optimizer, {}, with_weights=False)

    def load_optimizers(self, folder: Path, resized: Iterable[str]) -> None:
        """Load the state that a checkpoint has. `resized` are names in the model's state_dict."""
        names = {f"network.{name}" for name in resized}
        checkpoints.load_optimizer_state(folder, self._saved, self.optimizer, names)

    def _gains_from_a_pipeline(self) -> bool:
        """Sharing the GIL with a loader's thread costs more than making a small batch does."""
        is_small = (self._config.batch_size or 0) <= _MOST_SAMPLES_INLINE
        fused = [part for part in self.model.modules() if isinstance(part, Fused)]
        is_local = self._comm.size == 1 and self.device.type == "cpu"
        waits = not is_local or any(part.engine.gains_from_prefetching() for part in fused)
        return waits or not (is_small and self._task.has_quick_batches)

    def _progress(self, batches: Iterator[Any]) -> StepSums:
        if self._pipeline is not None:
            sums = self._pipeline.progress(batches)
            self.last_wait_seconds = self._pipeline.last_wait_seconds
            return sums
        started = time.perf_counter()
        batch = next(batches)
        self.last_wait_seconds = time.perf_counter() - started
        self._stepper.zero_grad()
        loss, sums = self._forward(batch)
        loss.backward()
        self._stepper.step()
        return sums

    def _seed_step(self) -> None:
        """Dropout's masks follow from the seed, step and rank, so resuming needs no saved state."""
        rank = 0 if self._task.shares_random_numbers else self._comm.rank
        seed = zlib.crc32(f"{self._config.seed} {self._step} {rank}".encode())
        torch.default_generator.manual_seed(seed)  # A tenth of the time of torch.manual_seed.
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def _forward(self, batch: Any) -> tuple[Tensor, StepSums]:
        losses, weights = self._task.loss(self.model.module, batch), self._task.weights(batch)
        if losses.dim() != 1:
            raise InputError(
                f"the task's loss is a tensor of {list(losses.shape)}. {_ONE_LOSS_EACH}"
            )
        if weights is not None and weights.shape != losses.shape:
            raise InputError(f"the task's weights are {list(weights.shape)}, and must be [batch].")
        loss = (losses if weights is None else losses * weights).sum()
        sums = fetch(loss, *([] if weights is None else [weights.sum()]))  # A GPU's only wait.
        mine = [sums[0].item(), sums[1].item() if sums[1:] else len(losses), len(losses)]
        loss_sum, weight, samples = self._comm.sum_floats("a step", mine)
        if samples != self._samples:
            found = f"the task gave {samples:.0f} losses for {self._samples} samples."
            raise InputError(f"{found} {_ONE_LOSS_EACH} Make it 0 for a sample to leave out.")
        if not math.isfinite(loss_sum):
            raise Diverged(f"the loss is {loss_sum}", self._step, self._config)
        # Gradients are averaged over the ranks, so with this factor every sample counts the same.
        factor = (self.scaler.scale if self.scaler else 1) * self._comm.size / samples
        return loss * factor, StepSums(loss_sum, weight, int(samples))


def _built(task: Task, config: TrainConfig) -> nn.Module:
    try:
        module = task.build_model(config)
    except RuntimeError as error:
        # PyTorch has no class for an allocation that fails on the CPU.
        if "allocate" not in str(error) and "size calculation overflowed" not in str(error):
            raise
        raise InputError("the model does not fit in memory. Choose smaller layers.") from None
    has_products = any(isinstance(part, HasProducts) for part in module.modules())
    if config.precision != "fp32" and not has_products:
        raise InputError(
            f"--precision {config.precision} is for jagrec's MLPs and cross layers, and the model "
            "has none. Use jagrec.MLP, or torch.autocast in the model's forward."
        )
    return module if module.training else module.train()

"""The training loop, for any task and any number of ranks."""

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jagrec.comm.communicator import Communicator
from jagrec.serving.model_folder import save_model
from jagrec.support import files
from jagrec.support.errors import InputError
from jagrec.tasks.interfaces import BuiltInTask
from jagrec.tasks.task import Results, Task
from jagrec.training import continuation, results, tensorboard
from jagrec.training.config import TrainConfig
from jagrec.training.display import Display
from jagrec.training.optimizers import rate_share
from jagrec.training.progress import Progress, Record
from jagrec.training.report import render_report
from jagrec.training.resuming import Checkpoints
from jagrec.training.run import Run, run_in
from jagrec.training.run_folder import RunFolder
from jagrec.training.sampling import Sampler
from jagrec.training.schedule import Schedule
from jagrec.training.signals import Interrupted, deferring_signals
from jagrec.training.step import Diverged, TrainStep

_DIFFER_BY_HOST = ("data", "valid", "from_run", "device", "nproc", "sharding", "offload_dir")


class Trainer:
    """Trains a `Task`'s model, validates it as it goes, and keeps the best.

    In a job of several ranks, as under torchrun, every rank makes one and calls `fit`. The tables
    are then sharded, and the result is that of one process. Each step depends only on the settings,
    the data and the checkpointed state, so a resumed run equals an unbroken one.

    Args:
        task: What to train.
        config: The settings. By default, `TrainConfig()`.
        comm: For jagrec's launchers. By default, the ranks of the default process group, if any.

    Example:
        ```py
        trainer = jagrec.Trainer(MyTask(), jagrec.TrainConfig(epochs=3))
        metrics = trainer.fit("run").metrics
        ```
    """

    def __init__(
        self, task: Task, config: TrainConfig | None = None, comm: Communicator | None = None
    ) -> None:
        config, samples = config or TrainConfig(), task.num_samples("train")
        config.check_consistent()
        if not samples or not task.num_samples("valid"):
            raise InputError("the task needs samples in both 'train' and 'valid'.")
        if type(task).predict is not Task.predict and type(task).metrics is Task.metrics:
            raise InputError("the task overrides predict, so it has to override metrics too.")
        config = config.with_defaults(task.defaults(asdict(config)))
        self.task, self.config, self.progress = task, config.resolved(samples), Progress()
        self.config.check_model()
        self._comm = comm or Communicator(timeout=config.timeout)
        shared = {k: v for k, v in asdict(self.config).items() if k not in _DIFFER_BY_HOST}
        self._comm.check_equal({**shared, "the content of the data": task.fingerprint()})
        self._schedule = Schedule(self.config, samples, self.config.batch_size or 1)
        with torch.random.fork_rng(devices=[]):
            self._step = TrainStep(task, self.config, self._comm)
        self._sampler = Sampler(
            task, self._comm, self._step.device, self._schedule.batch_size, config.seed
        )
        self._display = Display(task, self._schedule, is_silent=self._comm.rank > 0)
        self._batches: Iterator[Any] | None = None
        # If each table has one row, freezing the dense layers would leave nothing to learn.
        has_tables = any(table.num_embeddings > 1 for table in results.tables_of(self.model))
        self._may_freeze = has_tables and task.trains_tables_alone

    @property
    def model(self) -> nn.Module:
        """The model that is validated: after `fit`, the kept one, in eval mode."""
        return self._step.averaged.module

    def fit(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        launchers: Collection[str] = (),
    ) -> Run:
        """Train until the validation loss stops improving, or the epochs are done.

        Args:
            out: The RUN folder. By default a temporary one, which goes with the returned `Run`.
            resume: Continue from the newest checkpoint in `out`.
            overwrite: Replace the run in `out`, once this one has finished.
            launchers: For jagrec's launchers: names by which they know the run after a restart.

        Raises:
            KeyboardInterrupt: On Ctrl-C or SIGTERM, once the step is done and saved.
            ValueError: The folder cannot be used, or training has diverged.
        """
        if self.progress.step:
            raise RuntimeError("this Trainer has trained already. Make another, with resume=True.")

        def fit_in(path: Path) -> Run:
            folder = RunFolder(path)
            with (
                self._claimed(folder, resume, overwrite, launchers),
                torch.random.fork_rng(devices=[]),
            ):
                checkpoints = self._start(folder, resume)
                with deferring_signals(self._comm) as stop_signal:
                    self._train(folder, checkpoints, stop_signal)
                    return self._finish(folder, checkpoints, stop_signal)

        return run_in(out, fit_in, self._comm, resume)

    def train_step(self) -> None:
        """Learn the next batch. `fit` calls it, and a subclass can add to it."""
        started, progress = time.perf_counter(), self.progress
        is_warm = self._batches is not None  # A process's first step loads or compiles the kernels.
        self._batches = self._batches or self._sampler.training_batches(progress.step)
        share = rate_share(self.config, progress.step)
        self._step.set_rates(share, tables_alone=progress.tables_alone_after is not None)
        before, after = map(self._schedule.samples_after, (progress.step, progress.step + 1))
        sums = self._step.learn(self._batches, progress.step, after - before)
        progress.loss_scaling = self._step.scaler.state() if self._step.scaler else None
        progress.step += 1
        progress.loss_sum += sums.loss * self.task.loss_unit
        progress.weight_sum += sums.weight
        if is_warm:
            progress.timed_samples += sums.samples
            progress.seconds += time.perf_counter() - started
            progress.data_wait_seconds += self._step.last_wait_seconds

    def evaluate(self) -> Results:
        """Return the task's metrics of `model` on the validation samples."""
        self._step.averaged.update_buffers(self._sampler.run_on_training_samples)
        try:
            with self._step.averaged.evaluating():
                self.task.start_validation(self.model)
                metrics = results.measure(self.task, self._sampler.predictions(self.model))
        except FloatingPointError as error:
            raise Diverged(str(error), self.progress.step, self.config) from None
        return self._comm.all_gather_object(metrics)[0]  # Unlike processors may round differently.

    @contextlib.contextmanager
    def _claimed(
        self, folder: RunFolder, resume: bool, overwrite: bool, launchers: Collection[str]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as claim:
            with self._comm.fail_together("claiming the RUN folder"):
                if self.config.tensorboard:
                    tensorboard.check_installed()
                if self._comm.rank == 0:
                    folder.check_usable(resume, overwrite)
                    settings = self.config.to_yaml()
                    claim.enter_context(folder.claimed(resume, overwrite, launchers, settings))
            folder.is_replacing = self._comm.all_gather_object(folder.is_replacing)[0]
            yield

    def _start(self, folder: RunFolder, resume: bool) -> Checkpoints:
        fingerprint = self.task.fingerprint()
        checkpoints = Checkpoints(folder, self._step, self._schedule, self._comm, fingerprint)
        self._display.introduce(results.tables_of(self.model), self._comm.size)
        if resume:
            self.progress = checkpoints.resume() or self.progress
            self._display.resumed(folder.path, self.progress)
        self._on_rank_0(lambda: files.write_text(folder.config, self.config.to_yaml()))
        return checkpoints

    def _train(
        self, folder: RunFolder, checkpoints: Checkpoints, stop_signal: Callable[[], int]
    ) -> None:
        progress, schedule = self.progress, self._schedule
        started = time.perf_counter() - progress.elapsed_seconds
        logs = folder.tensorboard if self.config.tensorboard and self._comm.rank == 0 else None
        with self._display.training(), tensorboard.logging_to(logs, progress.history) as log:
            while schedule.stop_reason(progress) is None:
                self.train_step()
                self._display.advance(progress.step)
                is_due = progress.step % self.config.checkpoint_every == 0
                if schedule.validation_is_due(progress.step):
                    record = self._validate(folder)
                    log(record)
                    is_due |= record is progress.best()
                    if self._may_freeze and schedule.should_freeze(progress):
                        self._freeze_dense_layers(checkpoints)
                progress.elapsed_seconds = time.perf_counter() - started
                signal_number = stop_signal()  # Once: one during the save is for the next step.
                if is_due or signal_number or schedule.stop_reason(progress):
                    checkpoints.save(progress)
                if signal_number:
                    raise Interrupted(signal_number, progress.step)

    def _validate(self, folder: RunFolder) -> Record:
        step, metrics = self.progress.step, self.evaluate()
        self._step.averaged.check_both(self.task.check_model)
        if self.config.target_auc and "auc" not in metrics:
            raise InputError(f"target_auc needs the metric 'auc', and there are {list(metrics)}.")
        found = {
            "epoch": self._schedule.epochs_after(step),
            "samples": self._schedule.samples_after(step),
            "valid_loss": metrics[self.task.loss_metric],
            **metrics,
        }
        if counters := results.id_map_counters(self.model):
            found["id_maps"] = counters
        record = self.progress.add_validation(found)
        self._display.validated(record, is_best=record is self.progress.best())
        if counters:
            self._on_rank_0(lambda: results.write_id_log(self.progress.history, folder.id_log))
        return record

    def _freeze_dense_layers(self, checkpoints: Checkpoints) -> None:
        best = self.progress.best()
        assert best is not None
        checkpoints.load(best["step"])
        self._step.averaged.copy_to_model()
        self.progress.tables_alone_after = self.progress.step
        self._display.say(f"Going back to epoch {best['epoch']:.2f}, to train the tables alone.")

    def _finish(
        self, folder: RunFolder, checkpoints: Checkpoints, stop_signal: Callable[[], int]
    ) -> Run:
        kept = self._schedule.kept(self.progress)
        assert kept is not None, "every run ends with a validation"
        checkpoints.load(kept["step"])
        measured = self.evaluate()
        with self._step.averaged.evaluating():
            self.task.review(self.model)
        self._check_kept()
        metrics = results.collect(
            self.task, measured, self._schedule, self.progress, self._step, self._comm
        )
        if self.config.refit:
            self._refit(kept["step"], stop_signal)
        save_model(folder.model, self.model, *self.task.to_stored(self.model.eval()))
        self._save_continuation(folder)
        summary = results.summarise(self.task, metrics)

        def write_results() -> None:
            report = render_report(self.task, self.config, self._step.model, metrics, summary)
            files.write_text(folder.report, report)
            # Last, so that a folder with metrics.json is a finished run.
            files.write_text(folder.metrics, files.to_json(metrics) + "\n")
            folder.finish()

        self._on_rank_0(write_results)
        return Run(folder.path, metrics, summary)

    def _check_kept(self) -> None:
        """Raise if the model that was just measured must not be published."""

    def _save_continuation(self, folder: RunFolder) -> None:
        if isinstance(self.task, BuiltInTask):
            self._step.save_optimizers(folder.continuation / continuation.OPTIMIZERS)
            state = self.task.state()
            self._on_rank_0(lambda: continuation.save_state(folder, state))

    def _refit(self, kept_step: int, stop_signal: Callable[[], int]) -> None:
        """Let the kept model learn the validation samples, at the mean rate of the steps before."""
        count, passes = self.task.start_refit(self._schedule.epochs_after(kept_step))
        self._display.say("Learning the held-out rows too.")
        earlier = range(0, kept_step, math.ceil(kept_step / 100))
        share = statistics.fmean(rate_share(self.config, step) for step in earlier)
        self._step.set_rates(share, tables_alone=self._may_freeze)
        self._step.averaged.copy_to_model()
        batches, size = self._sampler.refit_batches(count), self._schedule.batch_size
        for step, first in enumerate([*range(0, count, size)] * passes, kept_step):
            self._step.learn(batches, step, min(size, count - first))
            if signal_number := stop_signal():
                raise Interrupted(signal_number, self.progress.step)
        self._step.check_finite()
        self._step.averaged.update_buffers(self._sampler.run_on_training_samples)

    def _on_rank_0(self, write: Callable[[], object]) -> None:
        with self._comm.fail_together("writing the run's files"):
            if self._comm.rank == 0:
                write()

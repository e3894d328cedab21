"""One run, from its settings to a finished RUN folder."""

import contextlib
import shlex
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jagrec.checkpoint import folder as checkpoint_folders
from jagrec.comm.communicator import Communicator
from jagrec.launch import job
from jagrec.serving.outputs import write_records
from jagrec.support import files
from jagrec.support.errors import InputError
from jagrec.support.progress import showing_progress
from jagrec.training import tensorboard
from jagrec.training.config import TrainConfig
from jagrec.training.dataset import load_dataset, load_for_format_1
from jagrec.training.display import Display
from jagrec.training.report import render_report
from jagrec.training.resolve_config import MAY_CHANGE, resolve_config
from jagrec.training.run_folder import RunFolder
from jagrec.training.trainer import Trainer


class Interrupted(Exception):
    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def train(
    out: Path, config_file: Path | None, flags: Mapping[str, Any], resume: bool, overwrite: bool
) -> dict[str, Any]:
    """Train and evaluate, as one rank of a job or alone. Returns what metrics.json holds."""
    folder = RunFolder(out)
    config = resolve_config(folder, config_file, flags, resume)
    with job.joined(config, flags) as ranks, contextlib.ExitStack() as claim:
        launchers, is_restart = job.launchers(ranks)
        if ranks.gather(is_restart and folder.was_started_by(launchers))[0]:
            resume, overwrite = True, False
            config = resolve_config(folder, config_file, flags, resume)
        with ranks.together("checking the RUN folder"):
            if ranks.rank == 0:
                folder.check_usable(resume, overwrite)
                if config.tensorboard:
                    tensorboard.check_installed()
        display = Display(is_silent=ranks.rank > 0)
        trainer = _build(replace(config, nproc=job.local_size()), ranks, display, folder, resume)

        with ranks.together("claiming the RUN folder"):
            if ranks.rank == 0:
                settings = trainer.config.to_yaml()
                claim.enter_context(folder.claimed(resume, overwrite, launchers, settings))
        folder.is_replacing = ranks.gather(folder.is_replacing)[0]
        display.introduce(trainer)
        if resume:
            display.say(_restore(trainer, folder))
        with ranks.together("writing the settings"):
            if ranks.rank == 0:
                files.write_text(folder.config, trainer.config.to_yaml())
        with _noting_signals() as signals:
            _fit(trainer, folder, display, signals)
            return _finish(trainer, folder, display, signals)


def _build(
    config: TrainConfig, ranks: Communicator, display: Display, folder: RunFolder, resume: bool
) -> Trainer:
    waiting = showing_progress(
        "Reading the data" if config.data else "Generating a click log", ranks.rank > 0
    )
    with ranks.together("reading the data"), waiting as report:
        if resume and config.id_rules == 1 and (steps := folder.steps()):
            with folder.reading(steps[-1]) as newest:
                fingerprint = checkpoint_folders.read_metadata(newest).get("data_fingerprint")
            dataset = load_for_format_1(config, report, fingerprint)
        else:
            dataset = load_dataset(config, report)
    config = dataset.settled(config)
    may_differ = ("data", "valid", "device", "nproc", "sharding", "offload_dir")
    shared = {name: value for name, value in asdict(config).items() if name not in may_differ}
    ranks.agree({**shared, "the content of the data": dataset.prepared.fingerprint})
    try:
        return Trainer(config, dataset, ranks)
    except RuntimeError as error:
        if "allocate" not in str(error) and "overflow" not in str(error):
            raise
        raise InputError("the model does not fit in memory. Choose smaller layers.") from None


def _restore(trainer: Trainer, folder: RunFolder) -> str:
    steps, has_model = trainer.ranks.gather((folder.steps(), folder.model.exists()))[0]
    if not steps:
        if has_model:
            raise InputError(f"{folder.path} has a model, but no checkpoint to resume from.")
        source = (
            "generated data, since no DATA was given" if trainer.dataset.is_generated else "DATA"
        )
        return f"warning: {folder.path} has no checkpoint, so training starts afresh on {source}."
    with folder.reading(steps[-1]) as newest, trainer.ranks.together("resuming"):
        metadata = checkpoint_folders.read_metadata(newest)
    if metadata.get("data_fingerprint") != trainer.dataset.prepared.fingerprint:
        raise InputError(
            f"the data is not what {folder.path} was trained on, so it cannot be resumed. Give "
            "the same rows, or start a new run."
        )
    for name, before in metadata["settings"].items():
        if name not in MAY_CHANGE and getattr(trainer.config, name) != before:
            raise InputError(f"{folder.config} was edited: its checkpoints have {name} {before}.")
    if steps[-1] > trainer.last_step:
        raise InputError(f"{folder.path} is already past --epochs {trainer.config.epochs}.")
    if metadata["best_step"] not in (None, steps[-1]):
        with folder.reading(metadata["best_step"]) as best:
            trainer.load(best, dry_run=True)  # The end of the run may need it.
    with folder.reading(steps[-1]) as newest:
        trainer.resume(newest)
    target = trainer.config.target_auc
    for record in trainer.progress.history:
        if record["step"] < steps[-1] and (record.get("auc") or 0) >= (target or 2):
            raise InputError(
                f"{folder.path} is past AUC {target}: it had {record['auc']:.4f} after step "
                f"{record['step']:,} and {record['samples']:,} samples. Raise --target-auc."
            )
    if trainer.progress.step == trainer.last_step and trainer.kept() is None:
        raise InputError(f"{folder.path} has no validation within --epochs. Raise it.")
    if reason := trainer.stop_reason():
        is_there = trainer.progress.reaching(target)
        remedy = "--target-auc" if is_there else "--epochs with --patience 0"
        return f"Nothing is left to train: {reason}. To go on, raise {remedy}."
    return f"Resuming after step {steps[-1]:,}."


def _fit(trainer: Trainer, folder: RunFolder, display: Display, signals: list[int]) -> None:
    started = time.perf_counter() - trainer.progress.elapsed_seconds
    with display.training(trainer), tensorboard.logging_to(folder.tensorboard, trainer) as log:
        while trainer.stop_reason() is None:
            trainer.train_step()
            display.advance(trainer)
            step, improved = trainer.progress.step, False
            if trainer.validation_is_due():
                record = trainer.validate()
                improved = record is trainer.progress.best()
                display.validated(trainer, record, improved)
                log(record)
                _log_id_maps(trainer, folder)
                if trainer.should_freeze() and (best := trainer.progress.best()):
                    with folder.reading(best["step"]) as path:
                        trainer.freeze_at(path)
                    display.say(
                        f"Going back to epoch {best['epoch']:.2f}, to train the tables alone."
                    )
            trainer.progress.elapsed_seconds = time.perf_counter() - started
            # Read once: a signal that comes during the save is for the next step.
            stop_signal = _stop_signal(trainer, signals)
            is_due = step % trainer.config.checkpoint_every == 0
            if improved or is_due or stop_signal or trainer.stop_reason():
                _save(trainer, folder)
            if stop_signal:
                raise _interrupted(stop_signal, trainer, folder)


def _stop_signal(trainer: Trainer, signals: list[int]) -> int:
    """The number of a signal that any rank has had, or 0."""
    return int(trainer.ranks.meet("the end of a step", signals[:1] or [0]).max())


def _interrupted(signal_number: int, trainer: Trainer, folder: RunFolder) -> Interrupted:
    return Interrupted(
        signal_number,
        f"Stopped and saved after step {trainer.progress.step:,}. To continue: "
        f"jagrec train --out {shlex.quote(str(folder.path))} --resume",
    )


def _log_id_maps(trainer: Trainer, folder: RunFolder) -> None:
    """Written anew from the history, so that a resumed run repeats no line."""
    lines = [
        {"step": record["step"], "table": table, **counters}
        for record in trainer.progress.history
        for table, counters in record.get("id_maps", {}).items()
    ]
    if lines:
        with trainer.ranks.together("logging the id maps"):
            if trainer.ranks.rank == 0:
                write_records(lines, folder.id_log)


def _save(trainer: Trainer, folder: RunFolder) -> None:
    best = trainer.progress.best()
    metadata = {
        "data_fingerprint": trainer.dataset.prepared.fingerprint,
        "settings": asdict(trainer.config),
        "best_step": best["step"] if best else None,
    }
    trainer.save(folder.checkpoint(trainer.progress.step), metadata)
    with trainer.ranks.together("deleting old checkpoints"):
        if trainer.ranks.rank == 0:
            folder.prune(lambda path: checkpoint_folders.FORMAT.load_metadata(path)["best_step"])


def _finish(
    trainer: Trainer, folder: RunFolder, display: Display, signals: list[int]
) -> dict[str, Any]:
    progress, dataset, ranks = trainer.progress, trainer.dataset, trainer.ranks
    best = trainer.kept()
    assert best is not None, "every run ends with a validation"
    with folder.reading(best["step"]) as path:
        trainer.load(path)
    measured = trainer.measure()
    seconds, timed_samples, waited = (
        sum(record[name] for record in progress.history)
        for name in ("seconds", "timed_samples", "data_wait_seconds")
    )
    metrics = {
        "data": "generated" if dataset.is_generated else trainer.config.data,
        **measured.compute(),
        "best_reachable_auc": dataset.best_reachable_auc,
        "train_rows": dataset.prepared.rows("train"),
        "valid_rows": dataset.prepared.rows("valid"),
        "skipped_rows": dataset.prepared.metadata["skipped_rows"],
        "refit_rows": dataset.prepared.rows("valid") if trainer.config.refit else 0,
        "giveaways": dataset.prepared.metadata.get("giveaways", []),
        "steps": progress.step,
        "epochs": progress.step / trainer.steps_per_epoch,
        "best_step": best["step"],
        "best_epoch": best["epoch"],
        "stop_reason": trainer.stop_reason(),
        "samples_per_second": timed_samples / seconds if seconds else None,
        "data_wait_share": waited / seconds if seconds else None,
        "kernel_backend": trainer.tables.kernel_backend(),
        "ranks": ranks.size,
        "precision": trainer.precision.name,
        "precision_is_emulated": not trainer.precision.is_native,
        **({"loss_scaling": progress.loss_scaling} if progress.loss_scaling else {}),
        **({"target": _target_facts(trainer, seconds)} if trainer.config.target_auc else {}),
        **({"id_maps": counters} if (counters := trainer.id_counters()) else {}),
        **({"caches": caches} if (caches := trainer.cache_counters()) else {}),
        "history": progress.history,
    }
    if trainer.config.refit:
        display.say(f"Learning the {metrics['refit_rows']:,} held-out rows too.")
        for _ in trainer.refit(best["step"]):
            if stop_signal := _stop_signal(trainer, signals):
                raise _interrupted(stop_signal, trainer, folder)
    trainer.model.save(folder.model)
    with ranks.together("writing the report"):
        if ranks.rank == 0:
            report = render_report(trainer, metrics, measured.calibration_curve())
            files.write_text(folder.report, report)
            # Last, so that a folder with metrics.json is a finished run.
            files.write_text(folder.metrics, files.to_json(metrics) + "\n")
            folder.finish()
    return metrics


def _target_facts(trainer: Trainer, training_seconds: float) -> dict[str, Any]:
    """What it took to get there; or else what was spent."""
    progress = trainer.progress
    return {
        "auc": trainer.config.target_auc,
        "reached": progress.reaching(trainer.config.target_auc) is not None,
        "highest_auc": max(
            (r["auc"] for r in progress.history if (r["auc"] or 0) > 0), default=None
        ),
        "samples": trainer.samples_seen(),
        "seconds": progress.elapsed_seconds,
        "training_seconds": training_seconds,
    }


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM for the end of the step. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

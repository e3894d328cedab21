"""One run, from its settings to a finished RUN folder."""

import contextlib
import shlex
import signal
import threading
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jagrec import files
from jagrec.errors import InputError
from jagrec.training.config import TrainConfig, read_settings
from jagrec.training.dataset import load_dataset
from jagrec.training.display import Display
from jagrec.training.report import render_report
from jagrec.training.run_folder import RunFolder
from jagrec.training.trainer import Trainer, usable_device

# These may differ on resuming. The data may have moved, since its content is compared.
_MAY_CHANGE = ("epochs", "patience", "checkpoint_every", "device", "data", "valid")


class Interrupted(Exception):
    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def train(
    out: Path, config_file: Path | None, flags: Mapping[str, Any], resume: bool, overwrite: bool
) -> dict[str, Any]:
    """Train and evaluate. Returns what metrics.json holds."""
    folder, display = RunFolder(out), Display()
    folder.check_usable(resume, overwrite)
    config = _settle_config(folder, config_file, flags, resume)
    usable_device(config.device)
    with display.waiting("Reading the data" if config.data else "Generating a click log"):
        dataset = load_dataset(config)
    try:
        trainer = Trainer(config.resolved(len(dataset.train)), dataset)
    except RuntimeError as error:
        if "allocate" not in str(error) and "overflow" not in str(error):
            raise
        raise InputError("the model does not fit in memory. Choose smaller layers.") from None

    with folder.claimed(resume, overwrite):
        display.introduce(trainer)
        if resume:
            display.say(_restore(trainer, folder))
        files.write_text(folder.config, trainer.config.to_yaml())
        with _noting_signals() as signals:
            _fit(trainer, folder, display, signals)
            return _finish(trainer, folder)


def _settle_config(
    folder: RunFolder, config_file: Path | None, flags: Mapping[str, Any], resume: bool
) -> TrainConfig:
    continues = resume and folder.holds_a_run()
    config = stored = TrainConfig()
    if continues:
        config = stored = stored.updated(read_settings(folder.config), folder.config)
    if config_file is not None:
        config = config.updated(read_settings(config_file), config_file)
    config = config.updated(flags)
    if config.valid and (idle := {"valid_fraction", "split"} & set(flags)):
        flag = "--" + min(idle).replace("_", "-")
        raise InputError(f"--valid names the validation rows, so {flag} has nothing to split.")
    if config.valid and not config.data:
        raise InputError("there are files to validate on, but none to train on. Name DATA too.")
    if both := set(config.valid) & set(config.data):
        raise InputError(f"{min(both)} cannot serve for both training and validation.")
    for name, value in asdict(config).items():
        before = getattr(stored, name)
        if continues and name not in _MAY_CHANGE and value not in (before, None):
            raise InputError(
                f"{folder.path} was started with {name} {before}, and cannot be resumed with "
                f"{value}. Leave that setting out, or start a new run."
            )
    return config


def _restore(trainer: Trainer, folder: RunFolder) -> str:
    steps = folder.steps()
    if not steps:
        if folder.model.exists():
            raise InputError(f"{folder.path} has a model, but no checkpoint to resume from.")
        source = (
            "generated data, since no DATA was given" if trainer.dataset.is_generated else "DATA"
        )
        return f"warning: {folder.path} has no checkpoint, so training starts afresh on {source}."
    facts, tensors = folder.load_checkpoint(steps[-1])
    if facts["data_fingerprint"] != trainer.dataset.fingerprint:
        raise InputError(
            f"the data is not what {folder.path} was trained on, so it cannot be resumed. Give "
            "the same rows, or start a new run."
        )
    for name, before in facts["settings"].items():
        if name not in _MAY_CHANGE and getattr(trainer.config, name) != before:
            raise InputError(f"{folder.config} was edited: its checkpoints have {name} {before}.")
    if steps[-1] > trainer.last_step:
        raise InputError(f"{folder.path} is already past --epochs {trainer.config.epochs}.")
    if facts["best_step"] not in (None, steps[-1]):
        folder.load_checkpoint(facts["best_step"])  # The end of the run may need it.
    trainer.load_state(facts, tensors)
    if reason := trainer.stop_reason():
        return f"Nothing is left to train: {reason}. To go on, raise --epochs with --patience 0."
    return f"Resuming after step {steps[-1]:,}."


def _fit(trainer: Trainer, folder: RunFolder, display: Display, signals: list[int]) -> None:
    with display.training(trainer):
        while trainer.stop_reason() is None:
            trainer.train_step()
            display.advance(trainer)
            step, improved = trainer.progress.step, False
            if trainer.validation_is_due():
                record = trainer.validate()
                improved = record is trainer.progress.best()
                display.validated(trainer, record, improved)
            # Read once: a signal that comes during the save is for the next step.
            stop_signal = signals[0] if signals else None
            is_due = step % trainer.config.checkpoint_every == 0
            if improved or is_due or stop_signal or trainer.stop_reason():
                _save(trainer, folder)
            if stop_signal:
                raise Interrupted(
                    stop_signal,
                    f"Stopped and saved after step {step:,}. To continue: "
                    f"jagrec train --out {shlex.quote(str(folder.path))} --resume",
                )


def _save(trainer: Trainer, folder: RunFolder) -> None:
    facts, tensors = trainer.state()
    if not all(tensor.sum().isfinite() for tensor in tensors.values()):
        raise trainer.divergence("a weight or its optimizer state is not finite")
    facts |= {"data_fingerprint": trainer.dataset.fingerprint, "settings": asdict(trainer.config)}
    best = trainer.progress.best()
    folder.save_checkpoint(trainer.progress.step, best["step"] if best else None, facts, tensors)


def _finish(trainer: Trainer, folder: RunFolder) -> dict[str, Any]:
    progress, dataset = trainer.progress, trainer.dataset
    best = progress.best()
    assert best is not None, "every epoch ends with a validation"
    trainer.load_weights(folder.load_checkpoint(best["step"])[1])
    measured = trainer.measure()
    seconds = sum(record["seconds"] for record in progress.history)
    timed_samples = sum(record["timed_samples"] for record in progress.history)
    metrics = {
        "data": "generated" if dataset.is_generated else trainer.config.data,
        **measured.compute(),
        "best_reachable_auc": dataset.best_reachable_auc,
        "train_rows": len(dataset.train),
        "valid_rows": len(dataset.valid),
        "steps": progress.step,
        "epochs": progress.step / trainer.steps_per_epoch,
        "best_step": best["step"],
        "best_epoch": best["epoch"],
        "stop_reason": trainer.stop_reason(),
        "samples_per_second": timed_samples / seconds if seconds else None,
        "kernel_backend": trainer.tables.kernel_backend(),
        "history": progress.history,
    }
    trainer.model.save(folder.model)
    files.write_text(folder.report, render_report(trainer, metrics, measured.calibration_curve()))
    # Last, so that a folder with metrics.json is a finished run.
    files.write_text(folder.metrics, files.to_json(metrics) + "\n")
    folder.drop_replaced()
    return metrics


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

"""`jagrec.train` and the command behind it: from settings and data to a finished run."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from jagrec.comm.communicator import Communicator
from jagrec.data.config import DataConfig
from jagrec.data.frames import frames_or_files, prepared_frames
from jagrec.data.preparing.prepared import is_prepared
from jagrec.data.reading.readers.frames import is_frame
from jagrec.launch import job, launcher
from jagrec.launch.local import run_on_ranks
from jagrec.launch.updates import prepared_update, previous_of, update_trainer
from jagrec.models.config import is_users_own
from jagrec.models.factories import name_of
from jagrec.models.features import Factory
from jagrec.support.errors import InputError
from jagrec.support.progress import showing_progress
from jagrec.tasks.built_in import task_for
from jagrec.training.config import TrainConfig
from jagrec.training.resolve_config import resolve_config
from jagrec.training.resuming import stored_fingerprint
from jagrec.training.run import Run, run_in
from jagrec.training.run_folder import RunFolder
from jagrec.training.trainer import Trainer
from jagrec.training.updating import UpdateTrainer

_ORIGIN = "jagrec.train()"


@dataclass(frozen=True)
class Request:
    """What a run is asked for. It travels to the ranks."""

    settings: Mapping[str, Any]
    config_file: Path | None = None
    resume: bool = False
    overwrite: bool = False
    origin: str | None = None  # What errors call the settings' source, if that is not flags.
    factory: Factory | None = None
    prepared: Path | None = None  # Frames, which are prepared before the ranks start.
    update: Any = None  # Or for an update, what its task has made of them.
    frame_names: Sequence[str] = ()

    def config(self, folder: RunFolder) -> TrainConfig:
        return resolve_config(folder, self.config_file, self.settings, self.resume, self.origin)


def train(
    data: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    valid: Any = None,
    model: Factory | str | None = None,
    config: TrainConfig | str | os.PathLike[str] | None = None,
    from_run: Run | str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Train a model as `jagrec train` does. The same rows and settings give the same model.

    With `nproc`, it starts that many ranks. Under torchrun or srun, every rank calls it.

    Args:
        data: A file, folder or pattern; pandas, Polars, Arrow or DuckDB data; or a list of those.
            With none, a click log is generated.
        out: The RUN folder. By default a temporary one, which goes with the result.
        valid: Rows to validate on, in any form of `data`. By default, some of `data` are held out.
        model: A built-in model's name, "package.module:factory", or a function that takes a
            `FeatureSpec` and returns an `nn.Module`.
        config: A `TrainConfig`, or a YAML file of settings.
        from_run: A finished run to go on from, with `data` as its new rows. It stays as it is.
        resume: Continue the run in `out`. Frames, and a model of your own, have to be given again.
        overwrite: Replace the run in `out`.
        **settings: Any setting of the command, such as `label="clicked"`. They override `config`.

    Raises:
        ValueError: The data, a setting or the folder cannot be used. The message says why.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, once the step is done and saved.

    Example:
        ```py
        run = jagrec.train(frame, label="clicked", out="run")
        run.metrics["auc"]
        run.predictor.predict(other_frame)
        ```
    """
    if isinstance(from_run, Run):
        model, settings["from_run"] = model or from_run.factory, from_run.path
    elif from_run is not None:
        settings["from_run"] = from_run
    factory = model if callable(model) else None
    if isinstance(model, nn.Module):
        raise TypeError("model is an nn.Module. Pass a function that builds it: model=make_model.")
    if model is not None:
        settings["model"] = name_of(factory) if factory else model
    config_file = None
    if isinstance(config, TrainConfig):
        settings = asdict(config.updated(settings, _ORIGIN))
    elif config is not None:
        config_file = Path(config).absolute()
    parts = {"data": frames_or_files(data, "data"), "valid": frames_or_files(valid, "valid")}
    request = Request(settings, config_file, resume, overwrite, _ORIGIN, factory)

    def train_in(path: Path) -> Run:
        with _with_data(request, parts, RunFolder(path)) as full:
            chosen = full.config(RunFolder(path))
            if job.is_in_a_job() or (chosen.nproc or 1) == 1:
                run = train_in_job(full, path)
            else:
                RunFolder(path).check_usable(resume, overwrite, chosen.from_run)
                place = chosen.nproc or 1, chosen.device, chosen.timeout
                run = run_on_ranks(lambda _: train_in_job(full, path), *place)
        run.factory = factory or (chosen.model if is_users_own(chosen.model) else None)
        return run

    if not job.is_in_a_job():
        return run_in(out, train_in, Communicator.single_process(), resume)
    first = replace(request, resume=False).config(RunFolder(Path()))
    with job.connected(first.device, first.timeout) as comm:
        return run_in(out, train_in, comm, resume)


def train_in_job(request: Request, out: Path) -> Run:
    """Train as one rank of the job that this process is in, or else alone."""
    folder = RunFolder(out)
    config = request.config(folder)
    if (
        launcher.is_a_rank()
        and "nproc" in request.settings
        and config.nproc not in (None, job.local_size())
    ):
        raise InputError(
            f"--nproc is {config.nproc}, but torchrun or srun has started {job.local_size()} "
            "processes on this host. Leave it out."
        )
    with job.connected(config.device, config.timeout) as comm:
        launchers, is_restart = job.launchers(comm)
        if comm.all_gather_object(is_restart and folder.was_started_by(launchers))[0]:
            request = replace(request, resume=True, overwrite=False)
            config = request.config(folder)
        with comm.fail_together("checking the RUN folder"):  # Before the data, which takes long.
            if comm.rank == 0:
                folder.check_usable(request.resume, request.overwrite, config.from_run)
        trainer = _trainer(request, replace(config, nproc=job.local_size()), folder, comm)
        if isinstance(trainer, UpdateTrainer) and not (request.resume or request.overwrite):
            is_again = folder.holds_an_update_of(config.from_run)
            done = trainer.done_before(folder) if is_again else None
            done, is_unfinished = comm.all_gather_object(
                (done, is_again and not folder.is_finished())
            )[0]
            if done:
                return done
            request = replace(request, overwrite=is_unfinished)
        return trainer.fit(
            out, resume=request.resume, overwrite=request.overwrite, launchers=launchers
        )


def _trainer(
    request: Request, config: TrainConfig, folder: RunFolder, comm: Communicator
) -> Trainer:
    has_frames = request.prepared is not None or request.update is not None
    if config.from_frames and not (config.data or has_frames):
        raise InputError("these settings are from a run on data frames. Pass the data again.")
    config = replace(config, from_frames=has_frames)
    if config.from_run:
        return update_trainer(config, request.factory, request.update, request.frame_names, comm)
    kind = task_for(config)
    activity = "Reading the data" if config.data or request.prepared else "Generating a click log"
    with (
        comm.fail_together("reading the data"),
        showing_progress(activity, comm.rank > 0) as report,
    ):
        if request.prepared:
            task = kind.from_prepared(
                request.prepared, request.frame_names, config, request.factory
            )
        else:
            is_format_1 = request.resume and config.id_rules == 1
            fingerprint = stored_fingerprint(folder) if is_format_1 else None
            task = kind.from_files(_limited(config), report, request.factory, fingerprint)
    own: dict[str, Any] = {"data": config.data, "seed": config.seed}
    return Trainer(task, replace(config, **(task.settings() | own)), comm)


def _limited(config: TrainConfig) -> TrainConfig:
    """Prepared data keeps the limit on table rows that it was prepared with."""
    return (
        config
        if any(is_prepared(Path(name)) for name in config.data)
        else config.with_table_limit()
    )


@contextlib.contextmanager
def _with_data(
    request: Request, parts: Mapping[str, list[Any]], folder: RunFolder
) -> Iterator[Request]:
    """Yield the request with its files among the settings, or with its frames prepared."""
    if not any(is_frame(source) for sources in parts.values() for source in sources):
        named = {name: sources for name, sources in parts.items() if sources}
        kept = {k: v for k, v in request.settings.items() if k not in parts or v}
        yield replace(request, settings=kept | named)
        return
    config = request.config(folder)
    data, valid = parts["data"] or config.data, parts["valid"] or config.valid
    if not data:
        raise InputError("there are rows to validate on, but none to train on. Pass data too.")
    if valid and (config.split or config.valid_fraction):
        raise InputError("valid names the validation rows, so leave out split and valid_fraction.")
    settings = {**request.settings, "data": [], "valid": []}
    if valid and config.refit is None:
        settings["refit"] = False  # As for files: they often serve as a test set.
    names = [f"a {type(s).__name__}" if is_frame(s) else str(s) for s in data]
    if config.from_run:
        config = config.updated({"refit": settings.get("refit", config.refit)})
        update = prepared_update(previous_of(config, request.factory), config, data, valid)
        yield replace(request, settings=settings, update=update, frame_names=names)
        return
    options = replace(DataConfig.within(config.with_table_limit()), data=[], valid=[])
    with contextlib.ExitStack() as stack:
        with showing_progress("Reading the data", not launcher.is_first_rank()) as report:
            prepared = stack.enter_context(prepared_frames(data, valid, options, report))
        yield replace(request, settings=settings, prepared=prepared, frame_names=names)

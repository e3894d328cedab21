"""The RUN folder: who may write to it, which of its files are the run's, and its checkpoints."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from filelock import Timeout

from jagrec.support import files
from jagrec.support.errors import InputError
from jagrec.support.files.switching import files_in, remove
from jagrec.support.settings import read_settings

EVENTS_SUFFIX = ".jagrec"
_KEPT_CHECKPOINTS = 2
_CONFIG = "config.yaml"
_FOLDERS = ("model", "checkpoints", "tensorboard", files.CONTINUATION)
_STEP = re.compile(r"step-(\d{9,})")
_CHECKPOINT_FILE = re.compile(r"checkpoint\.json|rank-\d+\.\d+\.safetensors")


class RunFolder:
    """A run that overwrites another grows in `.next/`, and takes the other's place when finished.

    While `is_replacing`, the paths of the run's parts lead there.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_replacing = False
        self._next = path / ".next"
        self._lock = path / ".lock"
        self._marker = path / files.RUN_MARKER
        # Version 0.1.0 moved a run there at the start of --overwrite, and may have been stopped.
        self._set_aside = path / "replaced"
        self._set_aside_marker = self._set_aside / ".set-aside"

    @property
    def config(self) -> Path:
        """The settings of the run that --resume continues."""
        homes = [self._next, files.incoming(self.path), self.path]
        if self._set_aside_marker.exists():
            homes.append(self._set_aside)
        return next((home for home in homes if (home / _CONFIG).exists()), self.path) / _CONFIG

    @property
    def metrics(self) -> Path:
        return self._home / "metrics.json"

    @property
    def report(self) -> Path:
        return self._home / "report.html"

    @property
    def id_log(self) -> Path:
        return self._home / "id_maps.csv"

    @property
    def tensorboard(self) -> Path:
        return self._home / "tensorboard"

    @property
    def model(self) -> Path:
        return self._home / "model"

    @property
    def checkpoints(self) -> Path:
        return self._home / "checkpoints"

    @property
    def continuation(self) -> Path:
        return self._home / files.CONTINUATION

    @property
    def _home(self) -> Path:
        return self._next if self.is_replacing else self.path

    def holds_a_run(self) -> bool:
        return self._marker.exists() and self.config.exists()

    def is_finished(self) -> bool:
        return self.metrics.exists()

    def holds_an_update_of(self, run: str | None) -> bool:
        """Such a folder takes the same command again, as a scheduler gives it after a failure."""
        if run is None or not self.holds_a_run():
            return False
        earlier = read_settings(self.config).get("from_run")
        return earlier is not None and Path(earlier).resolve() == Path(run).resolve()

    def was_started_by(self, launchers: Collection[str]) -> bool:
        return self._marker.exists() and any(
            n in launchers for n in self._marker.read_text("utf-8").split()
        )

    def check_usable(self, resume: bool, overwrite: bool, from_run: str | None = None) -> None:
        if resume and overwrite:
            raise InputError("--resume continues a run and --overwrite replaces it. Pass only one.")
        if not self.path.exists() and not self.path.is_symlink():
            return
        if not self.path.is_dir():
            raise InputError(
                f"{self.path} is a file or a broken link. Give --out the name of a folder."
            )
        if self.holds_a_run():
            if not resume and not overwrite and not self.holds_an_update_of(from_run):
                raise InputError(
                    f"{self.path} already holds a run. Pass --resume to continue it, --overwrite "
                    "to replace it, or another --out."
                )
            for part in (self.path / name for name in _FOLDERS):
                if overwrite and (part.is_symlink() or part.is_file() or os.path.ismount(part)):
                    raise InputError(
                        f"{part} is a link, a mount or a file, which --overwrite leaves alone. "
                        "Remove it, or choose another --out."
                    )
            return
        for part in (self.path / name for name in (*files.RUN_FILES, *_FOLDERS, self._next.name)):
            if part.exists():
                raise InputError(f"{part} is not part of a jagrec run. Choose another --out.")
        others = set(files.contents(self.path)) - {self._lock, self._marker}
        if others and not resume and not overwrite:
            raise InputError(
                f"{self.path} is not empty. Choose another --out, or pass --overwrite to write "
                "beside its files."
            )

    @contextlib.contextmanager
    def claimed(
        self, resume: bool, overwrite: bool, launchers: Collection[str], settings: str
    ) -> Iterator[None]:
        """Hold the folder against other processes, and clear the way for this run.

        Args:
            settings: The text of this run's config.yaml.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = files.lock_at(self._lock)
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is training in {self.path}.") from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written: {error.strerror}. Choose another --out."
            ) from None
        try:
            self.check_usable(resume, overwrite)  # Another run may have come since the first look.
            with files.writing_errors(self.path):
                self._recover()
                if overwrite and self.holds_a_run():
                    files.discard(self._next)  # An earlier attempt, which never finished.
                    # With its settings, or --resume would replace the run by one on the defaults.
                    with files.publishing(self._next) as scratch:
                        scratch.mkdir()
                        (scratch / _CONFIG).write_text(settings, encoding="utf-8")
                self.is_replacing = self._next.exists()
                files.write_text(self._marker, "".join(f"{name}\n" for name in sorted(launchers)))
            yield
        finally:
            lock.release()

    def finish(self) -> None:
        """Put the finished run in the place of the one that it overwrites, if any."""
        with files.writing_errors(self.path):
            if self.is_replacing:
                files.publish(self._next, self.path, _run_files)
                self.is_replacing = False
            if self._set_aside_marker.exists():
                self._drop_set_aside()

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in ascending order."""
        return sorted(_checkpoints_in(self.checkpoints))

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09d}"

    def prune(self, best_step_in: Callable[[Path], int | None]) -> None:
        """Keep the newest checkpoints, and those that they name as the best so far."""
        newest = self.steps()[-_KEPT_CHECKPOINTS:]
        best = [best_step_in(self.checkpoint(kept)) for kept in newest]
        for old in map(self.checkpoint, set(self.steps()) - {*newest, *best}):
            if _checkpoint_files(old) == files.contents(old):
                files.discard(old)
                continue
            with files.publishing(old, _checkpoint_files) as nothing:  # The user's files stay.
                nothing.mkdir()

    @contextlib.contextmanager
    def reading(self, step: int) -> Iterator[Path]:
        """Yield a checkpoint's path, and add a remedy to any error in reading it."""
        try:
            yield self.checkpoint(step)
        except InputError as error:
            remedy = "Restore it from a copy, or start again with --overwrite."
            if step == max(self.steps(), default=0) and len(self.steps()) > 1:
                remedy = "Delete that checkpoint to resume from the one before it."
            raise InputError(f"{error} {remedy}") from None

    def _recover(self) -> None:
        """Complete or delete the writes that a killed process left unfinished."""
        for home in self.path, self._next:
            parts = [home / name for name in ("model", "checkpoints", files.CONTINUATION)]
            for folder in home, *parts, *parts[1].glob("*"), *parts[2].glob("*"):
                files.finish_switch(folder)
                files.sweep(folder)
        # A run that was set aside comes back, unless another has begun in its place.
        are_two = all((home / _CONFIG).exists() for home in (self.path, self._set_aside))
        if self._set_aside_marker.exists() and not are_two:
            self._take_back()

    def _drop_set_aside(self) -> None:
        old = [path.relative_to(self._set_aside) for path in _run_files(self._set_aside)]
        # The config goes last: without it, the rest would be taken back.
        remove(self._set_aside, sorted(old, key=lambda name: name.name == _CONFIG))
        self._take_back()

    def _take_back(self) -> None:
        """Move what is set aside to its old place. A file whose place is taken stays."""
        names = set(files_in(self._set_aside)) - {Path(self._set_aside_marker.name)}
        for name in sorted(names, key=lambda name: name != Path(_CONFIG)):
            if not os.path.lexists(self.path / name):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self._set_aside / name).rename(self.path / name)
                remove(self._set_aside, [name])
        remove(self.path, [self._set_aside_marker.relative_to(self.path)])


def event_files(folder: Path) -> list[Path]:
    """Return a run's TensorBoard logs. Those of 0.1.0 have no suffix, but a known tag."""
    own = []
    for path in filter(Path.is_file, folder.glob("events.out.tfevents.*")):
        with path.open("rb") as file:
            if path.name.endswith(EVENTS_SUFFIX) or b"train/samples_per_second" in file.read(4096):
                own.append(path)
    return own


def _run_files(home: Path) -> list[Path]:
    """Return the files that `train` wrote in a run's folder. All others are the user's."""
    paths = [
        home / name for name in (*files.RUN_FILES, "model/model.json", "model/tensors.safetensors")
    ]
    for checkpoint in _checkpoints_in(home / "checkpoints").values():
        paths += _checkpoint_files(checkpoint)
    for part in files.contents(home / files.CONTINUATION):
        paths += [file for document in part.glob("*.json") for file in files.stored_files(document)]
    paths += event_files(home / "tensorboard")
    behind_links = [path for path in paths for up in path.parents[:2] if _is_link_in(up, home)]
    return [path for path in paths if path.is_file() and path not in behind_links]


def _is_link_in(path: Path, folder: Path) -> bool:
    return path != folder and path.is_relative_to(folder) and path.is_symlink()


def _checkpoints_in(folder: Path) -> dict[int, Path]:
    named = ((_STEP.fullmatch(path.name), path) for path in files.contents(folder))
    return {int(step[1]): path for step, path in named if step and _checkpoint_files(path)}


def _checkpoint_files(folder: Path) -> list[Path]:
    return [path for path in files.contents(folder) if _CHECKPOINT_FILE.fullmatch(path.name)]

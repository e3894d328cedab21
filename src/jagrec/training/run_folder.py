"""The RUN folder: who may write to it, and its checkpoints."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from jagrec import files
from jagrec.errors import InputError

_KEPT_CHECKPOINTS = 2


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.json"
        self.report = path / "report.html"
        self.id_log = path / "id_maps.csv"
        self.tensorboard = path / "tensorboard"
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"
        self.replaced = path / "replaced"
        self._lock = path / ".lock"
        self._marker = path / files.RUN_MARKER
        self._replaced_marker = self.replaced / ".set-aside"
        # The config comes last: while it is there, the folder holds a run.
        self._parts = (
            self.checkpoints,
            self.metrics,
            self.report,
            self.id_log,
            self.tensorboard,
            self.model,
            self.config,
        )

    def holds_a_run(self) -> bool:
        return self._marker.exists() and self.config.exists()

    def was_started_by(self, launchers: Collection[str]) -> bool:
        return self._marker.exists() and any(
            n in launchers for n in self._marker.read_text().split()
        )

    def check_usable(self, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise InputError("--resume continues a run and --overwrite replaces it. Pass only one.")
        if not self.path.exists() and not self.path.is_symlink():
            return
        if not self.path.is_dir():
            raise InputError(
                f"{self.path} is a file or a broken link. Give --out the name of a folder."
            )
        if self.replaced.exists() and not self._replaced_marker.exists() and overwrite:
            raise InputError(f"{self.replaced} is in the way of --overwrite. Move it elsewhere.")
        if self.holds_a_run():
            if not resume and not overwrite:
                raise InputError(
                    f"{self.path} already holds a run. Pass --resume to continue it, --overwrite "
                    "to replace it, or another --out."
                )
            return
        for part in self._parts:
            if part.exists():
                raise InputError(f"{part} is not part of a jagrec run. Choose another --out.")
        ours = [self._lock, self._marker, *[self.replaced] * self._replaced_marker.exists()]
        others = [p for p in self.path.iterdir() if p not in ours and not files.is_unfinished(p)]
        if others and not resume and not overwrite:
            raise InputError(
                f"{self.path} is not empty. Choose another --out, or pass --overwrite to write "
                "beside its files."
            )

    @contextlib.contextmanager
    def claimed(self, resume: bool, overwrite: bool, launchers: Collection[str]) -> Iterator[None]:
        """Hold the folder against other processes, and clear the way for this run."""
        lock = FileLock(self._lock)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another process is training in {self.path}.") from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written: {error.strerror}. Choose another --out."
            ) from None
        try:
            self.check_usable(resume, overwrite)  # Another run may have come since the first look.
            files.sweep(self.path)
            files.sweep(self.checkpoints)
            if overwrite and self.holds_a_run():
                self._set_aside()
            self._marker.write_text("".join(f"{name}\n" for name in sorted(launchers)))
            yield
        finally:
            lock.release()

    def steps(self) -> list[int]:
        """Those that have a checkpoint, ascending."""
        numbers = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09d}"

    def prune(self, best_step_in: Callable[[Path], int | None]) -> None:
        """Keep the newest checkpoints, and those that they name as the best so far."""
        newest = self.steps()[-_KEPT_CHECKPOINTS:]
        best = [best_step_in(self.checkpoint(kept)) for kept in newest]
        for old in set(self.steps()) - {*newest, *best}:
            files.discard(self.checkpoint(old))

    @contextlib.contextmanager
    def reading(self, step: int) -> Iterator[Path]:
        """Yields a checkpoint's path, and adds a remedy to any complaint about it."""
        try:
            yield self.checkpoint(step)
        except InputError as error:
            remedy = "Restore it from a copy, or start again with --overwrite."
            if step == max(self.steps(), default=0) and len(self.steps()) > 1:
                remedy = "Delete that checkpoint to resume from the one before it."
            raise InputError(f"{error} {remedy}") from None

    def drop_replaced(self) -> None:
        if self._replaced_marker.exists():
            files.discard(self.replaced)

    def _set_aside(self) -> None:
        """The run that is overwritten stays in replaced/ until the new one has finished."""
        if not self.metrics.exists() and (self.replaced / self.config.name).exists():
            for part in self._parts:  # An unfinished attempt does not displace that run.
                files.discard(part)
            return
        self.drop_replaced()
        with files.publishing(self.replaced) as scratch:
            scratch.mkdir()
            (scratch / self._replaced_marker.name).touch()
        for part in self._parts:
            if part.exists():
                part.rename(self.replaced / part.name)

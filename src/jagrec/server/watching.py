"""Find the new models and deltas in a folder, and hand them on in their order."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from jagrec.deltas.folder import FORMAT
from jagrec.server.metrics import Metrics
from jagrec.serving.model_folder import model_in, read_document, version_in
from jagrec.support.errors import InputError

POLL_SECONDS = 0.25
_log = logging.getLogger("jagrec")


class Target(Protocol):
    """What takes them. A call that raises has changed nothing."""

    @property
    def versions(self) -> Mapping[str, str]:
        """By task."""

    def take_model(self, folder: Path) -> None: ...

    def take_delta(self, task: str, folder: Path) -> None: ...


class _Entry(NamedTuple):
    written: int  # Nanoseconds.
    folder: Path
    is_delta: bool
    stamps: tuple[tuple[int, ...], ...]  # They differ once one of its files does.


class _Waiting(NamedTuple):
    look: int  # That found it.
    written: int
    base: str
    version: str


class Watcher:
    """An entry is tried when its files have not changed between two looks.

    It is new only if its folder did not hold the same content before, so that a backup or a
    `chmod` changes nothing.

    Args:
        since: When the model of each task was written. At the start, older ones are not new.
    """

    def __init__(
        self, folder: Path, target: Target, metrics: Metrics, since: Mapping[str, int]
    ) -> None:
        self._folder, self._target, self._metrics = folder, target, metrics
        self._models_since = {task: (1, written) for task, written in since.items()}
        self._deltas_since, self._looks = dict.fromkeys(since, 0), 0
        self._seen, self._done = set(self._entries()), set[_Entry]()
        self._contents, self._waiting = dict[Path, object](), dict[Path, _Waiting]()
        self._passed = set(target.versions.values())

    def run(self, is_stopped: threading.Event) -> None:
        while not is_stopped.wait(POLL_SECONDS):
            self.look()

    def look(self) -> None:
        before, self._seen, self._looks = self._seen, set(self._entries()), self._looks + 1
        self._done &= self._seen
        for folder in self._contents.keys() - {entry.folder for entry in self._seen}:
            self._forget(folder)
        new = sorted((before & self._seen) - self._done, reverse=True)
        self._done.update(new)
        for entry in new:  # The newest first, so that older models are passed over.
            with self._trying(entry.folder):
                self._take(entry)
        while found := self._next_delta():
            task, folder = found
            content = self._contents[folder]
            self._forget(folder)  # If it fails, it may be mended.
            with self._trying(folder):
                self._target.take_delta(task, folder)
                self._contents[folder] = content
                self._announce(task, folder)
        for folder, one in self._waiting.items():
            if one.look == self._looks and one.version not in self._passed:
                _log.warning("%s waits for version %s.", folder, one.base)

    def _take(self, entry: _Entry) -> None:
        document = (FORMAT.load_metadata if entry.is_delta else read_document)(entry.folder)
        content = document.get("base"), version_in(document), document["tensors_crc32"]
        if self._contents.get(entry.folder) == content:
            return
        if entry.is_delta:
            about = document["base"], document["version"]
            self._waiting[entry.folder] = _Waiting(self._looks, entry.written, *about)
        else:
            self._take_model(entry, document.get("task", "ranking"), version_in(document))
        self._contents[entry.folder] = content

    def _take_model(self, entry: _Entry, task: str, version: str) -> None:
        if task not in self._models_since:
            raise InputError(f"it is a {task} model, and the server has none to replace.")
        if (arrived := (self._looks, entry.written)) > self._models_since[task]:
            if version in self._passed and version != self._target.versions[task]:
                _log.warning("%s is an earlier version, so this is a rollback.", entry.folder)
            self._target.take_model(entry.folder)
            self._models_since[task] = arrived
            if version in self._passed:  # The deltas that left it must not come again.
                self._deltas_since[task] = self._looks
            self._announce(task, entry.folder)

    def _forget(self, folder: Path) -> None:
        del self._contents[folder]
        self._waiting.pop(folder, None)

    def _next_delta(self) -> tuple[str, Path] | None:
        for task, version in self._target.versions.items():
            fitting = [
                (one, folder) for folder, one in self._waiting.items() if one.base == version
            ]
            if fitting and max(fitting)[0].look >= self._deltas_since[task]:
                return task, max(fitting)[1]
        return None

    def _announce(self, task: str, folder: Path) -> None:
        self._passed.add(version := self._target.versions[task])
        self._metrics.updates.labels("applied").inc()
        _log.info("Serving version %s, from %s.", version, folder)

    @contextlib.contextmanager
    def _trying(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._metrics.updates.labels("failed").inc()
            _log.error("error: %s was not taken, and the model stays: %s", folder, error)

    def _entries(self) -> Iterator[_Entry]:
        """The folder itself may be a model or a run, which is overwritten."""
        folders = [self._folder]
        with contextlib.suppress(OSError):
            folders += [one for one in self._folder.iterdir() if not one.name.startswith(".")]
        for folder in folders:
            for document in "delta.json", "model.json", "model/model.json":
                if folder == self._folder and "/" in document:
                    continue
                with contextlib.suppress(OSError):
                    yield _entry(folder / document)
                    break


def written_at(folder: Path) -> int:
    """Return when a MODEL, or that of a RUN, was written."""
    return _entry(model_in(folder) / "model.json").written


def _entry(document: Path) -> _Entry:
    tensors = document.with_name("tensors.safetensors")
    found = [path.stat() for path in (document, *[tensors] * tensors.exists())]
    # With the mode, an entry that could not be read is tried again after a chmod.
    stamps = tuple((one.st_ino, one.st_size, one.st_mtime_ns, one.st_mode) for one in found)
    return _Entry(found[0].st_mtime_ns, document.parent, document.name == "delta.json", stamps)

"""Find the new models and deltas in a folder, and hand them on in their order."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from jagrec.deltas.folder import FORMAT
from jagrec.server.metrics import Metrics
from jagrec.serving.model_folder import read_document, version_in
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
    arrived: int  # Nanoseconds.
    folder: Path
    is_delta: bool
    stamps: tuple[tuple[int, ...], ...]  # They differ once one of its files does.


class Watcher:
    """Each entry is tried once, when its files have not changed between two looks.

    Args:
        since: When the model of each task was written. Older ones in the folder are not new.
    """

    def __init__(
        self, folder: Path, target: Target, metrics: Metrics, since: Mapping[str, int]
    ) -> None:
        self._folder, self._target, self._metrics = folder, target, metrics
        self._models_since, self._deltas_since = dict(since), dict.fromkeys(since, 0)
        self._seen, self._done = set(self._entries()), set[_Entry]()
        self._waiting: dict[_Entry, tuple[str, str]] = {}  # A delta's base, and its result.
        self._passed = set(target.versions.values())

    def run(self, is_stopped: threading.Event) -> None:
        while not is_stopped.wait(POLL_SECONDS):
            self.look()

    def look(self) -> None:
        before, self._seen = self._seen, set(self._entries())
        self._done &= self._seen
        self._waiting = {
            entry: ends for entry, ends in self._waiting.items() if entry in self._seen
        }
        new = sorted((before & self._seen) - self._done, reverse=True)
        self._done.update(new)
        for entry in new:  # The newest first, so that older models are passed over.
            with self._trying(entry):
                (self._note_delta if entry.is_delta else self._take_model)(entry)
        while found := self._next_delta():
            del self._waiting[found[1]]
            with self._trying(found[1]):
                self._target.take_delta(found[0], found[1].folder)
                self._announce(*found)
        for entry in new:
            is_late = entry.arrived >= max(self._deltas_since.values())
            if is_late and entry in self._waiting and self._waiting[entry][1] not in self._passed:
                _log.warning("%s waits for version %s.", entry.folder, self._waiting[entry][0])

    def _take_model(self, entry: _Entry) -> None:
        document = read_document(entry.folder)
        task = document.get("task", "ranking")
        if task not in self._models_since:
            raise InputError(f"it is a {task} model, and the server has none to replace.")
        if entry.arrived > self._models_since[task]:
            self._target.take_model(entry.folder)
            self._models_since[task] = entry.arrived
            if version_in(document) in self._passed:  # The deltas that left it must not come again.
                self._deltas_since[task] = entry.arrived
            self._announce(task, entry)

    def _note_delta(self, entry: _Entry) -> None:
        document = FORMAT.load_metadata(entry.folder)
        self._waiting[entry] = document["base"], document["version"]

    def _next_delta(self) -> tuple[str, _Entry] | None:
        for task, version in self._target.versions.items():
            fitting = [entry for entry, (base, _) in self._waiting.items() if base == version]
            if fitting and max(fitting).arrived >= self._deltas_since[task]:
                return task, max(fitting)
        return None

    def _announce(self, task: str, entry: _Entry) -> None:
        self._passed.add(version := self._target.versions[task])
        self._metrics.updates.labels("applied").inc()
        _log.info("Serving version %s, from %s.", version, entry.folder)

    @contextlib.contextmanager
    def _trying(self, entry: _Entry) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._metrics.updates.labels("failed").inc()
            _log.error("error: %s was not taken, and the model stays: %s", entry.folder, error)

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


def arrival_of(folder: Path) -> int:
    """Return when a MODEL, or that of a RUN, was written or moved to its place."""
    document = folder / "model.json"
    return _entry(document if document.exists() else folder / "model/model.json").arrived


def _entry(document: Path) -> _Entry:
    tensors = document.with_name("tensors.safetensors")
    found = [path.stat() for path in (document, *[tensors] * tensors.exists())]
    stamps = tuple((one.st_ino, one.st_size, one.st_mtime_ns) for one in found)
    arrived = max(one.st_ctime_ns for one in (*found, document.parent.lstat()))
    return _Entry(arrived, document.parent, document.name == "delta.json", stamps)

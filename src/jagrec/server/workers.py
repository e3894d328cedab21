"""Serve with several processes, which map the same files.

The first process answers no request. It checks each new version, writes it whole, and names it to
the workers. If each applied a delta itself, each would have its own copy of the changed pages.
"""

import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from jagrec.machine import system
from jagrec.machine.network import Socket
from jagrec.server import running
from jagrec.server.config import ServeConfig
from jagrec.server.metrics import Metrics
from jagrec.server.service import Service
from jagrec.serving.delta_export import apply_deltas
from jagrec.serving.predictor import Predictor
from jagrec.support import tensor_files
from jagrec.support.errors import InputError
from jagrec.tasks.retrieval.model import RetrievalModel

_VECTORS = "vectors.safetensors"
_FIRST_PAUSE, _PAUSE_FACTOR, _LONGEST_PAUSE = 0.2, 4, 60.0
_log = logging.getLogger("jagrec")


class _Worker(NamedTuple):
    process: Any
    pipe: Connection


def serve(model: Path, config: ServeConfig, factory: str | None, scratch: Path) -> None:
    """Serve until SIGTERM or Ctrl-C. A worker that dies is replaced."""
    folders, metrics, is_stopped = (
        running.folders_by_task(model, config),
        Metrics(),
        threading.Event(),
    )
    with running.bound(config) as listener:
        pool = _Pool(config, factory, scratch, listener, metrics)
        for folder in folders.values():
            pool.take_model(folder)
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: is_stopped.set())
        try:
            with running.watching(config, folders, pool, metrics):
                if not pool.fill():
                    raise InputError("a worker has ended before it was ready.")
                running.announce(listener, pool.versions, pool.context)
                pool.keep_full(is_stopped)
        finally:
            listener.close()
            pool.signal_workers()
            for worker in pool.workers:
                worker.process.join(running.GRACE_SECONDS + 5)
                worker.process.kill()


class _Pool:
    def __init__(
        self,
        config: ServeConfig,
        factory: str | None,
        scratch: Path,
        listener: Socket,
        metrics: Metrics,
    ) -> None:
        self._config, self._factory, self._listener = config, factory, listener
        self._places = (scratch / f"version-{number}" for number in itertools.count())
        self._checker, self._folders = Service(config, metrics), dict[str, Path]()
        self._lock, self.workers = threading.Lock(), list[_Worker]()

    @property
    def versions(self) -> Mapping[str, str]:
        return self._checker.versions

    @property
    def context(self) -> list[str]:
        return self._checker.context_columns()

    def take_model(self, folder: Path) -> None:
        with running.blaming(folder, place := next(self._places)):
            self._publish(place, lambda: running.copy_model(folder, place))

    def take_delta(self, task: str, folder: Path) -> None:
        place = next(self._places)
        self._publish(place, lambda: apply_deltas(self._folders[task], [folder], place, False))

    def fill(self) -> bool:
        """Start workers until there are enough, wait for them, and return whether all listen."""
        with self._lock:
            for gone in (one for one in self.workers if not one.process.is_alive()):
                _log.error("error: a worker has ended with status %s.", gone.process.exitcode)
            self.workers = [one for one in self.workers if one.process.is_alive()]
            new = [self._started() for _ in range(self._config.workers - len(self.workers))]
            self.workers += new
            failed = [one for one in new if not _is_ready(one)]
            for worker in failed:
                worker.process.join(running.GRACE_SECONDS)
            return not failed

    def keep_full(self, is_stopped: threading.Event) -> None:
        """Replace the workers that end. The longer that fails, the longer the pauses."""
        pause = _FIRST_PAUSE  # Ctrl-C ends workers too, and they are not to be replaced then.
        while not is_stopped.is_set():
            has_lost_one = wait([one.process.sentinel for one in self.workers], 0.1)
            if has_lost_one and not is_stopped.wait(pause):
                pause = _FIRST_PAUSE if self.fill() else min(_PAUSE_FACTOR * pause, _LONGEST_PAUSE)
                if not any(one.process.is_alive() for one in self.workers):
                    raise InputError("all workers have ended, and so have their successors.")

    def signal_workers(self) -> None:
        for worker in self.workers:
            worker.process.terminate()

    def _publish(self, place: Path, write: Any) -> None:
        try:
            write()
            predictor = Predictor.load(place, running.factory_for(place, self._factory))
            with predictor.pinned() as model:
                if isinstance(model, RetrievalModel):
                    vectors = {"items": model.item_vectors, "units": model.ranker.unit_vectors}
                    save_file(vectors, place / _VECTORS)
                    _share_vectors(predictor, place)
            self._checker.take(predictor)
        except BaseException:
            shutil.rmtree(place, ignore_errors=True)
            raise
        task = "retrieval" if (place / _VECTORS).exists() else "ranking"
        with self._lock:
            old, self._folders[task] = self._folders.get(task), place
            for worker in self.workers:  # One at a time, so that the others go on at full speed.
                with contextlib.suppress(OSError):
                    worker.pipe.send(place)
                if not _is_ready(worker):
                    worker.process.terminate()
        if old:
            shutil.rmtree(old, ignore_errors=True)

    def _started(self) -> _Worker:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        arguments = (
            self._config,
            self._factory,
            list(self._folders.values()),
            self._listener,
            theirs,
        )
        process = context.Process(target=_work, args=arguments, name="jagrec-worker")
        process.start()
        theirs.close()
        return _Worker(process, ours)


def _is_ready(worker: _Worker) -> bool:
    with contextlib.suppress(EOFError, OSError):
        return worker.pipe.recv()
    return False


def _share_vectors(predictor: Predictor, place: Path) -> None:
    with predictor.pinned() as model:
        if isinstance(model, RetrievalModel):
            mapped = tensor_files.read(place / _VECTORS)
            model.use_vectors(mapped["items"], mapped["units"])


def _work(
    config: ServeConfig,
    factory: str | None,
    folders: list[Path],
    listener: Socket,
    pipe: Connection,
) -> None:
    gc.freeze()  # Going through all that the imports have made would stall the requests.
    logging.basicConfig(format="%(message)s")
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(max(system.usable_cpus() // config.workers, 1))
    service = Service(config, Metrics())

    def take(place: Path) -> None:
        predictor = Predictor.load(place, running.factory_for(place, factory))
        _share_vectors(predictor, place)
        service.take(predictor)

    def follow() -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    pipe.send(True)
                    take(pipe.recv())
        finally:  # The first process has gone, or this one cannot follow it.
            pipe.close()
            signal.raise_signal(signal.SIGTERM)

    for folder in folders:
        take(folder)
    running.answer(service, listener, threading.Thread(target=follow, daemon=True).start)

"""Start a server: check its settings, load its models, listen, and stop gracefully."""

import contextlib
import logging
import os
import shutil
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import uvicorn

from jagrec.machine.network import Socket, allow_open_files, bound_socket
from jagrec.machine.pages import LOCKS_MAPPED_FILES, folder_on_disk
from jagrec.server.app import make_app
from jagrec.server.config import KEY_VARIABLE, MOST_CONNECTIONS, ServeConfig, is_loopback
from jagrec.server.connections import limited_protocol
from jagrec.server.metrics import Metrics
from jagrec.server.service import Service, collect_soon
from jagrec.server.watching import Target, Watcher, written_at
from jagrec.serving.model_folder import model_in, read_document
from jagrec.serving.predictor import Predictor
from jagrec.support import files
from jagrec.support.errors import InputError

GRACE_SECONDS, _IDLE_SECONDS, _SPARE_FILES = 30, 75, 64
_log = logging.getLogger("jagrec")


def serve(model: Path, config: ServeConfig, factory: str | None) -> None:
    """Serve in this process, until SIGTERM or Ctrl-C."""
    folders, service = folders_by_task(model, config), Service(config, Metrics())
    with bound(config) as listener:
        target = _OwnModels(service, factory)
        for folder in folders.values():
            target.take_model(folder)
        with watching(config, folders, target, service.metrics):
            answer(
                service,
                listener,
                lambda: announce(listener, service.versions, service.context_columns()),
            )


def folders_by_task(model: Path, config: ServeConfig) -> dict[str, Path]:
    folders = [model, *([Path(config.ranker)] if config.ranker else [])]
    tasks = [read_document(folder).get("task", "ranking") for folder in folders]
    if config.ranker and tasks != ["retrieval", "ranking"]:
        raise InputError("--ranker is a ranking model, and MODEL is then a retrieval model.")
    if config.watch and not Path(config.watch).is_dir():
        raise InputError(f"--watch {config.watch} does not exist. Make that folder first.")
    return dict(zip(tasks, folders, strict=True))


def key_from_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} has characters that a header cannot carry. Use ASCII.")
    return key or None


@contextlib.contextmanager
def bound(config: ServeConfig) -> Iterator[Socket]:
    """Take the port. Nothing can connect until the models are warm."""
    host, key = config.host.strip("[]"), key_from_environment()
    if config.no_key and key:
        raise InputError(f"--no-key is given, and {KEY_VARIABLE} is set. Leave one out.")
    if not (is_loopback(host) or key or config.no_key):
        raise InputError(
            f"on {config.host} others can reach the model, with its users' histories. Set "
            f"{KEY_VARIABLE} to a long random text, or pass --no-key."
        )
    try:
        listener = bound_socket(host, config.port)
    except OSError as error:
        cause = f"cannot listen on {config.host}, port {config.port}: {error.strerror}."
        raise InputError(f"{cause} Choose another --port or --host.") from None
    with listener:
        yield listener


@contextlib.contextmanager
def watching(
    config: ServeConfig, folders: Mapping[str, Path], target: Target, metrics: Metrics
) -> Iterator[None]:
    """Catch up with the watched folder, and then follow it on a thread."""
    if config.watch is None:
        yield
        return
    since = {task: written_at(folder) for task, folder in folders.items()}
    watcher, is_stopped = Watcher(Path(config.watch), target, metrics, since), threading.Event()
    watcher.look()
    thread = threading.Thread(target=watcher.run, args=[is_stopped], name="jagrec-watch")
    thread.start()
    try:
        yield
    finally:
        is_stopped.set()
        thread.join()


def answer(service: Service, listener: Socket, when_listening: Callable[[], object]) -> None:
    """Answer requests until a signal comes, and then finish those in flight."""
    warnings.simplefilter("ignore")  # The library's quote the ids of requests.
    is_local = is_loopback(listener.getsockname()[0])
    options = uvicorn.Config(
        make_app(service, key_from_environment(), is_local),
        http=limited_protocol(service.config.client_timeout, _most_connections()),
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,  # Longer than a load balancer's, so that it closes first.
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    server = uvicorn.Server(options)
    for number in signal.SIGTERM, signal.SIGINT:  # uvicorn raises it again once it has stopped.
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    listener.listen(options.backlog)
    when_listening()
    server.run([listener])


def announce(listener: Socket, versions: Mapping[str, str], context: list[str]) -> None:
    host, port, *_ = listener.getsockname()
    if context:
        _log.info("The ranker takes these from 'context', or as missing: %s", ", ".join(context))
    models = " and ".join(f"{task} model {version}" for task, version in versions.items())
    print(f"Serving {models} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)


def copy_model(source: Path, target: Path) -> None:
    """Tables are mapped from their file, so a server must have one that nobody writes over."""
    read_document(source)
    target.mkdir()
    for file in files.stored_files(model_in(source) / "model.json"):
        try:
            shutil.copyfile(file, target / file.name)
        except OSError as error:
            raise InputError(
                f"{file} cannot be copied to the temporary folder {target.parent.parent}: "
                f"{error.strerror}. TMPDIR chooses another."
            ) from None


@contextlib.contextmanager
def blaming(source: Path, copy: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace(str(copy), str(source))) from None


def factory_for(folder: Path, factory: str | None) -> str | None:
    return None if read_document(folder).get("task") == "retrieval" else factory


class _OwnModels:
    def __init__(self, service: Service, factory: str | None) -> None:
        self._service, self._factory = service, factory

    @property
    def versions(self) -> Mapping[str, str]:
        return self._service.versions

    def take_model(self, folder: Path) -> None:
        factory = factory_for(folder, self._factory)
        if LOCKS_MAPPED_FILES and self._service.config.watch is None:
            self._service.take(Predictor.load(folder, factory))
            return
        with tempfile.TemporaryDirectory(
            prefix="jagrec-", dir=folder_on_disk(), ignore_cleanup_errors=True
        ) as scratch:
            copy_model(folder, copy := Path(scratch, "model"))
            with blaming(folder, copy):
                self._service.take(Predictor.load(copy, factory))

    def take_delta(self, task: str, folder: Path) -> None:
        served = self._service.models[task]
        served.predictor.update(folder, check=served.adopt)
        collect_soon()


def _most_connections() -> int:
    """Out of file descriptors, the server could neither refuse a client nor read a model."""
    return min(MOST_CONNECTIONS, allow_open_files(2 * MOST_CONNECTIONS) - _SPARE_FILES)

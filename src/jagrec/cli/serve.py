import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from jagrec.cli import process
from jagrec.cli.common import Model
from jagrec.cli.flags import ModelFactory, with_flags
from jagrec.launch import launcher
from jagrec.machine.pages import folder_on_disk
from jagrec.server.config import ServeConfig, check_installed
from jagrec.support.settings import describe

_METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # Its library reads it when it is imported.


@with_flags(describe(ServeConfig), usual=["ranker", "host", "port", "watch", "workers"])
def serve(*, model: Model, factory: ModelFactory = None, flags: dict[str, Any]) -> None:
    """Answer HTTP requests with a model, and show a page to try it on."""
    config = ServeConfig().updated(flags)
    check_installed()
    launcher.tune()
    os.environ.pop(_METRICS_VARIABLE, None)
    # While models load, so that their temporary copies go too. The server then sets its own.
    earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        (_serve_alone if config.workers == 1 else _serve_with_workers)(model, config, factory)
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _serve_alone(model: Path, config: ServeConfig, factory: str | None) -> None:
    with process.importing():
        from jagrec.server import running

    running.serve(model, config, factory)


def _serve_with_workers(model: Path, config: ServeConfig, factory: str | None) -> None:
    with tempfile.TemporaryDirectory(prefix="jagrec-", dir=folder_on_disk()) as scratch:
        os.environ[_METRICS_VARIABLE] = scratch
        with process.importing():
            from jagrec.server import workers

        workers.serve(model, config, factory, Path(scratch))

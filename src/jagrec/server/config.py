"""The settings of a server. It imports nothing large, so --help is quick."""

import importlib.util
import ipaddress
from typing import Annotated

from pydantic import BeforeValidator, Field

from jagrec.support.errors import InputError
from jagrec.support.settings import (
    Columns,
    Count,
    CountOrZero,
    Folder,
    Positive,
    Settings,
    Size,
    absolute,
    setting,
    settings_class,
)

KEY_VARIABLE = "JAGREC_API_KEY"
MOST_NESTING, MOST_HEADER_BYTES, MOST_CONNECTIONS = 16, 1 << 15, 4096
MOST_NAME_CHARACTERS, MOST_UNUSED_INPUTS = 16_000_000, 100
BODIES_AT_ONCE = 16  # The requests in flight may add up to so many of the largest.
_PACKAGES = "fastapi", "uvicorn", "httptools", "prometheus_client"


@settings_class
class ModelOptions(Settings):
    """Models."""

    ranker: Annotated[str, BeforeValidator(absolute)] | None = setting(
        None, "A ranking model, to order what a retrieval model finds.", "MODEL"
    )
    candidates: Count = setting(100, "How many items the ranker gets for each list.", "N")
    watch: Folder | None = setting(None, "Take up new models and deltas from this folder.", "DIR")
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] = setting(
        "model", "The model's name in the Open Inference Protocol.", "NAME"
    )


@settings_class
class NetworkOptions(Settings):
    """Network."""

    host: str = setting("127.0.0.1", f"Any but loopback needs {KEY_VARIABLE}.", "ADDRESS")
    port: Annotated[CountOrZero, Field(le=65535)] = setting(8000, "0 takes a free one.", "N")
    workers: Count = setting(1, "Processes, which share one copy of the tables.", "N")
    no_key: bool = setting(False, "Serve on any address with no key, to all who can reach it.")
    allow_host: Columns = setting([], "On loopback, also answer to these host names.", "NAME,...")


@settings_class
class LimitOptions(Settings):
    """Limits."""

    max_body: Size = setting("4MB", "Of a request.", "SIZE")
    max_rows: Count = setting(4096, "Rows, candidates or items in a request.", "N")
    max_top: Annotated[Count, Field(le=10_000)] = setting(1000, "Items in a list.", "N")
    max_queue: Count = setting(256, "Requests that a worker has in flight.", "N")
    client_timeout: Positive = setting(10.0, "For a client to send or to read.", "SECONDS")


@settings_class
class ServeConfig(LimitOptions, NetworkOptions, ModelOptions):
    """Serving."""


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_installed() -> None:
    if lacking := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f"serving needs {lacking[0]}. Install jagrec with its extra 'serve'.")

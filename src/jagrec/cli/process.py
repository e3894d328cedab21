"""Shorten the start and the end of a process that runs only the command line."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator

_is_owned = False


def own() -> None:
    global _is_owned
    _is_owned = True
    atexit.register(_skip_last_collections)


def _skip_last_collections() -> None:
    """They would only free what the system frees. But Triton would list its objects as leaks."""
    (gc.unfreeze if "triton" in sys.modules else gc.freeze)()


@contextlib.contextmanager
def importing(arrow: bool = True) -> Iterator[None]:
    """For a command's imports, which make many objects and no garbage to look for."""
    if not _is_owned:
        yield
        return
    gc.disable()
    try:
        if arrow and "pandas" not in sys.modules:
            _import_arrow_alone()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_arrow_alone() -> None:
    """Keep pyarrow from importing pandas, for which it looks once, at its first conversion."""
    import pyarrow

    sys.meta_path.insert(0, hidden := _NoPandas())
    try:
        pyarrow.array([0]).to_numpy()
    finally:
        sys.meta_path.remove(hidden)


class _NoPandas:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)

"""What Spark, Hive and Hadoop write beside their data, and which of their parts are finished."""

import json
import os
import re
from pathlib import Path

from jagrec.support.errors import InputError

_MARKER = re.compile(
    r"_(SUCCESS|temporary|(common_)?metadata|spark_metadata|delta_log|change_data|_magic.*"
    r"|(started|committed)_(vacuum)?\d+|(task_)?tmp\.(-.*|\d+_\d+.*)|(SCRATCH|DYN)\d.*"
    r"|impala_insert_staging)|lost\+found"
    r"|\.(hive-staging.*|spark-staging.*|hoodie|.*\.inprogress(\..*)?)"
    r"|deletion_vector_[\da-f-]{36}\.bin|.*(\.crc|\._COPYING_|_\$folder\$)"
)
_PART = re.compile(r"part-.*|\d{6}_\d+(_copy_\d+)?(\..*)?")
_BATCH = re.compile(r"\d+(\.compact)?")  # A compact one lists all that came before it.
_TRANSACTION = re.compile(r"-tid-(\d+)-")


def is_marker(name: str) -> bool:
    """Return whether this names a writer's marker, or its unfinished output."""
    return _MARKER.fullmatch(name) is not None


def is_hidden(name: str) -> bool:
    """Return whether folders and wildcards skip this name. _day=3 is a partition, as in Spark."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or is_marker(name)


def is_part(name: str) -> bool:
    """Return whether this is named like one task's share of a job's output, which may be empty."""
    return _PART.fullmatch(name) is not None


def uncommitted_in(folder: Path) -> set[str]:
    """Return the names of the parts that Databricks has replaced, or whose job has not finished.

    Those stay in the folder until a VACUUM. Only _started_ID and _committed_ID tell them apart.
    """
    started = {path.name.removeprefix("_started_") for path in folder.glob("_started_*")}
    names: set[str] = set()
    for path in folder.glob("_committed_*"):
        started.discard(path.name.removeprefix("_committed_"))
        try:
            names.update(json.loads(path.read_bytes() or "{}").get("removed", ()))
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise _unreadable(path, error) from None
    for path in folder.glob("*-tid-*") if started else ():
        if (found := _TRANSACTION.search(path.name)) and found[1] in started:
            names.add(path.name)
    return names


def streamed_into(folder: Path) -> set[str] | None:
    """Return the names of the parts that a Spark stream has committed, if `folder` is its sink.

    Its tasks write in place, so one that failed and was run again leaves its rows twice.
    """
    if not os.path.isdir(log := folder / "_spark_metadata"):
        return None
    batches = {path: int(path.stem) for path in log.iterdir() if _BATCH.fullmatch(path.name)}
    start = max((number for path, number in batches.items() if path.suffix), default=0)
    names = set()
    for path in (path for path, number in batches.items() if number >= start):
        try:
            entries = map(json.loads, path.read_bytes().splitlines()[1:])  # After the version.
            names |= {entry["path"].rpartition("/")[2] for entry in entries}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _unreadable(path, error) from None
    return names


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} says which parts are current, and cannot be read ({error}).")

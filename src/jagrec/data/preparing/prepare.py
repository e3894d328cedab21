"""From settings to a finished folder: survey, stage, split, fit, write."""

import contextlib
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import Timeout
from safetensors import numpy as safetensors

from jagrec.data.arrays import Arrays
from jagrec.data.columns.schema import CATEGORICAL, TIME
from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig, check_consistent, check_labelled, join_parts
from jagrec.data.events.reading import with_event_columns
from jagrec.data.history import History
from jagrec.data.learnt import learnt_from
from jagrec.data.preparing import fitting
from jagrec.data.preparing.array_files import ArrayFiles
from jagrec.data.preparing.events import prepare_events
from jagrec.data.preparing.leakage import leakage_notice, leaking_columns
from jagrec.data.preparing.prepared import FORMAT, Prepared, can_reuse
from jagrec.data.preparing.splits import choose_split, event_time, split_setting, training_times
from jagrec.data.preparing.staging import Inputs, Staged, resume_or_begin
from jagrec.data.reading import joins
from jagrec.data.reading.sources import Source, find_sources, rereadable
from jagrec.support import files
from jagrec.support.errors import InputError, quoted
from jagrec.support.version import __version__

_VALID_FRACTION, _HASHED_ROWS = 0.1, 100_000
_SCRATCH = "unfinished"
_STAGED_FILE = re.compile(r"ready|state\.(json|next)|[a-z]+(-\d+)?\.bin")


def prepare(
    config: DataConfig,
    folder: Path,
    report: Report,
    overwrite: bool,
    inputs: tuple[Inputs, Inputs] | None = None,
) -> tuple[Prepared, str]:
    """Prepare data in `folder`. Returns it, and "prepared", "resumed" or "reused".

    `inputs`, for training and validation, take the place of the files that `config` names.
    """
    check_consistent(config)
    named = (Inputs(", ".join(names), find_sources(names)) for names in (config.data, config.valid))
    train, valid = inputs or named
    check_apart(train.sources, valid.sources)
    _check_folder(folder)
    with contextlib.ExitStack() as stack:
        train = Inputs(train.origin, stack.enter_context(rereadable(train.sources)))
        valid = Inputs(valid.origin, stack.enter_context(rereadable(valid.sources)))
        stack.enter_context(_locked(folder, report))
        stamps = stamps_of([*train.sources, *valid.sources], config)
        if (earlier := _reusable(folder, config, stamps, overwrite)) is not None:
            _clear_scratch(folder)
            return earlier, "reused"
        with files.writing_errors(folder):
            was_resumed = _build(config, folder, train, valid, stamps, report)
        return Prepared.open(folder, verify=False), "resumed" if was_resumed else "prepared"


def stamps_of(sources: Sequence[Source], config: DataConfig) -> list[Any]:
    joined = [s for join in config.join for s in find_sources(join_parts(join)[:1], warn=False)]
    return [stamp for source in (*sources, *joined) for stamp in source.stamps()]


def check_apart(sources: Sequence[Source], valid: Sequence[Source]) -> None:
    trained = {path.resolve() for source in sources for path in source.paths}
    for source in valid:
        if any(path.resolve() in trained for path in source.paths):
            raise InputError(f"{source.origin} cannot serve for both training and validation.")


def _check_folder(folder: Path) -> None:
    is_taken = folder.is_file() or files.contents(folder)  # First: another process may mark it.
    is_ours = (folder / files.DATA_MARKER).exists() or files.stored_files(FORMAT.document(folder))
    if is_taken and not is_ours:
        raise InputError(f"{folder} is not empty, and is not prepared data. Choose another --out.")


@contextlib.contextmanager
def _locked(folder: Path, report: Report) -> Iterator[None]:
    """Lock the folder. A second process waits, and then finds the work done."""
    with files.writing_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / files.DATA_MARKER).touch()
        lock = files.lock_at(folder / ".lock")
        try:
            lock.acquire()
        except Timeout:
            report("Waiting for another process to prepare the data", 0)
            lock.acquire(timeout=-1)
    try:
        with files.writing_errors(folder):
            files.finish_switch(folder)
        yield
    finally:
        lock.release()


def _reusable(folder: Path, config: DataConfig, stamps: Any, overwrite: bool) -> Prepared | None:
    if not FORMAT.document(folder).exists():
        return None
    try:
        metadata = FORMAT.load_metadata(folder)
    except InputError as error:
        if overwrite:
            return None
        raise InputError(f"{error} Pass --overwrite to prepare it anew.") from None
    if not can_reuse(config, metadata):
        if overwrite:
            return None
        raise InputError(
            f"{folder} holds data that was prepared from other files or settings. Pass --overwrite "
            "to replace it, or another --out."
        )
    if metadata["sources"] != stamps or metadata["written_by"] != f"jagrec {__version__}":
        return None
    try:
        return Prepared.open(folder)
    except InputError as error:
        warnings.warn(f"{error} It is prepared anew.", stacklevel=1)
        return None


def _build(
    asked: DataConfig, folder: Path, train: Inputs, valid: Inputs, stamps: Any, report: Report
) -> bool:
    """Prepare the data, publish it atomically, and return whether that resumed earlier work."""
    config, scratch = with_event_columns(asked), folder / _SCRATCH
    if not _holds_only_staged_files(scratch):
        raise InputError(f"{scratch} is in the way, and jagrec did not write it. Move it away.")
    ready, was_resumed = ArrayFiles(scratch / "ready", {}), False
    if config.is_for_retrieval:
        check_consistent(config)
        shutil.rmtree(scratch, ignore_errors=True)
        ready.folder.mkdir(parents=True)
        (scratch / "state.json").write_text("{}")  # It marks the folder as ours.
        found = prepare_events(config, train, valid, ArrayFiles(scratch, {}), ready, report)
    else:
        check_labelled(config)
        config = _with_defaults(asked, bool(valid.sources))
        identity = json.loads(json.dumps([__version__, asdict(asked), stamps]))
        staged, was_resumed = resume_or_begin(scratch, config, train, valid, identity, report)
        staged.finish(report)
        found = _fit_and_write(staged, ready, report)
    if stamps_of([*train.sources, *valid.sources], config) != stamps:
        raise InputError(f"{train.origin} changed while it was read. Try again.")
    metadata = {"asked": asdict(asked), "sources": stamps, **found[0], "arrays": ready.index}
    FORMAT.write(ready.folder, metadata, lambda path: path.write_bytes(safetensors.save(found[1])))
    # If the document is lost or damaged, the marker still says whose these names are.
    same_names = [folder / path.name for path in ready.folder.iterdir()]
    earlier = files.stored_files(FORMAT.document(folder)) or same_names
    files.publish(ready.folder, folder, lambda _: earlier)
    _clear_scratch(folder)
    return was_resumed


def _fit_and_write(
    staged: Staged, ready: ArrayFiles, report: Report
) -> tuple[dict[str, Any], Arrays]:
    """Write labelled rows to `ready`. Returns the metadata and the tensors of the prepared data."""
    sources, notices = [*staged.train.sources, *staged.valid.sources], list(staged.notices)
    if staged.bad_rows.count:
        notices.append(staged.bad_rows.notice())
    if staged.bad_rows.count > staged.rows:
        raise InputError(f"most rows are bad, so skipping them will not do. {notices[-1]}")
    joined, join_notices = _matches(staged)
    split, split_notices = choose_split(staged)
    time = split.time_column if split.method == "time" else event_time(staged)
    fitted = fitting.fit(staged, split, _lookups(staged, sources), report)
    shutil.rmtree(ready.folder, ignore_errors=True)
    ready.folder.mkdir()
    unknown_shares = fitting.write(staged, split, fitted, time, ready, report)
    schema, features = staged.schema, fitted.features
    time_name = None if time is None else schema.names(TIME)[time]
    if schema.user and schema.item:
        item = schema.names(CATEGORICAL).index(schema.item)
        history = History.empty(time_name, item, features.label_means, features.label_scales)
        rows = {
            name: ready.mapped(f"train-{name}") for name in ("actors", "clock", "labels", "ids")
        }
        features = replace(features, history=history.with_rows(rows))
        if time is None:
            notices.append("events are taken in the order of the rows. For another, pass --time.")
    stored, arrays = features.to_stored()
    tasks = {label.task for label in schema.labels}
    resolved = staged.config.updated(
        {
            "label": [label.name for label in schema.labels],
            "task": tasks.pop() if len(tasks) == 1 else None,
            "min_count": fitted.min_count,
            "split": split_setting(staged, split),
        }
    )
    leaking = leaking_columns(staged.schema, ready)
    return {
        "settings": asdict(resolved),
        "split": None if staged.valid.sources else split.method,
        "features": stored,
        "notices": [*notices, *join_notices, *split_notices, *map(leakage_notice, leaking)],
        "giveaways": leaking,
        "side_tables": joined,
        "event_time": time_name,
        "learnt": learnt_from(staged.train.sources, staged.marks(), training_times(staged, time)),
        "skipped_rows": staged.bad_rows.count,
        "unknown_shares": unknown_shares,
    }, arrays


def _holds_only_staged_files(scratch: Path) -> bool:
    return all(_STAGED_FILE.fullmatch(path.name) for path in files.contents(scratch))


def _clear_scratch(folder: Path) -> None:
    """Delete the staged files, also those of a process that was killed just after publishing."""
    scratch = folder / _SCRATCH
    with files.writing_errors(folder):
        if (scratch / "state.json").exists() and _holds_only_staged_files(scratch):
            files.discard(scratch)
        files.sweep(folder)


def _with_defaults(config: DataConfig, has_valid: bool) -> DataConfig:
    config = replace(config, id_map=config.id_map or "vocabulary")
    if not has_valid:
        config = replace(config, valid_fraction=config.valid_fraction or _VALID_FRACTION)
    if config.id_map != "vocabulary":
        return replace(config, table_rows=config.table_rows or _HASHED_ROWS)
    return replace(config, unknown_rows=config.unknown_rows or 1)


def _lookups(staged: Staged, sources: Sequence[Source]) -> list[joins.Lookup]:
    """Return the joins that the model keeps, so that prediction needs only the ids."""
    paths = dict.fromkeys(path for source in sources for path in source.side_files)
    lookups = []
    for lookup in joins.read_lookups(paths):
        used = {n: cells for n, cells in lookup.columns.items() if n in staged.schema.features}
        lookups += [replace(lookup, columns=used)] if used else []
    return [*lookups, *staged.sides.lookups]


def _matches(staged: Staged) -> tuple[list[dict[str, Any]], list[str]]:
    """Return how many rows each side table has no key for, and notices of those."""
    found, notices, rows = [], [], staged.rows + staged.bad_rows.count
    sides = staged.sides
    for path, lookup, count in zip(sides.paths, sides.lookups, staged.unmatched, strict=True):
        if count >= rows:
            raise InputError(
                f"{path}: no key there is a {quoted(lookup.key)} of {staged.train.origin}."
            )
        found.append({"file": path.name, "key": lookup.key, "unmatched_rows": count})
        if count:
            notices.append(
                f"{path.name} has no row for the {quoted(lookup.key)} of {count:,} of {rows:,} "
                "rows. Its columns are empty there."
            )
    return found, notices

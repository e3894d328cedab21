"""Prepare data frames for training."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig, check_consistent
from jagrec.data.preparing.prepare import check_apart, prepare
from jagrec.data.preparing.staging import Inputs
from jagrec.data.reading.readers.frames import Frame, is_frame
from jagrec.data.reading.sources import Source, find_sources, rereadable
from jagrec.support.errors import InputError
from jagrec.support.files import temporary_folder
from jagrec.support.settings import as_list


@contextlib.contextmanager
def prepared_frames(
    data: Sequence[Any], valid: Sequence[Any], config: DataConfig, report: Report
) -> Iterator[Path]:
    """Prepare data frames and files in a private folder, which is deleted afterwards.

    `data` and `valid` take the place of those of `config`, and the stored settings have neither.
    """
    check_consistent(replace(config, valid=["frames"] if valid else []))
    if any(is_frame(one) and one is other for one in data for other in valid):
        raise InputError("one data frame cannot serve for both training and validation.")
    with temporary_folder() as scratch:
        folder = scratch / "prepared"
        with temporary_folder() as streams:
            parts = _inputs(data, "training", streams), _inputs(valid, "validation", streams)
            prepare(config, folder, report, overwrite=False, inputs=parts)
            del parts  # They map the streams' files, whose space would stay taken.
        yield folder


@contextlib.contextmanager
def inputs_of(data: Sequence[Any], valid: Sequence[Any]) -> Iterator[tuple[Inputs, Inputs]]:
    """Yield frames and files as sources that can be read several times."""
    with contextlib.ExitStack() as stack:
        streams = stack.enter_context(temporary_folder())
        parts = _inputs(data, "training", streams), _inputs(valid, "validation", streams)
        check_apart(parts[0].sources, parts[1].sources)
        train, held = (Inputs(p.origin, stack.enter_context(rereadable(p.sources))) for p in parts)
        yield train, held


def sources_of(data: Any, role: str) -> Sequence[Source]:
    """Return the sources of a frame, a file's name, or a list of those. Frames stay in memory."""
    return _inputs(frames_or_files(data, role), role, None).sources


def frames_or_files(given: Any, argument: str) -> list[Any]:
    sources = [] if given is None else as_list(given)
    for source in sources:
        if not is_frame(source) and not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"{argument} takes file names, or pandas, Polars, Arrow or DuckDB data, and got a "
                f"{type(source).__name__}. For a dict of columns, pass pyarrow.table(columns); "
                "for a list of dicts, pyarrow.Table.from_pylist(rows)."
            )
    if given is not None and not sources:
        raise InputError(f"{argument} is an empty list.")
    return sources


def _inputs(items: Sequence[Any], role: str, scratch: Path | None) -> Inputs:
    names, sources = [], []
    for are_frames, run in itertools.groupby(enumerate(items), lambda pair: is_frame(pair[1])):
        if not are_frames:
            paths = DataConfig().updated({"data": [os.fspath(path) for _, path in run]}).data
            names += paths
            sources += find_sources(paths)
            continue
        for index, item in run:
            names.append(f"the {role} frame" if len(items) == 1 else f"{role} frame {index}")
            frame = Frame(item, names[-1], scratch and scratch / f"{role}-{index}")
            sources.append(Source(names[-1], [], frame.read))
    return Inputs(", ".join(names), sources)

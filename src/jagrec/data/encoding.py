"""Read files with features that were fitted on other files."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.columns.ids import IdReader
from jagrec.data.columns.parser import Parser
from jagrec.data.columns.quantities import TimeReader
from jagrec.data.columns.schema import LABEL, WEIGHT, Schema
from jagrec.data.columns.speller import Speller
from jagrec.data.config import DataConfig, ReadOptions
from jagrec.data.features import Features
from jagrec.data.preparing.array_files import ArrayFiles
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block
from jagrec.data.reading.sources import Source, find_sources
from jagrec.support.errors import InputError, quoted
from jagrec.support.files import temporary_folder, writing_errors

FEWEST_FOR_NOTICE = 50


def encode_sources(
    features: Features,
    speller: Speller,
    sources: Sequence[Source],
    options: ReadOptions,
    bad_rows: BadRows,
    labels: Literal["required", "optional", "ignored"],
    keep: Sequence[str] = (),
) -> Iterator[tuple[Block, Arrays]]:
    """Yield each block with its model inputs, and with the labels and weights that the first has.

    If labels are ignored, blank rows are kept, so that every row gets a prediction.
    """
    schema = features.schema
    targets: tuple[str, ...] | None = () if labels == "ignored" else None
    expected = schema.expected._replace(only_examples=labels != "ignored")
    needed = [
        *schema.join_keys,
        *schema.features,
        *(schema.names(LABEL) if labels == "required" else ()),
        *keep,
    ]
    for source in sources:
        parser = Parser(schema, IdReader(speller), bad_rows, TimeReader(options.date_order))
        rows, unfamiliar = 0, schema.features
        for block in source.blocks(options, expected, needed, features.lookups):
            if targets is None:
                targets = _target_kinds_in(block, schema, labels == "required")
            arrays = features.encode(parser.parse(block, targets))
            rows += len(arrays["ids"])
            if unfamiliar:
                unfamiliar = [name for name in features.unfamiliar(arrays) if name in unfamiliar]
            yield block, arrays
        warn_of_unfamiliar(source.origin, rows, unfamiliar)
    if bad_rows.count:
        warnings.warn(bad_rows.notice(), stacklevel=1)


def encode_files(features: Features, config: DataConfig) -> tuple[Arrays, str]:
    """Return all rows of `config.data`, mapped from nameless scratch files; and a fingerprint."""
    sources, bad_rows = find_sources(config.data), BadRows(config.skip_bad_rows)
    blocks = encode_sources(features, features.speller, sources, config, bad_rows, "optional")
    with temporary_folder() as scratch:
        files = ArrayFiles(scratch, {})
        for _, arrays in blocks:
            arrays.setdefault("labels", no_labels(features, len(arrays["ids"])))
            with writing_errors(files.folder):
                files.append_rows(arrays)
        if not files.index:
            raise InputError(f"{', '.join(config.data)}: there are no rows.")
        return {name: files.mapped(name) for name in files.index}, repr(files.index)


def no_labels(features: Features, rows: int) -> np.ndarray:
    count = len(features.label_means)
    return np.full((rows, count) if count > 1 else rows, np.nan, np.float32)


def warn_of_unfamiliar(origin: str, rows: int, columns: Sequence[str]) -> None:
    if columns and rows >= FEWEST_FOR_NOTICE:
        warnings.warn(
            f"{origin}: in all {rows:,} rows, these columns are empty or have values that the "
            f"model does not know: {', '.join(map(quoted, columns))}.",
            stacklevel=1,
        )


def _target_kinds_in(block: Block, schema: Schema, needs_labels: bool) -> tuple[str, ...]:
    if not needs_labels and block.name_for(schema.names(LABEL)[0]) is None:
        return ()
    if (weight := schema.names(WEIGHT)) and block.name_for(weight[0]) is None:
        message = f"has no column {quoted(weight[0])}, so all rows count the same."
        warnings.warn(f"{block.origin} {message}", stacklevel=1)
        return (LABEL,)
    return LABEL, WEIGHT

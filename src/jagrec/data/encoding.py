"""Read files with features that were fitted on other files."""

import itertools
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jagrec.data.columns.parser import Parser
from jagrec.data.columns.schema import LABEL, WEIGHT, Schema
from jagrec.data.columns.speller import Speller
from jagrec.data.config import DataConfig, ReadOptions
from jagrec.data.features import Arrays, Features
from jagrec.data.preparing.arrays import ArrayFiles
from jagrec.data.reading import joins
from jagrec.data.reading.block import Block
from jagrec.data.reading.scanning import BadRows, checked, without_blank_rows
from jagrec.data.reading.sources import Source, find_sources
from jagrec.support.errors import InputError, quoted
from jagrec.support.files import writing_errors

_FEWEST_FOR_NOTICE = 50


def encoded(
    features: Features,
    blocks: Iterator[Block],
    origin: str,
    parser: Parser,
    keep: Sequence[str] = (),
    may_be_empty: bool = False,
) -> Iterator[tuple[Block, Arrays]]:
    """Each block with its model inputs. Warns of columns in which the model knows nothing."""
    needed = [*features.schema.features, *features.schema.names(*parser.answers), *keep]
    joined = (joins.joined(block, features.lookups) for block in blocks)
    rows, unfamiliar = 0, None
    for block in checked(joined, origin, needed, may_be_empty):
        arrays = features.encode(parser.parse(block))
        rows += len(arrays["ids"])
        if unfamiliar is None or unfamiliar:
            found = features.unfamiliar(arrays)
            unfamiliar = found if unfamiliar is None else [n for n in unfamiliar if n in found]
        yield block, arrays
    if unfamiliar and rows >= _FEWEST_FOR_NOTICE:
        warnings.warn(
            f"{origin}: in all {rows:,} rows, these columns are empty or have values that the "
            f"model does not know: {', '.join(map(quoted, unfamiliar))}.",
            stacklevel=1,
        )


def examples(
    features: Features,
    speller: Speller,
    sources: Sequence[Source],
    options: ReadOptions,
    bad_rows: BadRows,
    needs_labels: bool = True,
) -> Iterator[Arrays]:
    """Blocks of encoded rows, with the labels and weights that the first file has."""
    schema, answers = features.schema, None
    for source in sources:
        blocks = map(without_blank_rows, source.blocks(options, schema.expected))
        first = list(itertools.islice(blocks, 1))
        if answers is None and first:
            answers = _answers_in(first[0], schema, needs_labels)
        parser = Parser(schema, bad_rows, answers or (), options.date_order, speller=speller)
        whole = itertools.chain(first, blocks)
        for _, arrays in encoded(features, whole, source.origin, parser, (), source.may_be_empty):
            yield arrays
    if bad_rows.count:
        warnings.warn(bad_rows.notice(), stacklevel=1)


def encode_files(features: Features, config: DataConfig) -> tuple[Arrays, str]:
    """All rows of `config.data`, mapped from scratch files that have no name; and a fingerprint."""
    sources, bad_rows = find_sources(config.data), BadRows(config.skip_bad_rows)
    with tempfile.TemporaryDirectory(prefix="jagrec-", ignore_cleanup_errors=True) as scratch:
        files = ArrayFiles(Path(scratch), {})
        for arrays in examples(features, features.speller, sources, config, bad_rows, False):
            arrays.setdefault("labels", np.full(len(arrays["ids"]), np.nan, np.float32))
            with writing_errors(files.folder):
                _append(files, arrays)
        if not files.index:
            raise InputError(f"{', '.join(config.data)}: there are no rows.")
        return {name: files.mapped(name) for name in files.index}, repr(files.index)


def _append(files: ArrayFiles, arrays: Arrays) -> None:
    for name, values in sorted(arrays.items()):  # Bounds come before the items that they count.
        if name.startswith("bounds") and name in files.index:
            values = values[1:] + files.rows(name.replace("bounds", "items"))
        files.append(name, values)


def _answers_in(block: Block, schema: Schema, needs_labels: bool) -> list[str]:
    if not needs_labels and block.name_for(schema.names(LABEL)[0]) is None:
        return []
    if (weight := schema.names(WEIGHT)) and block.name_for(weight[0]) is None:
        message = f"has no column {quoted(weight[0])}, so all rows count the same."
        warnings.warn(f"{block.origin} {message}", stacklevel=1)
        return [LABEL]
    return [LABEL, WEIGHT]

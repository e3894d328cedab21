"""Read columns of vectors: typed lists, or numbers with any usual separator."""

import numpy as np
from pyarrow import compute

from jagrec.data.columns import text
from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.schema import Column
from jagrec.data.values import tokens
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.base import Values
from jagrec.data.values.numbers import MISSING, Numbers

MOST_ELEMENTS = 4096


def read_vectors(reader: BlockReader, column: Column) -> np.ndarray:
    """Return [rows, dim], with NaN in all of a missing vector."""
    block, name = reader.block, column.name
    if column.encoder and block.name_for(name := text.encoded_name(name)) is None:
        return text.encoder_named(column.encoder).vectors(text.texts_of(block.values(column.name)))
    rows, (elements, kinds) = _elements(block.values(name))
    lengths, filled, good = (
        np.bincount(of, minlength=len(block))
        for of in (rows, rows[kinds != MISSING], rows[~np.isnan(elements)])
    )
    reader.refuse((name,), (filled > 0) & (good < lengths), "but a vector has only finite numbers")
    cause = f"but the column's vectors have {column.dim:,} numbers"
    reader.refuse((name,), (filled > 0) & (lengths != column.dim), cause)
    vectors, is_whole = np.full((len(block), column.dim), np.nan, np.float32), lengths == column.dim
    vectors[is_whole] = elements[is_whole[rows]].reshape(-1, column.dim)
    return vectors


def usual_length(values: Values) -> int:
    """Return the length that most vectors have, or 0 if there is none."""
    rows, (_, kinds) = _elements(values)
    lengths = np.bincount(rows[kinds != MISSING])
    return int(np.bincount(lengths[lengths > 0], minlength=1).argmax())


def _elements(values: Values) -> tuple[np.ndarray, Numbers]:
    """Return each element's row, ascending, and the elements."""
    items = values.flattened()
    if items is not None and items.are_lists[items.rows].all():
        return items.rows, items.values.numbers(".")
    cells = tokens.clean(values.texts()).cells.to_arrow() if items is None else values.shown()
    # Beside bars or semicolons, a comma is a decimal mark.
    pointed = compute.replace_substring(cells, ",", ".")
    cells = compute.if_else(compute.match_substring_regex(cells, "[|;]"), pointed, cells)
    spaced = compute.ascii_trim_whitespace(
        compute.replace_substring_regex(cells, r"[][(){},;|]", " ")
    )
    items = ArrowValues(compute.ascii_split_whitespace(spaced)).flattened()
    assert items is not None
    return items.rows, items.values.numbers(".")

"""Score files block by block, so that their size does not matter."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from jagrec.data.columns.parser import Parser
from jagrec.data.columns.schema import LABEL, WEIGHT, Schema
from jagrec.data.config import ReadOptions
from jagrec.data.features import Arrays
from jagrec.data.reading import joins
from jagrec.data.reading.block import Block
from jagrec.data.reading.scanning import BadRows, checked, without_blank_rows
from jagrec.data.reading.sources import Source
from jagrec.errors import InputError, quoted
from jagrec.inference.known_ids import speller_for
from jagrec.inference.tabular_model import TabularModel

PREDICTION = "prediction"
_FEWEST_FOR_NOTICE = 50


def encoded(
    model: TabularModel,
    blocks: Iterator[Block],
    origin: str,
    parser: Parser,
    keep: Sequence[str] = (),
    may_be_empty: bool = False,
) -> Iterator[tuple[Block, Arrays]]:
    features = model.features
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


def evaluate(
    model: TabularModel, sources: Sequence[Source], options: ReadOptions, skip_bad_rows: bool
) -> dict[str, Any]:
    schema, bad_rows = model.features.schema, BadRows(skip_bad_rows)
    metrics, rows, speller = model.task.new_metrics(), 0, speller_for(model)
    answers: list[str] = []
    for source in sources:
        blocks = map(without_blank_rows, source.blocks(options, schema.expected))
        first = list(itertools.islice(blocks, 1))
        answers = answers or [n for block in first for n in _answers_in(block, schema)]
        parser = Parser(schema, bad_rows, answers, options.date_order, speller=speller)
        whole = itertools.chain(first, blocks)
        for _, arrays in encoded(model, whole, source.origin, parser, (), source.may_be_empty):
            model.measure(arrays, metrics)
            rows += len(arrays["labels"])
    if bad_rows.count:
        warnings.warn(bad_rows.notice(), stacklevel=1)
    return {
        **metrics.compute(),
        "rows": rows,
        "skipped_rows": bad_rows.count,
        "trained_on_generated_data": model.trained_on_generated_data,
    }


def predict(
    model: TabularModel,
    sources: Sequence[Source],
    options: ReadOptions,
    keep: Sequence[str],
    keeps_types: bool,
) -> Iterator[pa.Table]:
    """The columns of `keep`, as they were written, and a prediction for each row, in order."""
    if PREDICTION in keep:
        raise InputError(f"--keep {PREDICTION} would give two columns of that name. Rename it.")
    schema, speller = model.features.schema, speller_for(model)
    for source in sources:
        parser = Parser(schema, BadRows(None), (), options.date_order, speller=speller)
        blocks = source.blocks(options, schema.expected)
        for block, arrays in encoded(
            model, blocks, source.origin, parser, keep, source.may_be_empty
        ):
            if len(block):
                kept = {name: _kept(block, name, keeps_types) for name in keep}
                yield pa.table({**kept, PREDICTION: model.predict(arrays)})


def _answers_in(block: Block, schema: Schema) -> list[str]:
    if (weight := schema.names(WEIGHT)) and block.name_for(weight[0]) is None:
        message = f"has no column {quoted(weight[0])}, so all rows count the same."
        warnings.warn(f"{block.origin} {message}", stacklevel=1)
        return [LABEL]
    return [LABEL, WEIGHT]


def _kept(block: Block, name: str, keeps_type: bool) -> pa.Array:
    if keeps_type and (spelling := block.name_for(name) or "") in block.typed:
        return block.typed[spelling]
    return block.cells(name).shown()

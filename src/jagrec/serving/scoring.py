"""Score files block by block, so that their size does not matter."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from jagrec.data.columns.parser import Parser
from jagrec.data.config import ReadOptions
from jagrec.data.encoding import encoded, examples
from jagrec.data.reading.block import Block
from jagrec.data.reading.scanning import BadRows
from jagrec.data.reading.sources import Source
from jagrec.serving.known_ids import speller_for
from jagrec.serving.tabular_model import TabularModel
from jagrec.support.errors import InputError

PREDICTION = "prediction"


def evaluate(
    model: TabularModel, sources: Sequence[Source], options: ReadOptions, skip_bad_rows: bool
) -> dict[str, Any]:
    bad_rows, metrics, rows = BadRows(skip_bad_rows), model.task.new_metrics(), 0
    for arrays in examples(model.features, speller_for(model), sources, options, bad_rows):
        model.measure(arrays, metrics)
        rows += len(arrays["labels"])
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
            model.features, blocks, source.origin, parser, keep, source.may_be_empty
        ):
            if len(block):
                kept = {name: _kept(block, name, keeps_types) for name in keep}
                yield pa.table({**kept, PREDICTION: model.predict(arrays)})


def _kept(block: Block, name: str, keeps_type: bool) -> pa.Array:
    if keeps_type and (spelling := block.name_for(name) or "") in block.typed:
        return block.typed[spelling]
    return block.cells(name).shown()

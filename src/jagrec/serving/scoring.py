"""Score files block by block, so that their size does not matter."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from jagrec.data.config import ReadOptions
from jagrec.data.encoding import encode_sources
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block
from jagrec.data.reading.sources import Source
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.serving.known_ids import speller_for
from jagrec.support.errors import InputError
from jagrec.tasks.ranking.model import RankingModel

PREDICTION = "prediction"


def evaluate(
    model: RankingModel, sources: Sequence[Source], options: ReadOptions, skip_bad_rows: bool
) -> dict[str, Any]:
    bad_rows, metrics, rows = BadRows(skip_bad_rows), model.new_metrics(), 0
    features, speller = model.features, speller_for(model)
    for _, arrays in encode_sources(features, speller, sources, options, bad_rows, "required"):
        model.measure(arrays, metrics)
        rows += len(arrays["labels"])
    return {
        **metrics.compute(),
        "rows": rows,
        "skipped_rows": bad_rows.count,
        "trained_on_generated_data": model.trained_on_generated_data,
    }


def predict(
    model: RankingModel,
    sources: Sequence[Source],
    options: ReadOptions,
    keep: Sequence[str],
    keeps_types: bool,
) -> Iterator[pa.Table]:
    """Yield the columns of `keep`, as they were written, and each row's prediction, in order."""
    if PREDICTION in keep:
        raise InputError(f"--keep {PREDICTION} would give two columns of that name. Rename it.")
    speller, bad_rows = speller_for(model), BadRows(None)
    blocks = encode_sources(model.features, speller, sources, options, bad_rows, "ignored", keep)
    for block, arrays in blocks:
        if len(block):
            kept = {name: _kept(block, name, keeps_types) for name in keep}
            yield pa.table({**kept, PREDICTION: model.predict(arrays)})


def _kept(block: Block, name: str, keeps_type: bool) -> pa.Array:
    values = block.values(name)
    return values.original if keeps_type and isinstance(values, ArrowValues) else values.shown()

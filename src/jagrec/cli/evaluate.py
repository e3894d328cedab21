from typing import Any

from jagrec.cli.common import GENERATED_MODEL, Data, Json, Model, show
from jagrec.cli.flags import READING, SKIPPING, with_flags
from jagrec.data.config import DataConfig
from jagrec.launch import launcher


@with_flags(SKIPPING | READING)
def evaluate(model: Model, data: Data, flags: dict[str, Any], as_json: Json = False) -> None:
    """Measure a model on labelled files."""
    launcher.tune()
    from jagrec.data.reading.sources import find_sources
    from jagrec.serving import scoring
    from jagrec.serving.tabular_model import TabularModel
    from jagrec.training.display import describe_quality

    options, loaded = DataConfig().updated(flags), TabularModel.load(model)
    result = scoring.evaluate(loaded, find_sources(data), options, options.skip_bad_rows)
    rows = {"Rows": f"{result['rows']:,}", **describe_quality(result)}
    if result["trained_on_generated_data"]:
        rows["Note"] = GENERATED_MODEL
    show(result, rows, as_json)

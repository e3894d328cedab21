from typing import Any

from jagrec.cli import process
from jagrec.cli.common import GENERATED_MODEL, Data, Events, Json, Model, Seen, show
from jagrec.cli.flags import READING, SKIPPING, ModelFactory, with_flags
from jagrec.data.config import DataConfig
from jagrec.launch import launcher


@with_flags(READING | SKIPPING)
def evaluate(
    *,
    model: Model,
    data: Data,
    seen: Seen = "auto",
    events: Events = None,
    factory: ModelFactory = None,
    flags: dict[str, Any],
    as_json: Json = False,
) -> None:
    """Measure a model on labelled files; or a retrieval model, on the events that came next."""
    launcher.tune()
    with process.importing():
        from jagrec.data.reading.sources import find_sources
        from jagrec.serving.model_folder import load_model
        from jagrec.training.display import describe_metrics

    options, loaded = DataConfig().updated(flags), load_model(model, factory)
    loaded = loaded.with_events(find_sources(events), options) if events else loaded
    result = loaded.evaluate(find_sources(data), options, seen)
    result["trained_on_generated_data"] = loaded.trained_on_generated_data
    measured = {name: value for name, value in result.items() if name in loaded.titles}
    rows = {"Rows": f"{result['rows']:,}", **describe_metrics(measured, loaded.titles)}
    if "verdict" in result:
        rows["Users"] = "{scored_users:,} scored; {unknown_users:,} have no history".format(
            **result
        )
        for name, found in result["baselines"].items():
            rows[f"Baseline: {name.replace('_', ' ')}"] = f"NDCG@10 {found['ndcg@10']:.4f}"
        rows["Verdict"] = result["verdict"]
    if result["trained_on_generated_data"]:
        rows["Note"] = GENERATED_MODEL
    show(result, rows, as_json)

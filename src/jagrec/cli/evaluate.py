from jagrec.cli.common import GENERATED_MODEL, Data, Json, Model, show


def evaluate(model: Model, data: Data, as_json: Json = False) -> None:
    """Measure a model on labelled files."""
    from jagrec.inference import scoring
    from jagrec.inference.click_model import ClickModel
    from jagrec.training.display import describe_quality

    result = scoring.evaluate(ClickModel.load(model), data)
    rows = {"Rows": f"{result['rows']:,}", **describe_quality(result)}
    if result["trained_on_generated_data"]:
        rows["Note"] = GENERATED_MODEL
    show(result, rows, as_json)

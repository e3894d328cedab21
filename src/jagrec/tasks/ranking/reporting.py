"""What a ranking run says about its data: before training, in the summary and in the report."""

from collections.abc import Iterator, Sequence

from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, NUMERIC, TIME
from jagrec.support.errors import printable
from jagrec.tasks.ranking.dataset import Dataset
from jagrec.tasks.task import Chart, Line, Results, Section

_HELD_OUT = {"time": "the latest rows", "tail": "the last rows", "random": "random rows"}


def introduction(dataset: Dataset) -> Iterator[str]:
    prepared, schema = dataset.prepared, dataset.prepared.features.schema
    for notice in prepared.metadata["notices"]:
        yield f"warning: {notice}"
    for kind in NUMERIC, CATEGORICAL, MULTI_VALUED, TIME:
        if names := [printable(name) for name in schema.names(kind)]:
            yield f"{kind.capitalize()} ({len(names)}): {printable(', '.join(names), 160)}"
    if not dataset.names:
        yield "No DATA was given, so these are generated rows."
    if dataset.note:
        yield dataset.note
    if held_out := _HELD_OUT.get(prepared.metadata.get("split") or ""):
        yield f"Holding out {held_out} for validation."
    labels = prepared.parts["valid"]["labels"]
    if schema.task == "binary" and labels.min() == labels.max():
        yield "warning: all validation rows have one label, so AUC and NE are undefined."


def summary(metadata: Results) -> dict[str, str]:
    names = metadata["data"]
    rows = {
        "Data": "generated click log, not real data" if names == "generated" else "\n".join(names)
    }
    if metadata["best_reachable_auc"] is not None:
        rows["Data"] += (
            f"\nAUC best reachable on this generated data: {metadata['best_reachable_auc']:.4f}"
        )
    if metadata["skipped_rows"]:
        rows["Bad rows"] = f"{metadata['skipped_rows']:,} bad ones skipped"
    if metadata["giveaways"]:
        rows["Gives the label away"] = ", ".join(map(printable, metadata["giveaways"]))
    return rows


def sections(dataset: Dataset, calibration: Sequence[tuple[float, float]]) -> list[Section]:
    prepared = dataset.prepared
    ends = [min(map(min, calibration)), max(map(max, calibration))]
    lines = [
        Line("tenths of the validation rows", calibration),
        Line("perfect", [(end, end) for end in ends], is_reference=True),
    ]
    notices = list(prepared.metadata["notices"])
    if not dataset.names:
        notices.append("This run used a generated click log. It says nothing about real data.")
    columns = [
        (column.name, column.kind, column.reason) for column in prepared.features.schema.columns
    ]
    return [
        Section(
            "Calibration", charts=[Chart("The kept model", "mean prediction", "mean label", lines)]
        ),
        Section(
            "Columns", notices=notices, header=["Column", "Read as", "Because of"], rows=columns
        ),
        _unknown_ids(dataset),
    ]


def _unknown_ids(dataset: Dataset) -> Section:
    prepared, settings = dataset.prepared, dataset.prepared.settings
    if settings.id_map == "hash":
        return Section("Ids", "Ids are hashed to their rows.")
    if settings.id_map != "vocabulary":
        return Section(
            "Ids", f"Ids get their rows during training, from {settings.id_map} id maps."
        )
    text = (
        f"An id has a row of its own from a count of {settings.min_count}, while the table has "
        "room. The others share its rows for unknown ids."
    )
    shares = prepared.metadata["unknown_shares"].values()
    rows = [
        [name, *(f"{part[i]:.1%}" if part else "" for part in shares)]
        for i, name in enumerate(prepared.features.id_columns)
    ]
    return Section(
        "Ids", text, header=["Column", "Unknown in training", "in validation"], rows=rows
    )

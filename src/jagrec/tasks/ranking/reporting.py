"""What a ranking run says about its data: before training, in the summary and in the report."""

from collections.abc import Iterator, Mapping

from jagrec.data.columns.schema import (
    CATEGORICAL,
    HISTORY,
    MULTI_VALUED,
    NUMERIC,
    TEXT,
    TIME,
    VECTOR,
)
from jagrec.support.errors import printable
from jagrec.tasks.ranking.dataset import Dataset
from jagrec.tasks.ranking.review import KNOWN, NEW, Review
from jagrec.tasks.task import Chart, Line, Results, Section, figure

_SHOWN_COLUMNS = 5
_HELD_OUT = {"time": "the latest rows", "tail": "the last rows", "random": "random rows"}


def introduction(dataset: Dataset) -> Iterator[str]:
    prepared, schema = dataset.prepared, dataset.prepared.features.schema
    for notice in prepared.metadata["notices"]:
        yield f"warning: {notice}"
    for kind in NUMERIC, CATEGORICAL, MULTI_VALUED, TIME, TEXT, HISTORY, VECTOR:
        if names := [printable(one.name) for one in schema.columns if one.shown_kind == kind]:
            yield f"{kind.capitalize()} ({len(names)}): {printable(', '.join(names), 160)}"
    if not dataset.names:
        yield "No DATA was given, so these are generated rows."
    if dataset.note:
        yield dataset.note
    if held_out := _HELD_OUT.get(prepared.metadata.get("split") or ""):
        yield f"Holding out {held_out} for validation."
    labels = prepared.parts["valid"]["labels"]
    if [one.is_binary for one in schema.labels] == [True] and labels.min() == labels.max():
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


def closing_rows(review: Review) -> dict[str, str]:
    objective = review.kept.objective
    key = objective.quality_metric
    title, rows = objective.titles[key], {}
    if fresh := review.with_fresh_events:
        rows["With fresh events"] = (
            f"{title} {figure(fresh[key])}, if given all events up to each row"
        )
    if NEW in review.by_novelty:
        parts = [pair for pair in review.by_novelty.items() if pair[0] in (KNOWN, NEW)]
        rows["By novelty"] = f"{title} " + "; ".join(
            f"{figure(found[key])} with {name} ({found['share']:.0%})" for name, found in parts
        )
    if review.over_time:
        rows["Over time"] = f"{title} " + ", ".join(
            figure(one[key]) for one in review.over_time.values()
        )
    first = list(review.importance.items())[:_SHOWN_COLUMNS]
    falls = (f"{printable(name, 40)} {figure(found[key])}" for name, found in first)
    rows["Columns that matter"] = f"{', '.join(falls)}: the fall in {title} if shuffled"
    if review.findings:
        rows["Looks wrong"] = "\n".join(review.findings)
    return rows


def sections(dataset: Dataset, review: Review) -> list[Section]:
    prepared, kept = dataset.prepared, review.kept
    notices, titles = list(prepared.metadata["notices"]), kept.objective.titles
    if not dataset.names:
        notices.append("This run used a generated click log. It says nothing about real data.")
    columns = [(one.name, one.shown_kind, one.reason) for one in prepared.features.schema.columns]
    charts = []
    for target, metrics in zip(kept.objective.targets, kept.measurement.by_label, strict=True):
        if curve := metrics.calibration_curve():
            ends = [min(map(min, curve)), max(map(max, curve))]
            perfect = Line("perfect", [(end, end) for end in ends], is_reference=True)
            lines = [Line("tenths of the validation rows", curve), perfect]
            charts.append(Chart(target.name, "mean prediction", "mean label", lines))
    rivals = {name.replace("_", " "): found.results for name, found in review.baselines.items()}
    order = prepared.metadata.get("event_time") or "their order in the files"
    tables = [
        (
            "Baselines",
            "On the same rows, from the same features.",
            {"the model": kept.results} | rivals,
        ),
        (
            "Importance",
            "How much worse each metric gets if the column is shuffled among the rows.",
            review.importance,
        ),
        (
            "New and known ids",
            "An id is new if training gave it no row of its own.",
            review.by_novelty,
        ),
        ("Over time", f"The validation rows in equal parts, by {order}.", review.over_time),
    ]
    return [
        *(_table(title, text, rows, titles) for title, text, rows in tables if rows),
        Section("Calibration", charts=charts),
        Section(
            "Columns",
            notices=[*notices, *review.findings],
            header=["Column", "Read as", "Because of"],
            rows=columns,
        ),
        _unknown_ids(dataset),
    ]


def _table(
    title: str, text: str, rows: Mapping[str, Results], titles: Mapping[str, str]
) -> Section:
    header = ["", *(titles.get(key, "Share of rows") for key in next(iter(rows.values())))]
    cells = [[name, *map(figure, found.values())] for name, found in rows.items()]
    return Section(title, text, header=header, rows=cells)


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

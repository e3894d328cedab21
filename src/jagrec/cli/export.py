from pathlib import Path
from typing import Annotated

import typer

from jagrec.cli.common import Json, Model, show, size_text
from jagrec.cli.flags import ModelFactory, split_names
from jagrec.support.errors import InputError

_MOST_LISTED_FILES = 4


def export(
    model: Model,
    more: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="fp32|fp16|bf16|int8|int4|int2", help="Of the tables. By default, as they are."
        ),
    ] = None,
    format: Annotated[
        str,
        typer.Option(
            metavar="safetensors|pt2|torchscript|onnx|parquet",
            help="The first is a MODEL. The last has only vectors, with their ids.",
        ),
    ] = "safetensors",
    factory: ModelFactory = None,
    table: Annotated[
        list[str] | None, typer.Option(metavar="COL,...", help="For parquet. By default, all.")
    ] = None,
    index: Annotated[
        bool, typer.Option("--index", help="For retrieval: add a FAISS index, and measure it.")
    ] = False,
    recall: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="The share of the exact lists that it finds.  [default: 0.95]"
        ),
    ] = None,
    since: Annotated[
        Path | None,
        typer.Option(metavar="RUN|MODEL", help="Write a delta: only what has changed since this."),
    ] = None,
    apply: Annotated[
        list[Path] | None,
        typer.Option(metavar="DELTA...", help="Write the model with these deltas, in this order."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an export.")] = False,
    as_json: Json = False,
) -> None:
    """Write a model for serving, perhaps quantized, and check it against its source."""
    from jagrec.serving.delta_export import apply_deltas, export_delta
    from jagrec.serving.export import RECALL, export

    tables = split_names(table or [])
    recall = RECALL if index and recall is None else recall
    if more and len(apply or ()) != 1:
        raise InputError(f"{more[0]} is one name too many. Deltas all follow one --apply.")
    if apply and (since or dtype or recall or tables or format != "safetensors"):
        raise InputError("--apply gives a MODEL as its deltas have it. Convert that afterwards.")
    if since and (tables or format != "safetensors"):
        raise InputError("a delta is for a MODEL, so --since takes no --format or --table.")
    if apply:
        result = apply_deltas(model, [*apply, *(more or ())], out, overwrite)
    elif since:
        result = export_delta(model, since, out, dtype, overwrite, factory, recall)
    else:
        result = export(model, out, dtype, format, tables, overwrite, factory, recall)
    names = sorted(result["files"], key=result["files"].get, reverse=True)
    listed = ", ".join(
        [*names[:_MOST_LISTED_FILES], "..."] if names[_MOST_LISTED_FILES:] else names
    )
    rows = {"Folder": f"{out}: {listed}", "Size": size_text(sum(result["files"].values()))}
    if "version" in result:
        rows["Version"] = " to ".join(result[key] for key in ("base", "version") if key in result)
    if "changed_rows" in result:
        rows["Changes"] = (
            "{changed_rows:,} table rows as {dtype}; ids: {added_ids:,} added, {removed_ids:,} "
            "removed"
        ).format(**result)
    if "table_bytes" in result:
        after, before = size_text(result["table_bytes"]), size_text(result["source_table_bytes"])
        rows["Tables"] = f"{after} as {result['dtype']}, from {before}"
    if "lists_in_common" in result:
        rows["Top 10"] = (
            "{lists_in_common:.1%} as the source's, for {checked_users:,} users".format(**result)
        )
    if "index" in result:
        rows["Index"] = (
            "recall@10 {recall@10:.3f} for {measured_users:,} users, probing {probes:,} of "
            "{clusters:,} clusters; {speed_over_exact:.1f} times the speed of the exact search"
        ).format(**result["index"])
    if "largest_difference" in result:
        rows["Largest difference"] = (
            "{largest_difference:.1e} from the source's predictions on {checked_rows} random rows; "
            "{largest_difference_by_format:.1e} of it by the format"
        ).format(**result)
    show(result, rows, as_json)

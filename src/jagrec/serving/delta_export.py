"""`jagrec export --since` and `--apply`: write what has changed, or a model with its deltas."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from jagrec.deltas.folder import FORMAT, Delta, is_delta
from jagrec.models.config import is_users_own
from jagrec.models.features import Factory
from jagrec.serving import formats
from jagrec.serving.export import check_choices, check_folder, export, keeps_version
from jagrec.serving.model_deltas import TABLE, applied, delta_between, quantized, table_dtype_in
from jagrec.serving.model_folder import Stored, metadata_in, read_document, version_in
from jagrec.support import files
from jagrec.support.errors import InputError

CHANGES = Path(
    files.CONTINUATION, "changes"
)  # In a RUN: its delta from the run that it went on from.
_OF_AN_INDEX = "retrieval/centroids", "retrieval/clusters"


def export_delta(
    source: Path,
    since: Path,
    out: Path,
    dtype: str | None,
    overwrite: bool,
    factory: Factory | str | None = None,
    recall: float | None = None,
) -> dict[str, Any]:
    """Write the delta that makes the export of `source` from that of `since`.

    The type of the tables and the index are by default those of `since`.
    """
    check_choices(dtype, "safetensors")
    old, new = read_document(since), read_document(source)
    dtype = dtype or table_dtype_in(old)
    formats.check_supported("safetensors", dtype)
    if version_in(old) == version_in(new):
        raise InputError(f"{source} and {since} are the same version, so nothing has changed.")
    if old.get("task") != new.get("task"):
        raise InputError(f"{source} and {since} are models for different tasks.")
    if recall is None and "index" in old:
        recall = old["index"]["wanted_recall"]
    check_folder(source, out, "delta", overwrite=True)
    with contextlib.ExitStack() as stack:

        def exported(folder: Path, recall: float | None) -> Stored:
            made = stack.enter_context(files.temporary_folder()) / "model"
            export(folder, made, dtype, "safetensors", (), False, factory, recall)
            return Stored.read(made)

        delta = None if recall else _recorded(source, old, new, dtype)
        if delta is None:
            base = Stored.read(since) if dtype == table_dtype_in(old) else exported(since, None)
            # Whatever index the base has, it gets the new one whole.
            others = {k: v for k, v in base.tensors.items() if k not in _OF_AN_INDEX}
            delta = delta_between(base._replace(tensors=others), exported(source, recall))
        if not (is_delta(out) and _holds(out, delta)):  # A job may be run again.
            check_folder(source, out, "delta", overwrite)
        delta.write(out)
    tables = [one for name, one in delta.changes.items() if TABLE.fullmatch(name)]
    return _result(out, "delta", dtype) | {
        "base": delta.base,
        "version": delta.version,
        "changed_rows": sum(len(one if isinstance(one, Tensor) else one.rows) for one in tables),
        **{
            f"{kind}_ids": sum(len(ids[kind]) for ids in delta.ids.values())
            for kind in ("added", "removed")
        },
    }


def apply_deltas(
    source: Path, deltas: Sequence[Path], out: Path, overwrite: bool
) -> dict[str, Any]:
    """Write the model with these deltas, in this order, as one MODEL."""
    check_folder(source, out, "safetensors", overwrite=True)
    stored = Stored.read(source)
    for folder in deltas:
        step = applied(stored, Delta.read(folder), folder)
        stored = step.finish().stored  # The mapping is private, so the source's file stays.
    dtype = table_dtype_in(stored.document)
    held = read_document(out) if files.stored_format(out) else None
    if held and metadata_in(held) != metadata_in(stored.document):  # A job may be run again.
        check_folder(source, out, "safetensors", overwrite)
    stored.write(out)
    return _result(out, "safetensors", dtype) | {"version": stored.version, "deltas": len(deltas)}


def _recorded(source: Path, old: dict[str, Any], new: dict[str, Any], dtype: str) -> Delta | None:
    """Return the delta that training has recorded, if it is this one. No table is read for it."""
    folder = (source.parent if source.name == "model" else source) / CHANGES
    if not is_delta(folder) or is_users_own(new["architecture"].get("model")):
        return None
    delta = Delta.read(folder)
    if (delta.base, delta.version) != (version_in(old), version_in(new)):
        return None
    if dtype == table_dtype_in(old) == table_dtype_in(new):
        return delta
    return quantized(delta, dtype) if keeps_version(old, dtype) else None


def _holds(folder: Path, delta: Delta) -> bool:
    with contextlib.suppress(InputError):
        held = FORMAT.load_metadata(folder)
        about = held["base"], held["version"], held["metadata"].get("base_dtype")
        return about == (delta.base, delta.version, delta.metadata["base_dtype"])
    return False


def _result(out: Path, form: str, dtype: str) -> dict[str, Any]:
    document = out / ("delta.json" if form == "delta" else "model.json")
    sizes = {path.name: path.stat().st_size for path in sorted(files.stored_files(document))}
    return {"out": str(out), "format": form, "dtype": dtype, "files": sizes}

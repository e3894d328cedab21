"""`jagrec export`: quantize a saved model, write it, and check what was written."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from jagrec.distributed.planner import collections_of
from jagrec.models.features import Factory
from jagrec.serving import formats, retrieval_export
from jagrec.serving.model_deltas import table_dtype_in
from jagrec.serving.model_folder import (
    Stored,
    load_model,
    load_ranking_model,
    retrieval_model,
    save_model,
)
from jagrec.serving.portable import PortableModel, check_only_calls_collections, without_id_maps
from jagrec.serving.quantize import quantize_inference_model
from jagrec.serving.recipe import write_recipe
from jagrec.serving.vectors import write_vectors
from jagrec.support import files
from jagrec.support.errors import InputError, quoted, suggest
from jagrec.support.version import __version__
from jagrec.tables.configs import DataType
from jagrec.tasks.interfaces import SavedModel
from jagrec.tasks.ranking.model import RankingModel
from jagrec.tasks.retrieval.model import RetrievalModel

DTYPES = ("fp32", "fp16", "bf16", "int8", "int4", "int2")
FORMATS = ("safetensors", *formats.FORMATS, "parquet")
RECALL = 0.95
_DESCRIPTION = "export.json"
# Samples and the longest bag. No check has the sizes of the example that is exported.
_EXAMPLE, _CHECKS = (5, 3), [(1, 1), (2, 0), (300, 1), (33, 7)]
_TOLERANCE = 1e-4
Loaded = TypeVar("Loaded", RankingModel, RetrievalModel)


def export(
    source: Path,
    out: Path,
    dtype: str | None,
    form: str,
    tables: Sequence[str],
    overwrite: bool,
    factory: Factory | str | None = None,
    recall: float | None = None,
) -> dict[str, Any]:
    """Write the folder `out`, which appears only once all of it has passed the check.

    With `recall`, a retrieval model gets an index that finds this share of the exact lists.
    """
    check_choices(dtype, form)
    if tables and form != "parquet":
        raise InputError(f"--table is for --format parquet. {form} has the whole model.")
    if dtype and form == "parquet":
        raise InputError("--format parquet with --dtype is not supported: vectors are float32.")
    check_folder(source, out, form, overwrite)
    stored = Stored.read(source)
    original = stored.loaded(factory)
    _check_task(original, form, recall)
    assert isinstance(original, RankingModel | RetrievalModel)
    dtype = dtype or original.table_dtype
    formats.check_supported(form, dtype)
    version = stored.version if keeps_version(stored.document, dtype) else None
    result: dict[str, Any] = {"out": str(out), "format": form, "dtype": dtype}
    with files.publishing(out, _earlier) as scratch:
        if form == "parquet":
            scratch.mkdir()
            if isinstance(original, RetrievalModel):
                written = retrieval_export.write_vectors(original, tables, scratch)
            else:
                written = write_vectors(original, tables, scratch)
            _describe(scratch, form, {"vectors": written})
            result["dtype"] = "fp32"
        elif isinstance(original, RetrievalModel):
            copy = _quantized(retrieval_model(load_model(source)), dtype)
            if recall is None and original.clusters:
                recall = original.clusters.facts["wanted_recall"]
            result |= retrieval_export.write_model(copy, original, recall, scratch, version)
            result |= _table_sizes(copy, original)
        else:
            is_copy = form == "safetensors" and dtype == original.table_dtype
            if not is_copy or original.features.keeps_ids:
                check_only_calls_collections(original)
            model = _quantized(load_ranking_model(source, factory), dtype)
            result |= _checked(_written(model, form, scratch, factory, version), model, original)
            result |= _table_sizes(model, original)
        result["files"] = {path.name: path.stat().st_size for path in sorted(scratch.iterdir())}
    return result


def check_choices(dtype: str | None, form: str) -> None:
    for name, value, known in ("dtype", dtype or "fp32", DTYPES), ("format", form, FORMATS):
        if value not in known:
            raise InputError(f"there is no {name} {value!r}. {suggest(str(value), known)}")


def keeps_version(document: Mapping[str, Any], dtype: str) -> bool:
    """Whether an export is what the model's run gives for this type, as its deltas count on."""
    trained = document.get("training_dtype") or document["architecture"].get("table_dtype")
    return document["format_version"] > 1 and table_dtype_in(document) in (dtype, trained)


def _check_task(model: SavedModel, form: str, recall: float | None) -> None:
    if isinstance(model, RetrievalModel) and form in formats.FORMATS:
        raise InputError(f"a retrieval model exports as safetensors or parquet, and not as {form}.")
    if not isinstance(model, RankingModel | RetrievalModel):
        raise InputError("only a ranking or a retrieval model can be exported.")
    if recall is not None and not (isinstance(model, RetrievalModel) and form == "safetensors"):
        raise InputError("an index is for a retrieval model, in the format safetensors.")
    if recall is not None and not 0 < recall <= 1:
        raise InputError(f"the index's recall is {recall}. Give a share above 0, such as 0.95.")


def check_folder(source: Path, out: Path, form: str, overwrite: bool) -> None:
    if out.resolve() in (source.resolve(), source.resolve() / "model"):
        raise InputError(f"{out} is the model itself. Export it to another folder.")
    if (out.resolve().parent / files.RUN_MARKER).exists() and out.resolve().name == "model":
        raise InputError(f"{out} is a run's own model. Export to another folder.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out the name of a folder.")
    files.finish_switch(out)
    held = files.stored_format(out)
    if not held and (others := files.contents(out)):
        name = quoted(others[0].name)
        raise InputError(f"{out} holds {name}, which is no export. Choose another.")
    if held == "model" and form != "safetensors":
        raise InputError(f"{out} holds a MODEL, which {form} cannot stand in for. Choose another.")
    if held and (held == "delta") != (form == "delta"):
        raise InputError(f"{out} holds an export of the kind {held}. Choose another folder.")
    if held and not overwrite:
        kind = "delta" if held == "delta" else "model"
        raise InputError(f"{out} holds a {kind} already. Pass --overwrite to replace it.")


def _earlier(folder: Path) -> list[Path]:
    documents = folder / "model.json", folder / _DESCRIPTION
    return [file for document in documents for file in files.stored_files(document)]


def _quantized(model: Loaded, dtype: str) -> Loaded:
    """Quantize in place. A second copy of the source costs no memory, since both are mapped."""
    if dtype != model.table_dtype:
        if not collections_of(model.network):
            raise InputError(f"the model has no embedding collection to store as {dtype}.")
        quantize_inference_model(model.network, quantization_dtype=DataType[dtype.upper()])
    return replace(model, table_dtype=dtype)


def _written(
    model: RankingModel,
    form: str,
    folder: Path,
    factory: Factory | str | None,
    version: str | None,
) -> formats.Loaded:
    """Write the model, and return it as read back from the disk."""
    if form == "safetensors":
        save_model(folder, model.network, *model.to_stored(), version)
        return without_id_maps(load_ranking_model(folder, factory)).score_tensors
    folder.mkdir()
    file, write, load = formats.FORMATS[form]
    metadata = {
        "file": file,
        "table_dtype": model.table_dtype,
        "trained_on_generated_data": model.trained_on_generated_data,
    }
    _describe(folder, form, metadata | write_recipe(model, folder))
    with formats.quietly():
        write(PortableModel(model), _example(model), folder / file)
        return load(folder / file)


def _example(model: RankingModel) -> formats.Example:
    """Exporters take a size of 0 or 1 for a fixed one, so no bag is empty."""
    dense, _, lengths = model.random_inputs(*_EXAMPLE)
    lengths = lengths.clamp(min=1)
    return dense, torch.zeros(int(lengths.sum()), dtype=torch.int64), lengths


@torch.no_grad()
def _checked(
    loaded: formats.Loaded, model: RankingModel, original: RankingModel
) -> dict[str, float]:
    batches = [model.random_inputs(*sizes) for sizes in _CHECKS]
    scorers = loaded, without_id_maps(model).score_tensors, without_id_maps(original).score_tensors
    found, wanted, before = (torch.cat([score(*b) for b in batches]) for score in scorers)
    error = (found - wanted).abs()
    unit = torch.tensor([1 if one.is_binary else one.scale for one in model.objective.targets])
    if not (error <= _TOLERANCE * (unit + wanted.abs())).all():
        raise InputError(
            f"the exported model is off by {error.max():.2g}, so nothing was written. Unless the "
            "weights are not finite, or the model is random in eval mode, this is a bug."
        )
    return {
        "checked_rows": len(found),
        "largest_difference": float((found - before).abs().max()),
        "largest_difference_by_format": float(error.max()),
    }


def _describe(folder: Path, form: str, metadata: dict[str, Any]) -> None:
    head = {"format": f"jagrec-{form}", "format_version": 2, "written_by": f"jagrec {__version__}"}
    text = json.dumps(head | metadata, indent=1, ensure_ascii=False)
    (folder / _DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def _table_sizes(model: SavedModel, source: SavedModel) -> dict[str, int]:
    def size(one: SavedModel) -> int:
        collections = collections_of(one.network).values()
        return sum(weight.nbytes for part in collections for weight in part.table_weights())

    return {"table_bytes": size(model), "source_table_bytes": size(source)}

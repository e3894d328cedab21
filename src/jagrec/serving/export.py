"""`jagrec export`: quantize a saved model, write it, and check what was written."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from jagrec.data.reading.block import key_of
from jagrec.serving import formats, portable
from jagrec.serving.quantize import quantize_inference_model
from jagrec.serving.recipe import write_recipe
from jagrec.serving.tabular_model import TabularModel
from jagrec.serving.vectors import write_vectors
from jagrec.support import files
from jagrec.support.errors import InputError, quoted, suggest
from jagrec.support.version import __version__
from jagrec.tables.configs import DataType

_DESCRIPTION = "export.json"
# Samples and the longest bag. No check has the sizes of the example that is exported.
_EXAMPLE, _CHECKS = (5, 3), [(1, 1), (2, 0), (300, 1), (33, 7)]
_TOLERANCE = 1e-4


def export(
    source: Path, out: Path, dtype: str | None, form: str, tables: Sequence[str], overwrite: bool
) -> dict[str, Any]:
    """`out` appears only once all of it is written and has passed the check."""
    if tables and form != "parquet":
        raise InputError(f"--table is for --format parquet. {form} has the whole model.")
    if dtype and form == "parquet":
        raise InputError("--format parquet with --dtype is not supported: vectors are float32.")
    _check_folder(source, out, form, overwrite)
    original = TabularModel.load(source)
    dtype = dtype or original.architecture.table_dtype
    formats.check_supported(form, dtype)
    result: dict[str, Any] = {"out": str(out), "format": form, "dtype": dtype}
    with files.publishing(out, _earlier) as scratch:
        if form == "parquet":
            scratch.mkdir()
            _describe(scratch, form, {"vectors": _write_tables(original, tables, scratch)})
            result["dtype"] = "fp32"
        else:
            model = _quantized(source, dtype)
            result |= _checked(_written(model, form, scratch), model, original)
            result |= {
                "table_bytes": _table_bytes(model),
                "source_table_bytes": _table_bytes(original),
            }
        result["files"] = {path.name: path.stat().st_size for path in sorted(scratch.iterdir())}
    return result


def _check_folder(source: Path, out: Path, form: str, overwrite: bool) -> None:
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
    if held and not overwrite:
        raise InputError(f"{out} holds a model already. Pass --overwrite to replace it.")


def _earlier(folder: Path) -> list[Path]:
    documents = folder / "model.json", folder / _DESCRIPTION
    return [file for document in documents for file in files.stored_files(document)]


def _quantized(source: Path, dtype: str) -> TabularModel:
    """Loaded again, which costs no memory, since the tables are mapped from the file."""
    model = TabularModel.load(source)
    quantize_inference_model(model.network, quantization_dtype=DataType[dtype.upper()])
    return replace(model, architecture=replace(model.architecture, table_dtype=dtype))


def _written(model: TabularModel, form: str, folder: Path) -> formats.Loaded:
    """Returns it as read back from the disk."""
    if form == "safetensors":
        model.save(folder)
        return functools.partial(portable.expected_of, TabularModel.load(folder))
    folder.mkdir()
    file, write, load = formats.FORMATS[form]
    metadata = {"file": file, "table_dtype": model.architecture.table_dtype}
    metadata |= {"trained_on_generated_data": model.trained_on_generated_data}  # type: ignore[dict-item]
    _describe(folder, form, metadata | write_recipe(model, folder))
    with formats.quietly():
        write(portable.PortableModel(model), _example(model), folder / file)
        return load(folder / file)


def _example(model: TabularModel) -> formats.Example:
    """Exporters take a size of 0 or 1 for a fixed one."""
    dense, _, lengths = portable.random_inputs(model, *_EXAMPLE)
    return dense, torch.zeros(int((lengths + 2).sum()), dtype=torch.int64), lengths + 2


@torch.no_grad()
def _checked(
    loaded: formats.Loaded, model: TabularModel, original: TabularModel
) -> dict[str, float]:
    batches = [portable.random_inputs(model, *sizes) for sizes in _CHECKS]
    found = torch.cat([loaded(*batch) for batch in batches])
    wanted, before = (
        torch.cat([portable.expected_of(m, *batch) for batch in batches]) for m in (model, original)
    )
    error = (found - wanted).abs()
    unit = 1 if model.features.schema.task == "binary" else model.features.label_scale
    if not (error <= _TOLERANCE * (unit + wanted.abs())).all():
        raise InputError(
            f"the exported model is off by {error.max():.2g}, so nothing was written. Unless the "
            "weights are not finite, this is a bug."
        )
    return {
        "checked_rows": len(found),
        "largest_difference": float((found - before).abs().max()),
        "largest_difference_by_format": float(error.max()),
    }


def _write_tables(model: TabularModel, wanted: Sequence[str], folder: Path) -> dict[str, str]:
    """The file of each column."""
    columns = model.features.id_columns
    places = {key_of(name): table for table, name in enumerate(columns)}
    if not columns:
        raise InputError("the model has no column of ids, and so no vectors.")
    written = {}
    for name in wanted or columns:
        if (table := places.get(key_of(name))) is None:
            raise InputError(f"the model has no table {quoted(name)}. {suggest(name, columns)}")
        written[columns[table]] = f"vectors-{quote(model.batcher.keys[table], safe='')}.parquet"
        write_vectors(model, table, folder / written[columns[table]])
    return written


def _describe(folder: Path, form: str, metadata: dict[str, Any]) -> None:
    head = {"format": f"jagrec-{form}", "format_version": 2, "written_by": f"jagrec {__version__}"}
    text = json.dumps(head | metadata, indent=1, ensure_ascii=False)
    (folder / _DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def _table_bytes(model: TabularModel) -> int:
    return sum(w.nbytes for w in model.network.sparse_arch.embedding_bag_collection.table_weights())

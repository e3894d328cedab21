"""The delta between two MODELs: find it, quantize it, and apply it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pyarrow import compute
from torch import Tensor

from jagrec.data.history import stamps_of
from jagrec.data.values.cells import StringColumn
from jagrec.data.vocabulary import are_vacant
from jagrec.deltas import patches
from jagrec.deltas.folder import Delta
from jagrec.deltas.patches import Change, Patch
from jagrec.serving.model_folder import WEIGHTS, Stored, metadata_in
from jagrec.support.errors import InputError
from jagrec.support.sets import distinct
from jagrec.tables.configs import DataType, EmbeddingConfig
from jagrec.tables.quantized import encode

# The tensors that are runs of rows end to end, and those that have the runs' bounds.
_BOUNDS = {
    r"(.*)\.text": r"\1.bounds",
    r"retrieval/(items|times)": "retrieval/bounds",
    r"retrieval/feature_tokens": "retrieval/feature_bounds",
}
_POPULARITY, _EVENTS = "features/popularity", "features/history-"
_IDS = r"(features/vocabulary-\d+|retrieval/\w+\.keys)\.(text|bounds)"
TABLE = re.compile(r"weights/(?:.*\.)?embedding(?:s|_bags)\.([^.]+)\.weight")
_WORTH_PATCHING = 1 << 16  # A smaller tensor is copied, since a module may have read it already.


class Applied(NamedTuple):
    stored: Stored
    pending: list[tuple[Tensor, Patch]]  # Rows to overwrite in memory that the old model reads.

    def finish(self) -> "Applied":
        """Write the pending rows. Returns what would put the old ones back."""
        old = [(t, p._replace(values=patches.read_rows(t, p.rows))) for t, p in self.pending]
        for tensor, patch in self.pending:
            patches.write_rows(tensor, patch.rows, patch.values)
        return Applied(self.stored, old)


def table_dtype_in(document: Mapping[str, Any]) -> str:
    return document.get("table_dtype") or document["architecture"].get("table_dtype", "fp32")


def delta_between(old: Stored, new: Stored) -> Delta:
    """Compare all of two models."""
    changes: dict[str, Change] = {}
    bounds = {name: _bounds_of(name) for name in new.tensors}
    events = _moves_of_events(old.tensors, new.tensors)
    for name, tensor in new.tensors.items():
        before = None if name.startswith("example/") else old.tensors.get(name)
        if before is not None and name in bounds.values():
            change = patches.difference_of_bounds(before, tensor)
        elif before is not None and bounds[name] in old.tensors.keys() & new.tensors.keys():
            runs = (one.tensors[bounds[name]].numpy() for one in (old, new))
            change = patches.difference(before, tensor, patches.moves_of_runs(*runs))
        elif before is not None and name == _POPULARITY:
            runs = (_bounds_of_popularity(one.tensors) for one in (old, new))
            change = patches.difference(before, tensor, patches.moves_of_runs(*runs))
        else:
            change = patches.difference(before, tensor, events if _EVENTS in name else None)
        if change is not None:
            changes[name] = change
    metadata = {
        "model": metadata_in(new.document),
        "base_dtype": table_dtype_in(old.document),
        "removed": sorted(old.tensors.keys() - new.tensors.keys()),
    }
    return Delta(old.version, new.version, changes, metadata, dict(_ids(old, new, changes)))


def quantized(delta: Delta, dtype: str) -> Delta:
    """Return the delta between the exports of its two built-in models, with tables of `dtype`."""
    model, changes = dict(delta.metadata["model"]), dict(delta.changes)
    for name, change in changes.items():
        if found := TABLE.fullmatch(name):
            values = change if isinstance(change, Tensor) else change.values
            table = EmbeddingConfig(1, values.size(1), found[1], DataType[dtype.upper()])
            values = encode(table, values, 0)
            changes[name] = values if isinstance(change, Tensor) else change._replace(values=values)
    if "table_dtype" in model:
        model["table_dtype"] = dtype
    else:
        model["architecture"] = model["architecture"] | {"table_dtype": dtype}
    return replace(
        delta, changes=changes, metadata={**delta.metadata, "model": model, "base_dtype": dtype}
    )


def applied(old: Stored, delta: Delta, folder: Path) -> Applied:
    """Return the next version, in a time that follows the changes. `old` is still whole then."""
    _check_fits(old, delta, folder)
    removed, pending = set(delta.metadata["removed"]), []
    tensors = {name: tensor for name, tensor in old.tensors.items() if name not in removed}
    for name, change in delta.changes.items():
        before = tensors.get(name)
        if (
            before is None
            or isinstance(change, Tensor)
            or not _suits_in_place(name, before, change)
        ):
            tensors[name] = patches.patched(before, change)
            continue
        tensors[name], rest = patches.extended(before, change)
        pending.append((tensors[name], rest))
    return Applied(Stored(folder, dict(delta.metadata["model"]), tensors), pending)


def changed_in(delta: Delta) -> dict[str, np.ndarray]:
    """Return it as `Earlier.changed`."""
    places = {name: distinct(*(t.numpy() for t in ids.values())) for name, ids in delta.ids.items()}
    return dict.fromkeys(delta.changes, np.empty(0, np.int64)) | places


def _suits_in_place(name: str, before: Tensor, patch: Patch) -> bool:
    """Indices are built over the other tensors, while the old model still runs."""
    only_appends = not len(patch.rows) or patch.rows[0] >= len(before)
    may_change = only_appends or name.startswith(WEIGHTS) or name == _POPULARITY
    grows = patch.keeps_rows and patch.length >= len(before)
    return grows and may_change and before.nbytes >= _WORTH_PATCHING


def _check_fits(old: Stored, delta: Delta, folder: Path) -> None:
    if "model" not in delta.metadata:
        raise InputError(f"{folder} is from save_delta, so it is for load_delta and not a MODEL.")
    delta.check_base(old.version, folder)
    dtype = table_dtype_in(old.document)
    if dtype != delta.metadata["base_dtype"]:
        raise InputError(
            f"{folder} is for {delta.metadata['base_dtype']} tables, and the model's are {dtype}. "
            f"Export the delta with --dtype {dtype}."
        )
    if "index" in old.document and "index" not in delta.metadata["model"]:
        raise InputError(f"the model has an index, and {folder} has none. Export it with --index.")


def _ids(
    old: Stored, new: Stored, changes: Mapping[str, Change]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each list of ids that has changed, with the places where it has gained and lost one."""
    for name in sorted({name.rpartition(".")[0] for name in changes if re.fullmatch(_IDS, name)}):
        before, after = (_texts(one.tensors, name) for one in (old, new))
        shared = min(len(before), len(after))
        pair = (one[:shared].to_arrow() for one in (before, after))
        differ = np.flatnonzero(compute.not_equal(*pair).to_numpy(zero_copy_only=False))
        lost, gained = (np.r_[differ, np.arange(shared, len(one))] for one in (before, after))
        lost, gained = lost[~are_vacant(before[lost])], gained[~are_vacant(after[gained])]
        yield name, {"added": torch.from_numpy(gained), "removed": torch.from_numpy(lost)}


def _texts(tensors: Mapping[str, Tensor], name: str) -> StringColumn:
    if f"{name}.text" not in tensors:
        return StringColumn.of([])
    return StringColumn.between(*(tensors[f"{name}.{part}"].numpy() for part in ("text", "bounds")))


def _bounds_of(name: str) -> str:
    found = ((re.fullmatch(pattern, name), bounds) for pattern, bounds in _BOUNDS.items())
    return next((match.expand(bounds) for match, bounds in found if match), "")


def _bounds_of_popularity(tensors: Mapping[str, Tensor]) -> np.ndarray:
    return np.r_[tensors["features/popular"][1].numpy(), len(tensors[_POPULARITY])]


def _moves_of_events(old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> np.ndarray | None:
    """Events are in order of time, so one that comes late shifts those after it."""
    names = f"{_EVENTS}actors", f"{_EVENTS}clock"
    if names[0] not in old or names[0] not in new:
        return None
    before, after = (stamps_of(*(one[name].numpy() for name in names)) for one in (old, new))
    shared = min(len(before), len(after))
    same = int(np.r_[before[:shared] != after[:shared], True].argmax())
    _, sources, targets = np.intersect1d(before[same:], after[same:], return_indices=True)
    order = targets.argsort()
    sources, targets = (np.r_[0, same + one[order]] for one in (sources, targets))
    return patches.joined_moves(sources, targets, np.r_[same, np.ones(len(order), np.int64)])

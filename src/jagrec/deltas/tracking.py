"""Ship a module's changes: `track_changes`, `save_delta` and `load_delta`."""

import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.comm.communicator import Communicator
from jagrec.deltas.contents import Entry, Rows, added_up, entries_of, names_in, version_of
from jagrec.deltas.folder import Delta, is_delta
from jagrec.deltas.patches import Patch
from jagrec.distributed.model_parallel import average_groups, ranks_of
from jagrec.kernels.growable import with_rows
from jagrec.modules.collection import collections_of
from jagrec.optim.fused import Model
from jagrec.support.errors import InputError, suggest
from jagrec.support.sets import distinct
from jagrec.tables.changes import ChangedRows
from jagrec.tables.configs import BITS, DataType
from jagrec.tables.quantized import data_type_for

Dtype = torch.dtype | DataType
_DIGEST, _ID, _IS_OWNED = range(3)


@dataclass
class _Tracker:
    """The model as it was at the last delta. Only rank 0 has its `rows`."""

    names: set[str]
    data_types: dict[str, DataType]
    version: str = ""
    sums: dict[str, int] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)  # Digests; and for an id map, owners.
    stamps: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Served:
    """What is known of a model that takes deltas, so that its tables are read only once."""

    names: set[str]
    sums: dict[str, int] = field(default_factory=dict)
    stamps: dict[str, Any] = field(default_factory=dict)


_trackers: "weakref.WeakKeyDictionary[nn.Module, _Tracker]" = weakref.WeakKeyDictionary()
_served: "weakref.WeakKeyDictionary[nn.Module, _Served]" = weakref.WeakKeyDictionary()


def track_changes(model: Model, dtype: Dtype | Mapping[str, Dtype] | None = None) -> Model:
    """Note from now on which rows of the model's tables change, and return the model.

    Call it once the model is fused or sharded, and has its weights: they are the first base.
    It reads all of them, and keeps 8 bytes a row, or 24 with an id map. Sharded, it is collective.

    Args:
        dtype: For a served model from `quantize_inference_model`: the type of its tables, or of
            each by name. Deltas then hold rows of that type.

    Example:
        ```py
        jagrec.track_changes(model)
        ...  # Train.
        jagrec.save_delta("delta-1", model)
        jagrec.load_delta("delta-1", served)
        ```
    """
    comm = ranks_of(model)
    with comm.fail_together("track_changes()"):
        tracker = _Tracker(names_in(model), _data_types(model, dtype))
    average_groups(model, state_too=False)
    entries = entries_of(model, tracker.names, tracker.data_types)
    for name, entry in entries.items():
        if store := entry.store:
            store.changes = ChangedRows([config.num_embeddings for config in store.configs])
        tracker.sums[name] = 0
        known = torch.zeros(0, 3 if entry.maps else 1, dtype=torch.int64, device="cpu")
        known = tracker.rows[name] = with_rows(known, len(entry) * (comm.rank == 0))
        for rows in entry.read(comm, None):
            if comm.rank == 0:
                _remember(known.numpy(), rows)
                tracker.sums[name] = added_up(rows.digests, tracker.sums[name])
        tracker.stamps[name] = entry.stamp()
    tracker.version = comm.all_gather_object(version_of(entries, tracker.sums))[0]
    _trackers[model] = tracker
    return model


def save_delta(path: str | os.PathLike[str], model: nn.Module, *, rescan: bool = False) -> str:
    """Write what has changed since `track_changes` or the last delta. Returns the new version.

    The folder has the changed rows, the ids that id maps have added and removed, and the changed
    dense weights. It has no optimizer state. Sharded, it is collective, and rank 0 writes.

    Args:
        rescan: Compare all rows. That is needed only after edits through `.data` or NumPy.

    Raises:
        ValueError: The model is not tracked, or the folder is in use. No change is forgotten then.
    """
    comm, folder = ranks_of(model), Path(path)
    with comm.fail_together("save_delta()"):
        if (tracker := _trackers.get(model)) is None:
            raise InputError("the model's changes are not known. Call track_changes(model) first.")
        if comm.rank == 0 and is_delta(folder):
            raise InputError(f"{folder} holds a delta, which later ones need. Choose another path.")
    average_groups(model, state_too=False)
    entries = entries_of(model, tracker.names, tracker.data_types)
    stores = {entry.store for entry in entries.values() if entry.store and entry.store.changes}
    marks = {store: store.changes.take() for store in stores if store.changes}
    try:
        found = {}
        for name, entry in entries.items():
            is_marked = (
                entry.store in marks and entry.stamp() == tracker.stamps[name] and not rescan
            )
            mine = marks[entry.store][entry.table] if entry.store and is_marked else None
            found[name] = _changed(comm, entry, mine, tracker.rows[name].numpy())
        with comm.fail_together("save_delta()"):
            if comm.rank == 0:
                _write(folder, tracker, entries, found)
    except BaseException:
        for store, tables in marks.items():
            for table, rows in enumerate(tables if store.changes else ()):
                store.changes.mark(table, rows)  # type: ignore[union-attr]
        raise
    tracker.stamps = {name: entry.stamp() for name, entry in entries.items()}
    tracker.version = comm.all_gather_object(tracker.version)[0]
    return tracker.version


def load_delta(path: str | os.PathLike[str], model: nn.Module) -> str:
    """Apply a delta to a model with the weights that it was made from. Returns the new version.

    The model may be plain, fused, quantized or sharded, under any plan. The first call reads all
    its weights, to learn its version. Sharded, it is collective. No other thread may use the model.

    Raises:
        ValueError: The delta is damaged, or is for other weights. Nothing has changed then.
    """
    comm, folder = ranks_of(model), Path(path)
    with comm.fail_together("load_delta()"):
        delta = Delta.read(folder)
        served = _served.get(model) or _served.setdefault(model, _Served(names_in(model)))
        entries = entries_of(model, served.names, {})
        _check_forms(delta, entries, folder)
    for name, entry in entries.items():
        is_known = entry.collection is not None and served.stamps.get(name) == _served_stamp(entry)
        if not all(comm.all_gather_object(is_known)):
            parts = (added_up(rows.digests) for rows in entry.read(comm, None))
            served.sums[name], served.stamps[name] = sum(parts) % 2**64, _served_stamp(entry)
    with comm.fail_together("load_delta()"):
        delta.check_base(version_of(entries, served.sums), folder)
    for name, entry in entries.items():
        if entry.maps and entry.collection is not None:
            entry.maps.resize(entry.collection, entry.config.name, delta.metadata["forms"][name][1])
        if isinstance(patch := delta.changes.get(name), Patch):
            entry.write(patch.rows, patch.values)
        if entry.id_map is not None and name in delta.ids:
            _change_owners(entry, *(delta.ids[name][kind].numpy() for kind in ("added", "removed")))
    served.sums = dict(delta.metadata["sums"])
    served.stamps = {name: _served_stamp(entry) for name, entry in entries.items()}
    return delta.version


def _data_types(model: nn.Module, dtype: Dtype | Mapping[str, Dtype] | None) -> dict[str, DataType]:
    configs = {c.name: c for one in collections_of(model).values() for c in one.configs}
    given = dtype if isinstance(dtype, Mapping) else dict.fromkeys(configs, dtype) if dtype else {}
    for name, kind in given.items():
        if name not in configs:
            raise InputError(f"there is no table '{name}'. {suggest(name, configs)}")
        if configs[name].data_type in BITS and configs[name].data_type is not data_type_for(kind):
            raise InputError(f"table '{name}' is quantized already. Track the float model.")
    return {name: data_type_for(kind) for name, kind in given.items()}


def _remember(known: np.ndarray, rows: Rows) -> None:
    known[rows.numbers] = np.column_stack([rows.digests, rows.ids, rows.is_owned][: known.shape[1]])


def _changed(
    comm: Communicator, entry: Entry, marked: np.ndarray | None, known: np.ndarray
) -> list[Rows]:
    """Return, on rank 0, the rows that differ among those that any rank has marked, or all."""
    everyone, found = comm.all_gather_object(marked), []
    rows = None if any(one is None for one in everyone) else distinct(*everyone)
    for some in entry.read(comm, rows):
        if comm.rank == 0:
            before = known[some.numbers.clip(max=len(known) - 1), _DIGEST] if len(known) else 0
            at = np.flatnonzero(some.digests != before * (some.numbers < len(known)))
            values = some.values.index_select(0, torch.from_numpy(at))
            found.append(Rows(some.numbers[at], values, *(one[at] for one in some[2:])))
    return found


def _write(
    folder: Path, tracker: _Tracker, entries: Mapping[str, Entry], found: Mapping[str, list[Rows]]
) -> None:
    """Write the delta, and only then move the tracker on."""
    changes, ids, sums, later = {}, {}, dict(tracker.sums), []
    for name, entry in entries.items():
        known = tracker.rows[name]
        if len(entry) < len(known) or (len(entry) > len(known) and entry.maps is None):
            raise InputError(
                f"'{name}' had {len(known):,} rows, and has {len(entry):,}. Call track_changes() "
                "again, and ship the whole model."
            )
        known = known if len(entry) == len(known) else with_rows(known, len(entry))
        later.append((name, known))
        if not (parts := [part for part in found[name] if len(part.numbers)]):
            continue
        numbers, values, *others = zip(*parts, strict=True)
        rows = Rows(np.concatenate(numbers), torch.cat(values), *map(np.concatenate, others))
        before, changes[name] = (
            known.numpy()[rows.numbers],
            Patch(len(entry), rows.numbers, rows.values),
        )
        sums[name] = added_up(rows.digests - before[:, _DIGEST], sums[name])
        if entry.maps:
            is_same = (before[:, _ID] == rows.ids) & (before[:, _IS_OWNED] == rows.is_owned)
            added = np.column_stack([rows.ids, rows.numbers])[~is_same & rows.is_owned]
            removed = np.column_stack([before[:, _ID], rows.numbers])[
                ~is_same & (before[:, _IS_OWNED] > 0)
            ]
            ids[name] = {"added": torch.from_numpy(added), "removed": torch.from_numpy(removed)}
    version = version_of(entries, sums)
    metadata = {"sums": sums, "forms": {name: entry.form() for name, entry in entries.items()}}
    Delta(tracker.version, version, changes, metadata, ids).write(folder)
    for name, known in later:
        tracker.rows[name] = known
        for rows in found[name]:
            _remember(known.numpy(), rows)
    tracker.version, tracker.sums = version, sums


def _check_forms(delta: Delta, entries: Mapping[str, Entry], folder: Path) -> None:
    if (forms := delta.metadata.get("forms")) is None:
        raise InputError(f"{folder} is from `jagrec export`, so it is for Predictor.update.")
    if odd := sorted(forms.keys() ^ entries.keys()):
        raise InputError(f"{folder} is of another model: only one of the two has '{odd[0]}'.")
    for name, entry in entries.items():
        if (theirs := forms[name][0]) != (own := entry.form()[0]):
            remedy = " Give track_changes() the dtype that is served." if entry.collection else ""
            raise InputError(f"'{name}' is {own}, and in {folder} {theirs}.{remedy}")


def _served_stamp(entry: Entry) -> Any:
    steps = entry.id_map.counters()["queries"] if entry.id_map else 0
    return entry.stamp(), entry.store and entry.store.updates, steps


def _change_owners(entry: Entry, added: np.ndarray, removed: np.ndarray) -> None:
    assert entry.id_map is not None
    rows = distinct(added[:, 1], removed[:, 1])
    ids, is_owned = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
    places = rows.searchsorted(added[:, 1])
    ids[places], is_owned[places] = added[:, 0], True
    with entry.id_map.lock.writing():
        entry.id_map.assign(rows, ids, is_owned)
        entry.id_map.count_assigned(len(added), len(removed))

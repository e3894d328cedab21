"""The DELTA folder: delta.json, and tensors.safetensors with the changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from jagrec.deltas.patches import Change, Patch
from jagrec.support import files, tensor_files
from jagrec.support.errors import InputError

FORMAT = files.BundleFormat("delta", version=1)


@dataclass(frozen=True)
class Delta:
    base: str  # The version that it applies to,
    version: str  # and the one that results.
    changes: Mapping[str, Change]  # By the tensor's name.
    metadata: Mapping[str, Any]
    # The ids that were "added" and "removed". For a list of ids they are places in that, and for
    # an id map [n, 2]: a 64-bit id, and its row.
    ids: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)

    def check_base(self, version: str, folder: Path) -> None:
        if version == self.version != self.base:
            raise InputError(f"{folder} has been applied already: the model is {version}.")
        if version != self.base:
            raise InputError(
                f"{folder} is for version {self.base}, and the model is {version}. Apply deltas "
                "in their order, each to the model that it was made from."
            )

    def write(self, folder: Path) -> None:
        """Publish it atomically. A folder that holds another delta is refused."""
        files.finish_switch(folder)
        if folder.is_file() or (files.contents(folder) and not is_delta(folder)):
            raise InputError(f"{folder} is in use, and is no delta. Choose another folder.")
        tensors, patches = {}, {}
        for name, change in sorted(self.changes.items()):
            if isinstance(change, Tensor):
                tensors[f"values/{name}"] = change
                continue
            patches[name] = {"length": change.length, "is_cumulative": change.is_cumulative}
            tensors[f"values/{name}"] = change.values
            tensors[f"gaps/{name}"], tensors[f"runs/{name}"] = _runs_of(change.rows)
            if change.moves is not None:
                tensors[f"moves/{name}"] = _narrowed(change.moves)
        tensors |= {f"{k}/{name}": t for name, ids in self.ids.items() for k, t in ids.items()}
        tensors = tensor_files.widest_first(tensors)

        def write(path: Path) -> None:
            with tensor_files.writing(path, tensors) as file:
                for tensor in tensors.values():
                    tensor_files.write(file, tensor)

        about = {"base": self.base, "version": self.version, "patches": patches}
        FORMAT.save(folder, about | {"metadata": self.metadata}, write)

    @staticmethod
    def read(folder: Path) -> "Delta":
        """Read all of it into memory, so that the folder may go."""
        document, mapped = FORMAT.load(folder, load_file)
        tensors = {key: tensor.clone() for key, tensor in mapped.items()}
        changes: dict[str, Change] = {}
        ids: dict[str, dict[str, Tensor]] = {}
        for key, values in tensors.items():
            kind, _, name = key.partition("/")
            if kind in ("added", "removed"):
                ids.setdefault(name, {})[kind] = values
            elif kind == "values" and name in document["patches"]:
                rows = _rows_of(*(tensors[f"{part}/{name}"] for part in ("gaps", "runs")))
                moves = tensors.get(f"moves/{name}")
                changes[name] = Patch(
                    rows=rows,
                    values=values,
                    moves=None if moves is None else moves.long().numpy(),
                    **document["patches"][name],
                )
            elif kind == "values":
                changes[name] = values
        return Delta(document["base"], document["version"], changes, document["metadata"], ids)


def is_delta(folder: Path) -> bool:
    return bool(files.stored_files(FORMAT.document(folder)))


def _runs_of(rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the rows between each run of consecutive ones and the last, and its own."""
    gaps = np.diff(rows, prepend=-1) - 1
    firsts = np.flatnonzero((gaps > 0) | (np.arange(len(rows)) == 0))
    return _narrowed(gaps[firsts]), _narrowed(np.diff(firsts, append=len(rows)))


def _rows_of(gaps: Tensor, runs: Tensor) -> np.ndarray:
    skipped = gaps.numpy().cumsum(dtype=np.int64).repeat(runs.numpy())
    return skipped + np.arange(len(skipped))


def _narrowed(counts: np.ndarray) -> Tensor:
    kinds = np.uint8, np.int16, np.int32, np.int64
    kind = next(one for one in kinds if counts.max(initial=0) <= np.iinfo(one).max)
    return torch.from_numpy(counts.astype(kind))

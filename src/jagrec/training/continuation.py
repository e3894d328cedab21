"""What a finished run keeps for its next update, and how that update takes it over."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import numpy as safetensors
from torch import Tensor, nn

from jagrec.checkpoint.folder import read_metadata
from jagrec.data.config import SETTINGS_OF_FORMAT_1
from jagrec.data.updating.update import State
from jagrec.models.features import Factory
from jagrec.modules.collection import Collection
from jagrec.modules.resetting import reset_rows
from jagrec.serving.model_folder import WEIGHTS, Stored, read_document, version_in
from jagrec.support import files
from jagrec.support.errors import InputError
from jagrec.support.settings import read_settings
from jagrec.tables.sharded import copy_overlap, pieces_of, row_blocks, window
from jagrec.tables.state_format import torchrec_format
from jagrec.tasks.updates import Previous, UpdateTask
from jagrec.training.config import TrainConfig
from jagrec.training.progress import Progress
from jagrec.training.run_folder import RunFolder
from jagrec.training.step import TrainStep

_STATE = files.BundleFormat("state", version=1)
_TASK, OPTIMIZERS = "task", "optimizers"


def save_state(folder: RunFolder, state: State) -> None:
    """It names the model, so that a run that was stopped between the two is not taken for whole."""
    about = {"version": version_in(read_document(folder.model))}
    about["facts"] = json.loads(files.to_json(state.facts))
    arrays = {name: np.ascontiguousarray(array) for name, array in state.arrays.items()}
    _STATE.save(
        folder.continuation / _TASK, about, lambda path: path.write_bytes(safetensors.save(arrays))
    )


def open_previous(path: Path, factory: Factory | str | None) -> Previous:
    folder, stored, state, kept = RunFolder(path), Stored.read(path), State(), {}
    if stored.document["format_version"] > 1:
        saved = folder.continuation / _TASK
        document, arrays = _STATE.load(saved, safetensors.load_file) if saved.exists() else ({}, {})
        if document.get("version") != stored.version:
            raise InputError(
                f"{path} lacks {files.CONTINUATION}/ for its model: it was stopped as it ended, or "
                "that was deleted. Make it anew with --resume."
            )
        state = State(document["facts"], arrays)
    elif steps := folder.steps():
        kept = Progress(**read_metadata(folder.checkpoint(steps[-1]))["progress"]).best() or {}
    else:
        raise InputError(f"{path} has no checkpoint left, and so no state of its optimizers.")
    own = path / folder.config.name
    settings = TrainConfig().updated(SETTINGS_OF_FORMAT_1 | read_settings(own), own)
    if kept:
        kept["rows"] = round(kept["step"] / kept["epoch"]) * (settings.batch_size or 1)
    model = stored.loaded(factory)
    return Previous(path, model, stored.tensors, stored.version, state, settings, kept)


def take_over(task: UpdateTask, step: TrainStep) -> None:
    """Give the model the previous run's weights and optimizer state. Collective."""
    previous, model, run = task.previous, step.model.module, RunFolder(task.previous.path)
    old = {k.removeprefix(WEIGHTS): t for k, t in previous.tensors.items() if k.startswith(WEIGHTS)}
    afresh = [one for one in task.freed_rows(model) if len(one[2])]
    own = [(p, rows, p[rows].detach()) for part, _, rows in afresh for p in _own_tables(part)]
    with torchrec_format(False), torch.no_grad():
        state, resized = model.state_dict(), []
        for key, target in state.items():
            if task.has_filled(key):
                continue
            if key.endswith("_mch_history"):  # Its length varies, and its map picks its own part.
                state[key] = old[key]
                continue
            if key not in old or old[key].shape[1:] != target.shape[1:]:
                raise InputError(
                    f"the model's '{key}' is not as it was in {previous.path}. With new ids, a "
                    "tensor may gain only rows."
                )
            resized += [key] if old[key].shape != target.shape else []
            _copy_rows(old[key], target)
        model.load_state_dict(state)  # For modules whose state_dict is not their own tensors.
        saved = run.continuation / OPTIMIZERS
        step.load_optimizers(
            run.checkpoint(previous.kept["step"]) if previous.kept else saved, resized
        )
        for part, table, rows in afresh:
            if isinstance(part, Collection):
                reset_rows(part, {table: (rows, part.seed)})
        for weight, rows, values in own:
            weight[rows] = values
            for slot in filter(Tensor.dim, step.optimizer.state.get(weight, {}).values()):
                slot[rows] = 0
    step.averaged.copy_from_model()


def _own_tables(part: nn.Module) -> list[Tensor]:
    return [] if isinstance(part, Collection) else list(part.parameters())


def _copy_rows(source: Tensor, target: Tensor) -> None:
    for piece, origin in pieces_of(target):
        for at, shape in row_blocks(source):
            copy_overlap(piece, origin, source[window(at, shape)], at)

"""`train --from`: open the previous run, read the new rows with it, and make the trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jagrec.comm.communicator import Communicator
from jagrec.data.frames import inputs_of
from jagrec.data.preparing.prepared import is_prepared
from jagrec.data.preparing.staging import Inputs
from jagrec.data.reading.readers.frames import is_frame
from jagrec.data.updating.mistakes import refuse
from jagrec.launch import launcher
from jagrec.models.config import is_users_own
from jagrec.models.features import Factory
from jagrec.support.errors import InputError
from jagrec.support.progress import showing_progress
from jagrec.tasks.built_in import UPDATES
from jagrec.tasks.updates import Previous
from jagrec.training.config import TrainConfig
from jagrec.training.continuation import open_previous
from jagrec.training.run_folder import RunFolder
from jagrec.training.updating import UpdateTrainer


def update_trainer(
    config: TrainConfig,
    factory: Factory | None,
    prepared: Any,
    frame_names: Sequence[str],
    comm: Communicator,
) -> UpdateTrainer:
    """`prepared` is what `prepared_update` has made of frames, or None for files."""
    with comm.fail_together("reading the data"):
        previous = previous_of(config, factory)
        if prepared is None:
            prepared = prepared_update(previous, config, config.data, config.valid)
        names = list(frame_names or config.data)
        task = UPDATES[type(previous.model)].of(previous, prepared, names, config, factory)
    task.update.day["data"] = names
    return UpdateTrainer(task, config, comm)


def previous_of(config: TrainConfig, factory: Factory | None) -> Previous:
    named = config.model if is_users_own(config.model) else None
    return open_previous(Path(str(config.from_run)), factory or named)


def prepared_update(
    previous: Previous, config: TrainConfig, data: Sequence[Any], valid: Sequence[Any]
) -> Any:
    if not data:
        raise InputError("an update needs new rows. Name their files as DATA.")
    if any(not is_frame(one) and is_prepared(Path(one)) for one in data):
        raise InputError(
            "an update reads its rows as the model does. Give it the files themselves."
        )
    config = config.with_defaults({"refit": not valid})
    with (
        inputs_of(data, valid) as inputs,
        showing_progress("Reading the data", not launcher.is_first_rank()) as report,
    ):
        if not previous.state.facts.get("learnt") and not config.force:
            _refuse_the_same_files(previous, inputs[0])
        return UPDATES[type(previous.model)].prepare(previous, config, inputs, report)


def _refuse_the_same_files(previous: Previous, inputs: Inputs) -> None:
    """A run of format 1 has no marks of its rows, and only the names of its files."""
    named, finished = [*map(Path, previous.settings.data)], RunFolder(previous.path).model
    for path in (path for source in inputs.sources for path in source.paths):
        is_named = any(path.is_relative_to(one) or path.match(str(one)) for one in named)
        if is_named and path.stat().st_mtime <= finished.stat().st_mtime:
            refuse([f"{path} has been learnt already."], force=False)

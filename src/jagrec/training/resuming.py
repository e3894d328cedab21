"""A run's checkpoints: save one, and check that the run can go on from the newest."""

from dataclasses import asdict

from jagrec.checkpoint import folder as checkpoint_folders
from jagrec.comm.communicator import Communicator
from jagrec.support.errors import InputError
from jagrec.training.progress import Progress
from jagrec.training.resolve_config import MAY_CHANGE
from jagrec.training.run_folder import RunFolder
from jagrec.training.schedule import Schedule
from jagrec.training.step import TrainStep


class Checkpoints:
    """The best model is simply a checkpoint, which later ones name. Every method is collective."""

    def __init__(
        self,
        folder: RunFolder,
        step: TrainStep,
        schedule: Schedule,
        comm: Communicator,
        fingerprint: str,
    ) -> None:
        self._folder, self._step, self._schedule = folder, step, schedule
        self._comm, self._fingerprint = comm, fingerprint

    def save(self, progress: Progress) -> None:
        best = progress.best()
        metadata = {
            "data_fingerprint": self._fingerprint,
            "settings": asdict(self._schedule.config),
            "best_step": best["step"] if best else None,
            "progress": asdict(progress),
        }
        self._step.save(self._folder.checkpoint(progress.step), metadata)
        with self._comm.fail_together("deleting old checkpoints"):
            if self._comm.rank == 0:
                read = checkpoint_folders.FORMAT.load_metadata
                self._folder.prune(lambda path: read(path)["best_step"])

    def load(self, step: int, dry_run: bool = False) -> Progress:
        with self._folder.reading(step) as path:
            return Progress(**self._step.load(path, dry_run)["progress"])

    def resume(self) -> Progress | None:
        """Load the newest checkpoint. Returns None if there is none."""
        folder, config = self._folder, self._schedule.config
        steps, has_model = self._comm.all_gather_object((folder.steps(), folder.model.exists()))[0]
        if not steps and has_model:
            raise InputError(f"{folder.path} has a model, but no checkpoint to resume from.")
        if not steps:
            return None
        with folder.reading(steps[-1]) as newest, self._comm.fail_together("resuming"):
            metadata = checkpoint_folders.read_metadata(newest)
        if metadata.get("data_fingerprint") != self._fingerprint:
            raise InputError(
                f"the data is not what {folder.path} was trained on, so it cannot be resumed. Give "
                "the same rows, or start a new run."
            )
        for name, before in metadata["settings"].items():
            if name not in MAY_CHANGE and getattr(config, name) != before:
                raise InputError(
                    f"the checkpoints of {folder.path} have {name} {before}, and the settings "
                    f"have {getattr(config, name)}. Perhaps {folder.config} was edited."
                )
        if steps[-1] > self._schedule.last_step:
            raise InputError(f"{folder.path} is already past --epochs {config.epochs}.")
        if metadata["best_step"] not in (None, steps[-1]):
            self.load(metadata["best_step"], dry_run=True)  # The end of the run may need it.
        progress = self.load(steps[-1])
        self._check_can_finish(progress)
        if self._step.scaler and progress.loss_scaling:
            self._step.scaler.load_state(progress.loss_scaling)
        return progress

    def _check_can_finish(self, progress: Progress) -> None:
        run, target = self._folder.path, self._schedule.config.target_auc
        for record in progress.history:
            if target and record["step"] < progress.step and (record.get("auc") or 0) >= target:
                raise InputError(
                    f"{run} is past AUC {target}: it had {record['auc']:.4f} after step "
                    f"{record['step']:,} and {record['samples']:,} samples. Raise --target-auc."
                )
        if progress.step == self._schedule.last_step and not progress.history:
            raise InputError(f"{run} has no validation within --epochs. Raise it.")


def stored_fingerprint(folder: RunFolder) -> str | None:
    """Return that of the data on which the run's newest checkpoint was trained."""
    if not (steps := folder.steps()):
        return None
    with folder.reading(steps[-1]) as newest:
        return checkpoint_folders.read_metadata(newest).get("data_fingerprint")

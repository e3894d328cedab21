"""The training loop of an update: it starts from a finished run, and may refuse its result."""

import json
from dataclasses import asdict

from jagrec.comm.communicator import Communicator
from jagrec.serving.delta_export import CHANGES
from jagrec.serving.model_deltas import delta_between
from jagrec.serving.model_folder import Stored
from jagrec.support.errors import InputError
from jagrec.support.settings import read_settings
from jagrec.tasks.updates import UpdateTask
from jagrec.training import continuation
from jagrec.training.config import TrainConfig
from jagrec.training.run import Run
from jagrec.training.run_folder import RunFolder
from jagrec.training.trainer import Trainer

_DENSE_RATE_SHARE = 0.25  # At the full rate, one day pulls the dense layers too far.
_NOT_OF_THE_RESULT = "nproc", "device", "sharding", "timeout", "force", "margin", "data", "valid"


class UpdateTrainer(Trainer):
    task: UpdateTask

    def __init__(self, task: UpdateTask, config: TrainConfig, comm: Communicator) -> None:
        super().__init__(task, config, comm)
        self._step.dense_rate *= _DENSE_RATE_SHARE
        with comm.fail_together("taking over the previous run"):
            continuation.take_over(task, self._step)

    def done_before(self, folder: RunFolder) -> Run | None:
        """Return the run in the folder, if it is the finished result of this very update."""
        if not folder.is_finished():
            return None
        own = folder.path / folder.config.name  # And not that of a run which was to replace it.
        metrics, settings = json.loads(folder.metrics.read_bytes()), read_settings(own)
        today, ours = metrics["updates"][-1], asdict(self.config)
        is_same = (today["from_version"], today["fingerprint"]) == (
            self.task.previous.version,
            self.task.fingerprint(),
        )
        if not is_same or any(
            settings.get(k) != ours[k] for k in ours if k not in _NOT_OF_THE_RESULT
        ):
            return None
        return Run(folder.path, metrics, {"Update": f"number {today['number']:,} was done already"})

    def _check_kept(self) -> None:
        found = self._comm.all_gather_object(self.task.comparison())[0]
        if not found.is_too_bad(self.config.margin):
            return
        verdict = (
            f"the update makes the model worse: its {found.metric} on the held-out rows is "
            f"{found.after:.4f}, and the previous model's is {found.before:.4f}."
        )
        if not self.config.force:
            raise InputError(
                f"{verdict} No model was published. Check the data and the rates. To publish it "
                "anyway, pass --force or a larger --margin."
            )
        self._display.say(f"warning: {verdict}")

    def _save_continuation(self, folder: RunFolder) -> None:
        """Find the delta now, while all rows are at hand, so that an export need not read them."""
        super()._save_continuation(folder)

        def write() -> None:
            delta = delta_between(Stored.read(self.task.previous.path), Stored.read(folder.model))
            delta.write(folder.continuation / CHANGES.name)

        self._on_rank_0(write)

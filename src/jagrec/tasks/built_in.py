"""The tasks of `jagrec train`. A new one is a folder beside ranking/, and an entry here."""

from collections.abc import Mapping
from typing import Any

from jagrec.support.errors import InputError
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.interfaces import BuiltInTask, SavedModel
from jagrec.tasks.ranking.task import RankingTask
from jagrec.tasks.ranking.update import RankingUpdate
from jagrec.tasks.retrieval.task import RetrievalTask
from jagrec.tasks.retrieval.update import RetrievalUpdate
from jagrec.tasks.updates import UpdateTask

# A run takes the first that applies. Ranking always does, so it stays last.
TASKS: dict[str, type[BuiltInTask]] = {"retrieval": RetrievalTask, "ranking": RankingTask}
UPDATES: dict[type[SavedModel], type[UpdateTask]] = {
    task.saved_model: task for task in (RetrievalUpdate, RankingUpdate)
}


def task_for(config: TaskConfig) -> type[BuiltInTask]:
    return next(task for task in TASKS.values() if task.applies_to(config))


def saved_model_for(metadata: Mapping[str, Any]) -> type[SavedModel]:
    if (name := metadata.get("task", "ranking")) not in TASKS:
        raise InputError(
            "it was trained with a Task of your own, so it has only weights. Read them from "
            "tensors.safetensors, where their keys start with 'weights/'."
        )
    return TASKS[name].saved_model

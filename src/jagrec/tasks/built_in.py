"""The tasks of `jagrec train`. A new one is a folder beside ranking/, and is named here."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from jagrec.models.features import Factory
from jagrec.support.errors import InputError
from jagrec.tasks.config import TaskConfig
from jagrec.tasks.ranking.model import RankingModel
from jagrec.tasks.ranking.task import RankingTask


def task_for(config: TaskConfig) -> type[RankingTask]:
    """Return the class of the task that these settings ask for."""
    return RankingTask


def model_from_stored(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], factory: Factory | None
) -> RankingModel:
    """Return the model that a MODEL folder describes, ready for its weights."""
    if metadata.get("task", "ranking") != "ranking":
        raise InputError(
            "it was trained with a Task of your own, so it has only weights. Read them from "
            "tensors.safetensors, where their keys start with 'weights/'."
        )
    return RankingModel.from_stored(metadata, tensors, factory)

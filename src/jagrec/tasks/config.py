"""The part of a run's settings that its task reads. It does not import torch."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from jagrec.data.config import DataConfig
from jagrec.models.config import ModelConfig
from jagrec.support.settings import Count, Number, Settings, absolute, setting, settings_class


@settings_class
class RefitOptions(Settings):
    """Validation rows."""

    refit: bool | None = setting(
        None,
        "At the end, let the kept model learn the validation rows too.",
        means="on, unless there are validation files, a preset or a target",
    )


@settings_class
class RetrievalOptions(Settings):
    """Retrieval."""

    seen: Literal["auto", "exclude", "allow"] | None = setting(
        None,
        "Whether lists may have items that the user has had.",
        "auto|exclude|allow",
        means="allow, if at least 3% of events repeat an item",
    )
    negatives: Count | None = setting(
        None, "The items that a step's softmax draws.", "N", means="1024"
    )


@settings_class
class UpdateOptions(Settings):
    """Updates."""

    from_run: Annotated[str, BeforeValidator(absolute)] | None = setting(
        None, "Go on from this finished run, with DATA as its new rows. It stays as it is.", "RUN"
    )
    max_idle: Count | None = setting(
        None, "An id loses its row once this many updates have not had it.", "N", means="never"
    )
    margin: Annotated[Number, Field(ge=0)] | None = setting(
        None,
        "An update fails if it does worse than the model before by this share, such as 0.02.",
        "X",
        means="0.05, or 3 standard errors if that is more",
    )
    force: bool = setting(False, "Publish an update even if it is worse, or its data looks wrong.")


@settings_class
class TaskConfig(UpdateOptions, RetrievalOptions, RefitOptions, ModelConfig, DataConfig):
    """Data."""

    generated_rows: Annotated[Count, Field(ge=100)] = setting(
        200_000, "With no DATA: the rows of the generated click log.", "N"
    )
    from_frames: bool = setting(False, "")  # So that an empty `data` does not pass for no DATA.

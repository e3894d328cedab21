"""The models that `--model` can name, and their settings. It does not import torch."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from jagrec.data.config import BagSizes
from jagrec.support.errors import InputError
from jagrec.support.settings import Count, CountOrZero, Counts, Settings, setting, settings_class


@dataclass(frozen=True)
class BuiltIn:
    factory: str  # "module:function", which takes a FeatureSpec, as a user's factory does.
    own_settings: dict[str, Any] = field(default_factory=dict)  # With defaults. Fields have None.


MODELS = {
    "dlrm": BuiltIn("jagrec.models.dlrm:build_dlrm"),
    "dlrm_dcn": BuiltIn("jagrec.models.dlrm:build_dcn", {"cross_layers": 2, "cross_rank": 32}),
    "dlrm_projection": BuiltIn(
        "jagrec.models.dlrm:build_projection", {"projection_layers": [64], "projection_vectors": 4}
    ),
    "deepfm": BuiltIn("jagrec.models.deepfm:build_deepfm"),
}


def _model_name(name: str) -> str:
    if name not in MODELS and not re.fullmatch(r"[\w.]+:[\w.<>]+", name):
        raise ValueError(f"should be {', '.join(map(repr, MODELS))} or package.module:factory")
    return name


@settings_class
class ModelConfig(Settings):
    """Model."""

    model: Annotated[str, AfterValidator(_model_name)] = setting(
        "dlrm", f"{', '.join(MODELS)}, or package.module:factory for your own.", "NAME"
    )
    embedding_dim: Count = setting(16, "The dimension of the embedding tables.", "N")
    bottom_layers: Counts = setting(
        [64], "The hidden sizes of the dense features' MLP.", "SIZE,..."
    )
    top_layers: Annotated[Counts, Field(min_length=1)] = setting(
        [64], "The hidden sizes of the top MLP.", "SIZE,..."
    )
    cross_layers: Count | None = setting(None, "For dlrm_dcn: cross layers.", "N", means="2")
    cross_rank: Count | None = setting(None, "For dlrm_dcn: their rank.", "N", means="32")
    projection_layers: Counts | None = setting(
        None, "For dlrm_projection: the hidden sizes of each branch.", "SIZE,...", means="64"
    )
    projection_vectors: Count | None = setting(
        None, "For dlrm_projection: the vectors that each branch makes.", "N", means="4"
    )
    start: Literal["additive", "random"] | None = setting(
        None,
        "The initial weights: those of a fitted additive model, or random ones.",
        "additive|random",
        means="additive for dlrm, or else random",
    )
    table_dtype: Literal["fp32", "fp16", "bf16"] = setting(
        "fp32", "The type in which tables are stored.", "fp32|fp16|bf16"
    )
    multi_hot: BagSizes | None = setting(
        None, "Expand each id to a synthetic bag of this size.", "mlperf|SIZE,..."
    )
    ttl: CountOrZero | None = setting(
        None,
        "With mpzch: an id may lose its row once it is idle this long.",
        "STEPS",
        means="never",
    )
    eviction_interval: Count | None = setting(
        None,
        "With mch: how often rows are reassigned.",
        "STEPS",
        means="a 50th of an epoch, and at most 10",
    )

    def check_model(self) -> None:
        """Refuse settings that the chosen model has no use for."""
        for name, other in MODELS.items():
            own = [key for key in other.own_settings if key in settings_of_other_models(self.model)]
            if any(getattr(self, key) is not None for key in own):
                raise InputError(f"{' and '.join(own)} are for {name}, not {self.model}.")
        if self.model != "dlrm" and self.start == "additive":
            raise InputError(f"--model {self.model} has no additive start. Set start to random.")

    def with_model_defaults(self) -> Self:
        defaults = {"start": "additive" if self.model == "dlrm" else "random"}
        if self.model in MODELS:
            defaults |= MODELS[self.model].own_settings
        unset: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self, k) is None}
        return replace(self, **unset)


def settings_of_other_models(model: str | None) -> list[str]:
    own = MODELS[model].own_settings if model and model in MODELS else {}
    return [key for other in MODELS.values() for key in other.own_settings if key not in own]

"""The models that `--model` can name, and their settings. It does not import torch."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from jagrec.data.config import BagSizes
from jagrec.support.errors import InputError
from jagrec.support.settings import (
    Count,
    CountOrZero,
    Counts,
    Number,
    Settings,
    setting,
    settings_class,
)


@dataclass(frozen=True)
class BuiltIn:
    factory: str  # "module:function", which takes a FeatureSpec, as a user's factory does.
    own_settings: dict[str, Any] = field(default_factory=dict)  # With defaults. Fields have None.


DEFAULT_MODEL = "cross_stats"
MODELS = {
    DEFAULT_MODEL: BuiltIn(
        "jagrec.models.cross_stats.network:CrossStats", {"crosses": 32, "dropout": 0.2}
    ),
    "dlrm": BuiltIn("jagrec.models.dlrm:build_dlrm"),
    "dlrm_dcn": BuiltIn("jagrec.models.dlrm:build_dcn", {"cross_layers": 2, "cross_rank": 32}),
    "dlrm_projection": BuiltIn(
        "jagrec.models.dlrm:build_projection", {"projection_layers": [64], "projection_vectors": 4}
    ),
    "deepfm": BuiltIn("jagrec.models.deepfm:build_deepfm"),
}


# The networks of retrieval, with their own settings. models/retriever.py builds them.
_ATTENTION = {"max_len": 50, "dropout": 0.5, "layers": 2, "heads": 2}
RETRIEVAL_MODELS: dict[str, dict[str, Any]] = {
    "sasrec": _ATTENTION,
    "hstu": _ATTENTION,
    "two_tower": {"max_len": 50, "dropout": 0.5},
}
_OWN_SETTINGS = {name: model.own_settings for name, model in MODELS.items()} | RETRIEVAL_MODELS
_RANKING_DIM, _LAYERS = 16, [64]


def is_users_own(model: str | None) -> bool:
    return model is not None and model not in _OWN_SETTINGS


def _model_name(name: str) -> str:
    if is_users_own(name) and not re.fullmatch(r"[\w.]+:[\w.<>]+", name):
        raise ValueError(
            f"should be {', '.join(map(repr, _OWN_SETTINGS))} or package.module:factory"
        )
    return name


@settings_class
class ModelConfig(Settings):
    """Model."""

    model: Annotated[str, AfterValidator(_model_name)] | None = setting(
        None,
        f"{', '.join(MODELS)}, or package.module:factory for your own. For retrieval: "
        f"{', '.join(RETRIEVAL_MODELS)}.",
        "NAME",
        means=f"{DEFAULT_MODEL}; for retrieval, sasrec",
    )
    embedding_dim: Count | None = setting(
        None, "The dimension of the embedding tables.", "N", means="16; for retrieval, 64"
    )
    bottom_layers: Counts | None = setting(
        None,
        "For DLRMs and deepfm: the hidden sizes of the dense features' MLP.",
        "SIZE,...",
        means="64",
    )
    top_layers: Annotated[Counts, Field(min_length=1)] | None = setting(
        None,
        "The hidden sizes of the top MLP.",
        "SIZE,...",
        means=f"64; for {DEFAULT_MODEL}, by the number of rows",
    )
    crosses: Annotated[CountOrZero, Field(le=1000)] | None = setting(
        None,
        f"For {DEFAULT_MODEL}: the most crosses of columns.",
        "N",
        means="up to 64, by the number of rows",
    )
    cross_layers: Count | None = setting(None, "For dlrm_dcn: cross layers.", "N", means="2")
    cross_rank: Count | None = setting(None, "For dlrm_dcn: their rank.", "N", means="32")
    projection_layers: Counts | None = setting(
        None, "For dlrm_projection: the hidden sizes of each branch.", "SIZE,...", means="64"
    )
    projection_vectors: Count | None = setting(
        None, "For dlrm_projection: the vectors that each branch makes.", "N", means="4"
    )
    max_len: Annotated[Count, Field(le=10_000)] | None = setting(
        None,
        "For retrieval: how many of a user's latest events the network reads.",
        "N",
        means="50",
    )
    layers: Count | None = setting(None, "For sasrec and hstu: attention blocks.", "N", means="2")
    heads: Count | None = setting(None, "For sasrec and hstu: heads of a block.", "N", means="2")
    dropout: Annotated[Number, Field(ge=0, lt=1)] | None = setting(
        None,
        f"For {DEFAULT_MODEL} and retrieval: the share of activations that training drops.",
        "X",
        means="up to 0.2, by the number of rows; for retrieval, 0.5",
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

    @property
    def dim(self) -> int:
        """`embedding_dim`, or its default for ranking."""
        return self.embedding_dim or _RANKING_DIM

    @property
    def layers_at_bottom(self) -> list[int]:
        return _LAYERS if self.bottom_layers is None else self.bottom_layers

    @property
    def layers_on_top(self) -> list[int]:
        return self.top_layers or _LAYERS

    def check_model(self) -> None:
        """Refuse settings that the chosen model has no use for."""
        if self.model is None:  # The task will choose it.
            return
        for name, settings in _OWN_SETTINGS.items():
            own = [key for key in settings if key in settings_of_other_models(self.model)]
            if any(getattr(self, key) is not None for key in own):
                verb = "are" if own[1:] else "is"
                raise InputError(f"{' and '.join(own)} {verb} for {name}, not {self.model}.")
        if self.model == DEFAULT_MODEL and self.bottom_layers is not None:
            raise InputError(f"{DEFAULT_MODEL} has no bottom_layers. Pass --model dlrm.")
        if self.model != "dlrm" and self.start == "additive":
            raise InputError(f"--model {self.model} has no additive start. Set start to random.")

    def with_model_defaults(self) -> Self:
        model = self.model or "dlrm"
        defaults = {"model": model, "embedding_dim": self.dim, **_OWN_SETTINGS.get(model, {})}
        defaults["start"] = "additive" if model == "dlrm" else "random"
        if model not in RETRIEVAL_MODELS:
            defaults["top_layers"] = self.layers_on_top
            defaults["bottom_layers"] = None if model == DEFAULT_MODEL else self.layers_at_bottom
        unset: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self, k) is None}
        return replace(self, **unset)


def settings_of_other_models(model: str | None) -> list[str]:
    own = _OWN_SETTINGS.get(model or "", {})
    return [key for other in _OWN_SETTINGS.values() for key in other if key not in own]

"""The settings of a run: defaults, then a YAML file, then flags."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml

from jagrec.data.config import DataConfig, check_consistent
from jagrec.support.errors import InputError
from jagrec.support.settings import flag, setting
from jagrec.training.presets import DECAY_SHARE, MODELS, PRESETS, WARMUP_SHARE

PRECISIONS = ("fp32", "bf32", "bf16", "fp16")
# A sorted map's revision takes several steps' time, and until it comes a new id learns nothing.
_REVISIONS_AN_EPOCH, _LONGEST_INTERVAL = 50, 10
_HEADER = "# The settings of a jagrec run. To repeat it: jagrec train --config THIS_FILE --out RUN"


@dataclass(frozen=True)
class TrainConfig(DataConfig):
    """docs/command-line.md explains each setting. None stands for a default that adapts."""

    generated_rows: int = setting(200_000, "integer", least=100)
    multi_hot: str | list[int] | None = setting(None, "bag sizes")
    ttl: int | None = setting(None, "integer", least=0)
    eviction_interval: int | None = setting(None, "integer")

    preset: str | None = setting(None, "text", choices=tuple(PRESETS))
    model: str = setting("dlrm", "text", choices=tuple(MODELS))
    embedding_dim: int = setting(16, "integer")
    bottom_layers: list[int] = setting([64], "sizes", least=0)
    top_layers: list[int] = setting([64], "sizes")
    cross_layers: int | None = setting(None, "integer")
    cross_rank: int | None = setting(None, "integer")
    projection_layers: list[int] | None = setting(None, "sizes", least=0)
    projection_vectors: int | None = setting(None, "integer")
    start: str | None = setting(None, "text", choices=("additive", "random"))

    epochs: int = setting(10, "integer")
    patience: int | None = setting(None, "integer", least=0)
    refit: bool | None = setting(None, "switch")
    target_auc: float | None = setting(None, "fraction")
    eval_every: int | None = setting(None, "integer")
    batch_size: int | None = setting(None, "integer")
    optimizer: str = setting("adam", "text", choices=("adam", "sgd", "adagrad"))
    table_optimizer: str = setting(
        "rowwise_adagrad", "text", choices=("rowwise_adagrad", "sgd", "adagrad")
    )
    lr: float = setting(0.002, "rate")
    table_lr: float | None = setting(None, "rate")
    warmup_steps: int | None = setting(None, "integer", least=0)
    decay_start: int | None = setting(None, "integer", least=0)
    decay_steps: int | None = setting(None, "integer", least=0)

    precision: str = setting("fp32", "text", choices=PRECISIONS)
    table_dtype: str = setting("fp32", "text", choices=("fp32", "fp16", "bf16"))
    compile: bool = setting(False, "switch")
    device: str = setting("cpu", "text")
    checkpoint_every: int = setting(1000, "integer")
    nproc: int | None = setting(None, "integer")
    sharding: str = setting("auto", "name or path")
    memory_budget: str | None = setting(None, "bytes")
    offload_dir: str | None = setting(None, "folder")
    timeout: float = setting(600.0, "rate")
    tensorboard: bool = setting(False, "switch")

    def updated(self, settings: Mapping[str, Any], file: Path | str | None = None) -> Self:
        """A preset comes first, so that the settings beside it win."""
        config = super().updated(settings, file)
        if config.preset not in (None, self.preset):
            return super().updated({**PRESETS[config.preset or ""], **settings}, file)
        if self.table_lr and config.lr != self.lr and "table_lr" not in settings:
            return replace(config, table_lr=self.table_lr * config.lr / self.lr)
        return config

    def check_consistent(self) -> None:
        check_consistent(self)
        for model, own in MODELS.items():
            if model != self.model and any(getattr(self, name) is not None for name in own):
                raise InputError(f"{' and '.join(own)} are for {model}, not {self.model}.")
        if self.model != "dlrm" and self.start == "additive":
            raise InputError(f"--model {self.model} has no additive start. Set start to random.")
        if self.memory_budget and Path(self.sharding).is_file():
            raise InputError("--memory-budget is for the planner. Give a plan its own locations.")
        if self.decay_start is not None and self.decay_steps == 0:
            raise InputError("--decay-steps 0 turns the decay off, so it has no --decay-start.")

    def resolved(self, train_rows: int) -> "TrainConfig":
        """With the defaults that adapt to the data filled in.

        Few rows make quickly moving tables overfit. With more, the tables need the higher rate to
        learn interactions within the one or two epochs before they do.
        """
        for name, id_map in ("ttl", "mpzch"), ("eviction_interval", "mch"):
            if getattr(self, name) is not None and self.id_map != id_map:
                raise InputError(f"{flag(name)} is for --id-map {id_map}, not {self.id_map}.")
        adapted = 2 ** min(max(round(math.log2(0.75 * math.sqrt(train_rows))), 4), 11)
        batch_size, interval = self.batch_size or adapted, self.eviction_interval
        if self.id_map == "mch" and interval is None:
            interval = min(
                math.ceil(train_rows / batch_size / _REVISIONS_AN_EPOCH), _LONGEST_INTERVAL
            )
        if self.target_auc and self.task == "regression":
            raise InputError("a regression has no AUC, so --target-auc cannot be reached.")
        table_lr = self.lr
        if self.optimizer == "adam" and self.table_optimizer != "sgd":
            table_lr = float(f"{self.lr * min(max(train_rows / 1500, 20), 50):.3g}")
        return replace(
            self._scheduled(self.epochs * math.ceil(train_rows / batch_size)),
            batch_size=batch_size,
            table_lr=self.table_lr or table_lr,
            eviction_interval=interval,
            patience=(0 if self.target_auc else 3) if self.patience is None else self.patience,
            refit=self._refits() if self.refit is None else self.refit,
            start=self.start or ("additive" if self.model == "dlrm" else "random"),
            **{name: v for name, v in MODELS[self.model].items() if getattr(self, name) is None},
        )

    def _refits(self) -> bool:
        """Not if the user will test on the held-out rows, or wants the validated model itself."""
        return not (self.valid or self.target_auc or self.preset)

    def _scheduled(self, steps: int) -> "TrainConfig":
        """A decay that lacks its start or its length ends with the run."""
        warmup, start, length = self.warmup_steps, self.decay_start, self.decay_steps
        if warmup is None:
            warmup = math.ceil(WARMUP_SHARE * steps) if self.preset else 0
        if length is None and start is not None:
            if start >= steps:
                raise InputError(f"--decay-start is {start}, and the run has only {steps} steps.")
            length = steps - start
        elif length is None:
            length = math.ceil(DECAY_SHARE * steps) if self.preset else 0
        if start is None and length:
            start = max(steps - length, 0)
        return replace(self, warmup_steps=warmup, decay_start=start, decay_steps=length)

    def to_yaml(self) -> str:
        settings = asdict(self)
        text = yaml.safe_dump(
            settings, sort_keys=False, default_flow_style=None, allow_unicode=True
        )
        return f"{_HEADER}\n{text}"

"""TrainConfig: every setting of a run. It does not import torch."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, model_validator
from pydantic_core import ArgsKwargs

from jagrec.data.config import check_consistent
from jagrec.support.errors import InputError
from jagrec.support.settings import (
    Count,
    CountOrZero,
    Folder,
    Fraction,
    Positive,
    Settings,
    Size,
    flag,
    setting,
    settings_class,
)
from jagrec.tasks.config import TaskConfig
from jagrec.training.presets import DECAY_SHARE, MOST_TABLE_ROWS, PRESETS, WARMUP_SHARE

# What `table_optimizer` offers. training/optimizers.py has the options that differ from a default.
TABLE_OPTIMIZERS = {
    "rowwise_adagrad": "jagrec.kernels.optimizers.adagrad:RowWiseAdagrad",
    "sgd": "torch.optim:SGD",
    "adagrad": "torch.optim:Adagrad",
}
PRECISIONS = ("fp32", "bf32", "bf16", "fp16")
# A sorted map's revision takes several steps' time, and until it comes a new id learns nothing.
_REVISIONS_AN_EPOCH, _LONGEST_INTERVAL = 50, 10
_HEADER = "# The settings of a jagrec run. To repeat it: jagrec train --config THIS_FILE --out RUN"


def _table_optimizer(name: str) -> str:
    if name not in TABLE_OPTIMIZERS:
        raise ValueError(f"should be {' or '.join(map(repr, TABLE_OPTIMIZERS))}")
    return name


def _strategy_or_file(value: Any) -> Any:
    is_file = isinstance(value, str | os.PathLike) and Path(value).is_file()
    return str(Path(value).absolute()) if is_file else value


@settings_class
class ScheduleOptions(Settings):
    """Length of training."""

    epochs: Count | None = setting(
        None,
        "The most passes over the data.",
        "N",
        means="10; for retrieval, by the number of events",
    )
    batch_size: Count | None = setting(
        None,
        "Samples in a step, over all ranks.",
        "N",
        means="the power of 2 nearest 0.75 sqrt(rows), from 16 to 2048",
    )
    patience: CountOrZero | None = setting(
        None,
        "After this many validations with no new best, train only the tables; after as many more, "
        "stop. 0 turns both off.",
        "N",
        means="3, or 0 with a target",
    )
    eval_every: Count | None = setting(
        None, "How often to validate.", "STEPS", means="up to four times an epoch"
    )
    target_auc: Fraction | None = setting(
        None, "Stop at this AUC. If it is not reached, the command exits with status 3.", "X"
    )


@settings_class
class OptimizerOptions(Settings):
    """Optimizers."""

    optimizer: Literal["adam", "sgd", "adagrad"] = setting(
        "adam", "The optimizer of the dense layers.", "adam|sgd|adagrad"
    )
    table_optimizer: Annotated[str, AfterValidator(_table_optimizer)] = setting(
        "rowwise_adagrad", "The optimizer of the tables.", "|".join(TABLE_OPTIMIZERS)
    )
    lr: Positive = setting(0.002, "The dense layers' learning rate. The tables' follows it.", "X")
    table_lr: Positive | None = setting(
        None,
        "The tables' learning rate.",
        "X",
        means="with adam and Adagrad tables, lr * clamp(training rows / 1500, 20, 50); else lr",
    )
    warmup_steps: CountOrZero | None = setting(
        None, "Both rates rise linearly for this long.", "STEPS", means="0"
    )
    decay_start: CountOrZero | None = setting(
        None, "The rates start to fall after this many steps.", "STEPS", means="no decay"
    )
    decay_steps: CountOrZero | None = setting(
        None,
        "They fall quadratically for this long, to 1e-4 of their value; 0 for no decay. Given only "
        "a start or a length, the decay ends with the run.",
        "STEPS",
    )


@settings_class
class HardwareOptions(Settings):
    """Hardware and ranks."""

    device: str = setting("cpu", "Where to train.", "cpu|cuda")
    nproc: Count | None = setting(
        None, "Ranks on each host.", "N", means="one for each NUMA node; in Python, 1"
    )
    sharding: Annotated[str, BeforeValidator(_strategy_or_file)] = setting(
        "auto", "A sharding strategy for all tables, or a plan's JSON file.", "NAME|FILE"
    )
    precision: Literal["fp32", "bf32", "bf16", "fp16"] = setting(
        "fp32", "The precision of the MLPs' matrix products in training.", "|".join(PRECISIONS)
    )
    compile: bool = setting(False, "Compile the model with torch.compile.")
    memory_budget: Size | None = setting(
        None,
        "The planner's memory for each host or GPU, such as 8GB. Tables beyond it are offloaded.",
        "SIZE",
        means="85% of the memory",
    )
    offload_dir: Folder | None = setting(
        None,
        "The folder for offloaded tables.",
        "DIR",
        means="JAGREC_OFFLOAD_DIR, TMPDIR or /var/tmp",
    )
    timeout: Positive = setting(
        600.0, "End the job if a rank keeps the others waiting this long.", "SECONDS"
    )


@settings_class
class RunOptions(Settings):
    """The run."""

    preset: Literal["kaggle", "mlperf-v1", "mlperf-dcnv2"] | None = setting(
        None, "A published recipe. Other settings override it.", "|".join(PRESETS)
    )
    checkpoint_every: Count = setting(1000, "Save a checkpoint at least this often.", "STEPS")
    tensorboard: bool = setting(False, "Log each validation to RUN/tensorboard.")


@settings_class
class TrainConfig(RunOptions, HardwareOptions, OptimizerOptions, ScheduleOptions, TaskConfig):
    """The settings of a run, under the names of the YAML keys and the command's flags.

    It is immutable, and checked when it is made: `TrainConfig(epochs=3, lr=0.001)`. None stands for
    a default that depends on the data. A `Trainer` reads the settings for the length of training,
    optimizers, hardware and the run, and `seed`. Those for data and the model are for its task.

    Raises:
        ValueError: A name is unknown, or a value is invalid.
    """

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: ArgsKwargs) -> ArgsKwargs:
        settings = given.kwargs or {}
        return ArgsKwargs(given.args, PRESETS.get(str(settings.get("preset")), {}) | settings)

    def updated(self, settings: Mapping[str, Any], file: Path | str | None = None) -> Self:
        """Return a copy with these settings. A preset among them applies before the others."""
        config = Settings.updated(self, settings, file)
        if config.preset and config.preset != self.preset:
            return Settings.updated(self, {**PRESETS[config.preset], **settings}, file)
        if self.table_lr and config.lr != self.lr and "table_lr" not in settings:
            return replace(config, table_lr=self.table_lr * config.lr / self.lr)
        return config

    def check_consistent(self) -> None:
        """Refuse settings that contradict each other, or would have no effect."""
        checked = self
        if self.from_run and self.is_for_retrieval:  # Its joined files' kinds are known by now.
            kinds = "numeric", "categorical", "multi_valued", "text", "vector", "ignore"
            checked = self.updated({name: [] for name in kinds} | {"text_encoder": None})
            if self.id_map in (None, "vocabulary"):
                checked = replace(checked, table_rows=None)
        check_consistent(checked)
        if (self.force or self.margin is not None) and not self.from_run:
            name = "--force" if self.force else "--margin"
            raise InputError(f"{name} is for an update, which has --from RUN.")
        if self.max_idle and self.id_map not in (None, "vocabulary") and not self.is_for_retrieval:
            raise InputError(f"--max-idle is for a vocabulary, and not for --id-map {self.id_map}.")
        self.check_model()
        if self.memory_budget and Path(self.sharding).is_file():
            raise InputError("--memory-budget is for the planner. Give a plan its own locations.")
        if self.decay_start is not None and self.decay_steps == 0:
            raise InputError("--decay-steps 0 turns the decay off, so it has no --decay-start.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy with these values for the settings that have none."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def resolved(self, train_rows: int) -> Self:
        """Return a copy in which the defaults that depend on the data are filled in."""
        for name, id_map in ("ttl", "mpzch"), ("eviction_interval", "mch"):
            if getattr(self, name) is not None and self.id_map != id_map:
                raise InputError(f"{flag(name)} is for --id-map {id_map}, not {self.id_map}.")
        if self.target_auc and self.task == "regression":
            raise InputError("a regression has no AUC, so --target-auc cannot be reached.")
        exponent = min(max(round(math.log2(0.75 * math.sqrt(train_rows))), 4), 11)
        batch_size = self.batch_size or 2**exponent
        defaults: dict[str, Any] = {
            "epochs": (epochs := self.epochs or 10),
            "batch_size": batch_size,
            "table_lr": self._default_table_lr(train_rows),
            "patience": 0 if self.target_auc else 3,
            # Not if the user will test on the held-out rows, or wants the validated model itself.
            "refit": not (self.valid or self.target_auc or self.preset),
        }
        if self.id_map == "mch":
            interval = math.ceil(train_rows / batch_size / _REVISIONS_AN_EPOCH)
            defaults["eviction_interval"] = min(interval, _LONGEST_INTERVAL)
        schedule = self._schedule(epochs * math.ceil(train_rows / batch_size))
        return replace(self.with_defaults(defaults), **schedule).with_model_defaults()

    def with_table_limit(self) -> Self:
        """Return a copy with its preset's limit on the rows of a vocabulary, unless it has one."""
        if self.table_rows or self.id_map not in (None, "vocabulary"):
            return self
        return replace(self, table_rows=MOST_TABLE_ROWS.get(self.preset or ""))

    def to_yaml(self) -> str:
        text = yaml.safe_dump(
            asdict(self), sort_keys=False, default_flow_style=None, allow_unicode=True
        )
        return f"{_HEADER}\n{text}"

    def _default_table_lr(self, train_rows: int) -> float:
        """With few rows, tables that move quickly overfit.

        With more, they need a higher rate, to learn interactions in the one or two epochs before
        they overfit.
        """
        if self.optimizer != "adam" or "adagrad" not in self.table_optimizer:
            return self.lr
        return float(f"{self.lr * min(max(train_rows / 1500, 20), 50):.3g}")

    def _schedule(self, steps: int) -> dict[str, Any]:
        """The warm-up and decay. A decay that lacks its start or its length ends with the run."""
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
        return {"warmup_steps": warmup, "decay_start": start, "decay_steps": length}

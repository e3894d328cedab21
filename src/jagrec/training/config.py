"""The settings of a run: defaults, then a YAML file, then flags."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml

from jagrec.data.config import DataConfig
from jagrec.errors import InputError
from jagrec.settings import flag, setting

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

    model: str = setting("dlrm", "text", choices=("dlrm",))
    embedding_dim: int = setting(16, "integer")
    bottom_layers: list[int] = setting([64], "sizes", least=0)
    top_layers: list[int] = setting([64], "sizes")

    epochs: int = setting(10, "integer")
    patience: int = setting(3, "integer", least=0)
    batch_size: int | None = setting(None, "integer")
    lr: float = setting(0.002, "rate")
    table_lr: float | None = setting(None, "rate")
    device: str = setting("cpu", "text")
    checkpoint_every: int = setting(1000, "integer")
    nproc: int = setting(1, "integer")
    sharding: str = setting("auto", "name or path")
    timeout: float = setting(600.0, "rate")

    def updated(self, settings: Mapping[str, Any], file: Path | str | None = None) -> Self:
        config = super().updated(settings, file)
        if self.table_lr and config.lr != self.lr and "table_lr" not in settings:
            return replace(config, table_lr=self.table_lr * config.lr / self.lr)
        return config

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
        table_lr = float(f"{self.lr * min(max(train_rows / 1500, 20), 50):.3g}")
        return replace(
            self,
            batch_size=batch_size,
            table_lr=self.table_lr or table_lr,
            eviction_interval=interval,
        )

    def to_yaml(self) -> str:
        settings = asdict(self)
        text = yaml.safe_dump(
            settings, sort_keys=False, default_flow_style=None, allow_unicode=True
        )
        return f"{_HEADER}\n{text}"

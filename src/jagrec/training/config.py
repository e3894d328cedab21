"""The settings of a run: defaults, then a YAML file, then flags."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from jagrec.errors import InputError, suggest
from jagrec.yaml_files import read_yaml

_HEADER = "# The settings of a jagrec run. To repeat it: jagrec train --config THIS_FILE --out RUN"


def _setting(default: Any, kind: str, *, least: int = 1, choices: tuple[str, ...] = ()) -> Any:
    metadata = {"kind": kind, "least": least, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class TrainConfig:
    """docs/command-line.md explains each setting. None stands for a default that adapts."""

    data: list[str] = _setting([], "paths")
    generated_rows: int = _setting(200_000, "integer", least=100)
    valid: list[str] = _setting([], "paths")
    valid_fraction: float = _setting(0.1, "fraction")
    split: str = _setting("tail", "text", choices=("tail", "random"))
    min_count: int = _setting(3, "integer")

    model: str = _setting("dlrm", "text", choices=("dlrm",))
    embedding_dim: int = _setting(16, "integer")
    bottom_layers: list[int] = _setting([64], "sizes", least=0)
    top_layers: list[int] = _setting([64], "sizes")

    epochs: int = _setting(10, "integer")
    patience: int = _setting(3, "integer", least=0)
    batch_size: int | None = _setting(None, "integer")
    lr: float = _setting(0.003, "rate")
    table_lr: float | None = _setting(None, "rate")
    seed: int = _setting(0, "integer", least=0)
    device: str = _setting("cpu", "text")
    checkpoint_every: int = _setting(1000, "integer")
    nproc: int = _setting(1, "integer")
    sharding: str = _setting("auto", "name or path")
    timeout: float = _setting(600.0, "rate")

    def updated(self, settings: Mapping[str, Any], file: Path | None = None) -> "TrainConfig":
        """With these settings checked and put in. They come from `file`, or else from flags."""
        known = {spec.name: spec for spec in fields(self)}
        checked: dict[str, Any] = {}
        for name, value in settings.items():
            if name not in known:
                hint = suggest(str(name), known)
                raise InputError(f"{file}: there is no setting '{name}'. {hint}")
            spec = known[name]
            try:
                adapts = value is None and spec.default is None
                checked[name] = None if adapts else _convert(value, **spec.metadata)
            except ValueError as wanted:
                where = f"{file}: {name}" if file else f"--{name.replace('_', '-')}"
                raise InputError(f"{where} is {value!r}, and must be {wanted}.") from None
        if self.table_lr and checked.get("lr", self.lr) != self.lr and "table_lr" not in checked:
            checked["table_lr"] = self.table_lr * checked["lr"] / self.lr
        return replace(self, **checked)

    def resolved(self, train_rows: int) -> "TrainConfig":
        """With the defaults that adapt to the data filled in.

        Few rows make quickly moving tables overfit. With more, the tables need the higher rate to
        learn interactions within the one or two epochs before they do.
        """
        batch_size = 2 ** min(max(round(math.log2(0.75 * math.sqrt(train_rows))), 4), 11)
        table_lr = float(f"{self.lr * min(max(train_rows / 3000, 10), 40):.3g}")
        return replace(
            self, batch_size=self.batch_size or batch_size, table_lr=self.table_lr or table_lr
        )

    def to_yaml(self) -> str:
        return (
            f"{_HEADER}\n{yaml.safe_dump(asdict(self), sort_keys=False, default_flow_style=None)}"
        )


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path}, line 1: expected settings, one a line, such as 'epochs: 2'.")
    return settings


def _convert(value: Any, kind: str, least: int, choices: tuple[str, ...]) -> Any:
    """The value in its setting's type. A ValueError says what would have been right."""
    if kind == "paths":
        paths = value if isinstance(value, list) else [value]
        if not all(isinstance(path, str | Path) for path in paths):
            raise ValueError("a file's name, or a list of them")
        return [str(Path(os.path.expanduser(path)).absolute()) for path in paths]
    if kind == "sizes":
        if not isinstance(value, list) or not all(type(n) is int and n > 0 for n in value):
            raise ValueError("a list of layer sizes, such as [256, 64]")
        if len(value) < least:
            raise ValueError("a list of at least one layer size")
        return value
    if kind == "name or path" and isinstance(value, str) and Path(value).is_file():
        return str(Path(value).absolute())
    if kind in ("text", "name or path"):
        if not isinstance(value, str) or (choices and value not in choices):
            raise ValueError(" or ".join(map(repr, choices)) or "text")
        return value
    if kind == "integer":
        if type(value) is not int or not least <= value < 2**63:
            raise ValueError(f"a whole number from {least} up")
        return value
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < (1 if kind == "fraction" else 1e36):
        raise ValueError(f"a number above 0 and below {1 if kind == 'fraction' else 1e36}")
    return number

"""Frozen dataclasses of settings that check what flags and YAML files give them."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from jagrec.support.errors import InputError, printable, suggest
from jagrec.support.yaml_files import read_yaml

_LARGEST_RATE = 1e36


def setting(default: Any, kind: str, *, least: int = 1, choices: tuple[str, ...] = ()) -> Any:
    metadata = {"kind": kind, "least": least, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    def updated(self, settings: Mapping[str, Any], file: Path | str | None = None) -> Self:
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
                where = f"{file}: {name}" if file else flag(name)
                raise InputError(
                    f"{where} is {printable(repr(value), 200)}, and must be {wanted}."
                ) from None
        return replace(self, **checked)

    @classmethod
    def within(cls, settings: "Settings") -> Self:
        """This class's part of the settings of a subclass."""
        return cls(**{spec.name: getattr(settings, spec.name) for spec in fields(cls)})


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path}, line 1: expected settings, one a line, such as 'epochs: 2'.")
    return settings


def bytes_in(size: Any, least: int = 1) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) ?([kmgt])(i?)b?", str(size).strip().lower())
    count = 0 if str(size) == "0" else -1
    if found:
        count = round(
            float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1)
        )
    if count < least:
        raise ValueError("a size with its unit, such as 80GB or 1.5TiB")
    return count


def _convert(value: Any, kind: str, least: int, choices: tuple[str, ...]) -> Any:
    """The value in its setting's type. A ValueError says what would have been right."""
    several = list(value) if isinstance(value, list | tuple) else [value]
    match kind:
        case "paths":
            if not all(isinstance(path, str | os.PathLike) for path in several):
                raise ValueError("a file's name, or a list of them")
            return [str(Path(os.path.expanduser(path)).absolute()) for path in several]
        case "label":
            if len(several) != 1:
                raise ValueError("one column: a model has one --label. Put the others in --ignore")
            return _column_name(several[0])
        case "cell":
            if type(value) not in (str, int, float) or not str(value).strip():
                raise ValueError("a cell's text, in quotes if YAML reads it as something else")
            return str(value)
        case "name":
            return _column_name(value)
        case "names":
            return [_column_name(name) for name in several]
        case "sizes":
            if not isinstance(value, list) or not all(type(n) is int and n > 0 for n in value):
                raise ValueError("a list of layer sizes, such as [256, 64]")
            if len(value) < least:
                raise ValueError("a list of at least one layer size")
            return value
        case "bag sizes":
            texts = ",".join(map(str, several)).replace(" ", "").split(",")
            if value != "mlperf" and not all(n.isdecimal() and 0 < int(n) <= 10_000 for n in texts):
                raise ValueError("'mlperf', or sizes from 1 to 10000, such as 3,1,20")
            return value if value == "mlperf" else list(map(int, texts))
        case "name or path" if isinstance(value, str) and Path(value).is_file():
            return str(Path(value).absolute())
        case "text" | "name or path":
            if not isinstance(value, str) or (choices and value not in choices):
                raise ValueError(" or ".join(map(repr, choices)) or "text")
            return value
        case "bytes":
            bytes_in(value)
            return value
        case "folder":
            if not isinstance(value, str | os.PathLike) or Path(value).is_file():
                raise ValueError("a folder's name")
            return os.path.abspath(os.path.expanduser(value))
        case "separator":
            return _separator(value)
        case "encoding":
            try:
                b"    ".decode(value, "replace")
            except (LookupError, TypeError, ValueError):
                raise ValueError("an encoding, such as cp1251 or shift_jis") from None
            return value
        case "switch":
            if not isinstance(value, bool):
                raise ValueError("true or false")
            return value
        case "integer":
            if type(value) is not int or not least <= value < 2**63:
                raise ValueError(f"a whole number from {least} up")
            return value
    return _number(value, kind)


def _column_name(value: Any) -> str:
    if type(value) not in (str, int):
        raise ValueError("a column's name, in quotes if YAML reads it as something else")
    return str(value)


def _separator(value: Any) -> str:
    value = "\t" if value in ("tab", "\\t") else value
    is_one = isinstance(value, str) and len(value) == 1 and value.isascii() and value not in '"\n\r'
    if not is_one and value != "::":
        raise ValueError("one character, 'tab' or '::'")
    return value


def _number(value: Any, kind: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    most = 1 if kind == "fraction" else _LARGEST_RATE
    if kind == "number" and not math.isfinite(number):
        raise ValueError("a number")
    if kind != "number" and not 0 < number < most:
        raise ValueError(f"a number above 0 and below {most}")
    return number

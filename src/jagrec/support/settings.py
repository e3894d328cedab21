"""The base class and the field types of settings, which pydantic checks.

A class of settings is a frozen dataclass for one subject. The first line of its docstring is that
subject's heading in `--help` and in the manual. Larger configs inherit from several, so that an
attribute has the flat name that users type as a flag or a YAML key.
"""

import dataclasses
import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from jagrec.support.errors import InputError, printable, suggest
from jagrec.support.yaml_files import read_yaml

Class = TypeVar("Class", bound=type)
_RULES = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings_class(cls: Class) -> Class:
    """Make a dataclass whose values are checked whenever an instance is made."""
    checked: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=_RULES)
    return checked


def setting(default: Any, help: str, metavar: str = "", *, means: str = "") -> Any:
    """Declare a setting. This is the one place where it is documented.

    Args:
        metavar: The form of the flag's value. If it ends in ",...", the flag takes a list.
        means: What the default stands for, if it is None or empty.
    """
    metadata = {"help": help, "metavar": metavar, "means": means}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    def updated(self, settings: Mapping[str, Any], file: Path | str | None = None) -> Self:
        """Return a copy with these settings. They come from `file`, or else from flags."""
        current = {spec.name: getattr(self, spec.name) for spec in dataclasses.fields(self)}
        for name in settings:
            if name not in current:
                hint = suggest(str(name), current)
                raise InputError(f"{file}: there is no setting '{name}'. {hint}")
        try:
            return type(self)(**{**current, **settings})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            where = f"{file}: {name}" if file else flag(name)
            value = printable(repr({**current, **settings}[name]), 200)
            _, _, wanted = first["msg"].partition("should ")
            wanted = re.split(", unable to| after validation", wanted)[0]
            raise InputError(f"{where} is {value}, and must {wanted or 'be changed'}.") from None

    @classmethod
    def within(cls, settings: "Settings") -> Self:
        """Return this class's part of a larger config."""
        return cls(**{spec.name: getattr(settings, spec.name) for spec in dataclasses.fields(cls)})


@dataclasses.dataclass(frozen=True)
class Described:
    """A setting, as the command line and the manual show it."""

    name: str
    subject: str
    help: str
    metavar: str
    default: str
    is_switch: bool

    @property
    def is_list(self) -> bool:
        return self.metavar.endswith(",...")


def describe(config: type[Settings]) -> dict[str, Described]:
    """Return the settings of a class by name, with those of its base classes."""
    found = {}
    for spec in dataclasses.fields(config):
        home = next(c for c in config.__mro__ if spec.name in inspect.get_annotations(c))
        default = spec.default_factory() if callable(spec.default_factory) else spec.default
        if isinstance(default, list):
            default = ",".join(map(str, default))
        found[spec.name] = Described(
            name=spec.name,
            subject=(home.__doc__ or "").partition("\n")[0].rstrip("."),
            help=spec.metadata["help"],
            metavar=spec.metadata["metavar"],
            default=spec.metadata["means"] or ("" if default in (None, "") else str(default)),
            is_switch=spec.type in (bool, bool | None),
        )
    return found


def flag(name: str) -> str:
    return "--from" if name == "from_run" else f"--{name.replace('_', '-')}"  # Python has `from`.


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path}, line 1: expected settings, one a line, such as 'epochs: 2'.")
    return settings


def bytes_in(size: Any, least: int = 1) -> int:
    """Return the bytes in a size such as "80GB"."""
    found = re.fullmatch(r"(\d+\.?\d*) ?([kmgt])(i?)b?", str(size).strip().lower())
    count = 0 if str(size) == "0" else -1
    if found:
        number, prefix, is_binary = found.groups()
        count = round(float(number) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix) + 1))
    if count < least:
        raise ValueError("a size with its unit, such as 80GB or 1.5TiB")
    return count


# Like pydantic's own, each message below says what the value "should" be.


def as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(type(value), "tolist") else value  # Such as frame.columns.
    return list(value) if isinstance(value, list | tuple) else [value]


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _column_name(value: Any) -> str:
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise ValueError("should be a column's name, in quotes if YAML reads it as something else")
    return str(value)


def absolute(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ValueError("should be the name of a file or folder")
    return str(Path(os.path.expanduser(path)).absolute())


def _size(value: Any) -> str:
    try:
        bytes_in(value)
    except ValueError as wanted:
        raise ValueError(f"should be {wanted}") from None
    return value


def _folder(path: str) -> str:
    if Path(path).is_file():
        raise ValueError("should be a folder")
    return os.path.normpath(path)


Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_not_a_switch)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Positive = Annotated[Number, Field(gt=0, lt=1e36)]  # It has to fit in a float32.
Fraction = Annotated[Number, Field(gt=0, lt=1)]
Counts = Annotated[list[Count], BeforeValidator(as_list)]
Column = Annotated[str, BeforeValidator(_column_name)]
Columns = Annotated[list[Column], BeforeValidator(as_list)]
Paths = Annotated[list[Annotated[str, BeforeValidator(absolute)]], BeforeValidator(as_list)]
Folder = Annotated[str, BeforeValidator(absolute), AfterValidator(_folder)]
Size = Annotated[str, BeforeValidator(_size)]

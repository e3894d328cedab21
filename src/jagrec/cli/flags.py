"""Make flags of a config's settings, and group a command's help by their subjects."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from jagrec.data.config import BadRowOptions, ColumnOptions, DataConfig, ReadOptions
from jagrec.support.errors import InputError, quoted
from jagrec.support.settings import Described, Settings, describe, flag
from jagrec.training.config import TrainConfig

USUAL = "Usual options"
Command = Callable[..., None]
ModelFactory = Annotated[
    str | None,
    typer.Option("--model", metavar="MODULE:FACTORY", help="For a model of your own, its factory."),
]


def _flags_of(config: type[Settings]) -> dict[str, Described]:
    return {name: spec for name, spec in describe(config).items() if name != "data"}


READING = _flags_of(ReadOptions)
SKIPPING = _flags_of(BadRowOptions)
COLUMNS = _flags_of(ColumnOptions) | READING | SKIPPING
PREPARING = _flags_of(DataConfig)
TRAINING = _flags_of(TrainConfig)

# Given twice, these would silently read the files in another way than was meant. Of any other flag
# the last counts, so that a script can override its own defaults.
_GIVEN_ONCE = {"multi_hot", "user", "item", *COLUMNS}
_COLLECTED = {"label", "valid", "join", *(name for name, spec in COLUMNS.items() if spec.is_list)}


def with_flags(
    flags: Mapping[str, Described], usual: Iterable[str] = ()
) -> Callable[[Command], Command]:
    """Replace a command's parameter `flags` by these. It then gets a dict of those given.

    Their values are text, which the config converts and checks. `usual` names those that the help
    lists first.
    """
    first = set(usual)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            values = {n: _value_of(flags[n], v) for n, v in given.items() if v not in (None, [])}
            command(**arguments, flags=values)

        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            if parameter.name == "flags":
                parameters += [_parameter(spec, name in first) for name, spec in flags.items()]
            else:
                parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


class GroupedHelp(TyperCommand):
    """A command whose plain-text help has a section for each `rich_help_panel`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], USUAL: []})
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                subject = getattr(parameter, "rich_help_panel", None) or "Options"
                sections["Arguments" if is_argument else subject].append(record)
        for subject, records in sections.items():
            if records:
                with formatter.section(subject):
                    formatter.write_dl(records)


def split_names(values: Iterable[str]) -> list[str]:
    r"""A flag may be repeated, or list names with commas. A name's own comma is written \,."""
    parts = (part for value in values for part in value.replace("\\,", "\0").split(","))
    return [part.replace("\0", ",").strip() for part in parts if part.strip()]


def _value_of(spec: Described, given: bool | list[str]) -> Any:
    if isinstance(given, bool):
        return given
    if spec.name in _COLLECTED:
        return split_names(given) if spec.is_list else given
    first, *others = dict.fromkeys(given)
    if others and spec.name in _GIVEN_ONCE:
        both = f"{quoted(first)} and {quoted(others[0])}"
        raise InputError(f"{flag(spec.name)} is given as both {both}. Give it once.")
    return split_names(given[-1:]) if spec.is_list else given[-1]


def _parameter(spec: Described, is_usual: bool) -> inspect.Parameter:
    """Its default is None, so that a config file can take the flag's place."""
    spelling, text = flag(spec.name), spec.help
    if spec.is_switch:
        opposite = spec.name[3:] if spec.name.startswith("no_") else f"no_{spec.name}"
        spelling += f"/{flag(opposite)}"
    if spec.default not in ("", "False"):
        text += f"  [default: {spec.default}]"
    option = typer.Option(
        spelling,
        help=text,
        metavar=spec.metavar or None,
        show_default=False,
        hidden=not spec.help,
        rich_help_panel=USUAL if is_usual else spec.subject,
    )
    kind: Any = bool if spec.is_switch else list[str]
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(
        spec.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )

"""The flags of settings. Commands get them by name, and are handed those that were given."""

import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, NamedTuple

import typer

from jagrec.support.errors import InputError, quoted
from jagrec.support.settings import flag
from jagrec.training.config import PRECISIONS, TrainConfig
from jagrec.training.presets import MODELS, PRESETS


class _Flag(NamedTuple):
    kind: Any
    help: str
    metavar: str | None = None
    has_opposite: bool = False  # A switch --x that comes with --no-x.


def _columns(help: str) -> _Flag:
    return _Flag(list[str], help, "COL,...")


READING = {
    "delimiter": _Flag(str, "What parts the cells, if it is not found.", "CHAR|tab"),
    "decimal": _Flag(str, "The decimal mark, if the file leaves it open.", ".|,"),
    "date_order": _Flag(str, "What comes first in 01/02/2024.", "dmy|mdy"),
    "encoding": _Flag(str, "If it is not UTF-8, UTF-16 or Latin-1.", "NAME"),
    "header": _columns("The columns' names, for a file without them."),
    "no_quotes": _Flag(bool, 'A " is a character like any other.'),
    "multiline_cells": _Flag(bool, "Lines in quotes are one cell, even if they look like rows."),
}
SKIPPING = {"skip_bad_rows": _Flag(bool, "Count bad rows and go on. By default, one stops all.")}
COLUMNS = {
    "label": _Flag(str, "The column to predict.", "COL"),
    "positive": _Flag(str, "Of a label with two values, the one that counts as 1.", "VALUE"),
    "threshold": _Flag(float, "A label counts as positive from this number up.", "X"),
    "task": _Flag(str, "Predict a class, or the label's number.", "binary|regression"),
    "weight": _Flag(str, "The column that says how much each row counts.", "COL"),
    "numeric": _columns("Read these as quantities."),
    "categorical": _columns("Read these as ids."),
    "multi_valued": _columns("Read these as lists of ids."),
    "time": _columns("Read these as times. The first orders the split."),
    "ignore": _columns("Leave these out."),
    "list_separator": _Flag(str, "What parts a list's items.  [default: |]", "CHAR"),
    **SKIPPING,
    **READING,
}
PREPARING = {
    **COLUMNS,
    "valid": _Flag(list[Path], "Validate on this file, and split nothing off.", "FILE"),
    "valid_fraction": _Flag(float, "The share of rows to validate on.  [default: 0.1]"),
    "split": _Flag(
        str,
        "Which rows those are. By default, the latest if there is a time column.",
        "tail|random|time",
    ),
    "seed": _Flag(int, "Fixes everything that is random."),
    "id_map": _Flag(
        str, "How values get their rows.  [default: vocabulary]", "vocabulary|hash|mpzch|mch"
    ),
    "min_count": _Flag(int, "Rarer values count as unknown. By default 1 or 3, by the data."),
    "table_rows": _Flag(int, "The most rows of a table. With no vocabulary, 100000."),
    "unknown_rows": _Flag(int, "The rows that unknown values share.  [default: 1]"),
}
RECIPE = {
    "preset": _Flag(str, "A published recipe. Other flags win.", "|".join(PRESETS)),
    "model": _Flag(str, "The architecture.", "|".join(MODELS)),
    "optimizer": _Flag(str, "The MLPs'.", "adam|sgd|adagrad"),
    "table_optimizer": _Flag(str, "The tables'.", "rowwise_adagrad|sgd|adagrad"),
}
TRAINING = {
    **PREPARING,
    "multi_hot": _Flag(str, "Expand each id to a synthetic bag.", "mlperf|SIZE,..."),
    "ttl": _Flag(int, "With mpzch, an id may lose its row this long after its last use.", "STEPS"),
    "eviction_interval": _Flag(
        int, "With mch, how often rows are given. By default 1 to 10.", "STEPS"
    ),
    **RECIPE,
    "epochs": _Flag(int, "The most passes over the data."),
    "patience": _Flag(int, "Validations with no gain to stop after; 0 for never.  [default: 3]"),
    "refit": _Flag(
        bool,
        "Let the kept model learn the held-out rows too. By default it does, unless they are "
        "--valid files.",
        has_opposite=True,
    ),
    "target_auc": _Flag(float, "Stop at this AUC. Exit with 3 if it is not reached.", "X"),
    "eval_every": _Flag(int, "By default, validate up to four times an epoch.", "STEPS"),
    "batch_size": _Flag(int, "By default 16 to 2048, by the data's size."),
    "lr": _Flag(float, "The MLPs' learning rate. The tables' follows it."),
    "warmup_steps": _Flag(int, "The rates rise for this long.", "STEPS"),
    "decay_start": _Flag(int, "They start to fall after this many steps.", "STEPS"),
    "decay_steps": _Flag(int, "They fall for this long; 0 for no decay.", "STEPS"),
    "precision": _Flag(str, "Of the MLPs' products in training.", "|".join(PRECISIONS)),
    "table_dtype": _Flag(str, "How the tables are stored.", "fp32|fp16|bf16"),
    "compile": _Flag(bool, "Compile the model with Inductor."),
    "device": _Flag(str, "Where to train."),
    "checkpoint_every": _Flag(int, "Save at least this often.", "STEPS"),
    "nproc": _Flag(int, "Ranks on each host. By default, one for each NUMA node."),
    "sharding": _Flag(str, "A strategy for all tables, or a plan's file.", "NAME|FILE"),
    "memory_budget": _Flag(str, "For a host's tables, as in 8GB. The rest goes to disk.", "SIZE"),
    "offload_dir": _Flag(Path, "The folder for that. By default, /var/tmp.", "DIR"),
    "timeout": _Flag(float, "End the job if a rank is silent this long.", "SECONDS"),
    "tensorboard": _Flag(bool, "Log each validation to RUN/tensorboard."),
}

# Given twice, these would silently read the files in another way than was meant. Of any other flag
# the last counts, so that a script can override its own defaults.
_GIVEN_ONCE = {"multi_hot", *(name for name, spec in COLUMNS.items() if spec.kind in (str, float))}

Command = Callable[..., None]


def with_flags(flags: dict[str, _Flag]) -> Callable[[Command], Command]:
    """Puts these in the place of the command's parameter `flags`, which then gets a dict."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in flags}
            given = {name: value for name, value in values.items() if value not in (None, [])}
            for name in given:
                if name in _GIVEN_ONCE:
                    given[name] = _only_value(name, given[name])
                elif flags[name].kind == list[str]:
                    given[name] = split_names(given[name])
            command(**arguments, flags=given)

        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += (
                map(_parameter, flags.items()) if parameter.name == "flags" else [parameter]
            )
        parameters = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def split_names(values: Iterable[str]) -> list[str]:
    r"""A flag may be repeated, or list names with commas. A name's own comma is written \,."""
    parts = (part for value in values for part in value.replace("\\,", "\0").split(","))
    return [part.replace("\0", ",").strip() for part in parts if part.strip()]


def _only_value(name: str, values: list[Any]) -> Any:
    first, *others = dict.fromkeys(values)
    if others:
        remedy = "Give it once."
        if name == "label":
            remedy = "A model has one label. Give the others to --ignore, or they become features."
        both = f"{quoted(str(first))} and {quoted(str(others[0]))}"
        raise InputError(f"{flag(name)} is given as both {both}. {remedy}")
    return first


def _parameter(item: tuple[str, _Flag]) -> inspect.Parameter:
    """Its default is None, so that a config file can take the flag's place."""
    name, (kind, text, metavar, has_opposite) = item
    default = getattr(TrainConfig(), name)
    text += "" if default is None or isinstance(default, bool | list) else f"  [default: {default}]"
    spelling = f"{flag(name)}/{flag(f'no_{name}')}" if has_opposite else flag(name)
    option = typer.Option(spelling, help=text, metavar=metavar, show_default=False)
    taken: Any = GenericAlias(list, kind) if name in _GIVEN_ONCE else kind
    annotation: Any = Annotated[taken | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )

"""The settings for reading and preparing data. It imports nothing large, so --help is quick."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jagrec.support.errors import InputError
from jagrec.support.settings import (
    Column,
    Columns,
    Count,
    CountOrZero,
    Fraction,
    Number,
    Paths,
    Settings,
    absolute,
    as_list,
    flag,
    setting,
    settings_class,
)

LEARNED_MAPS = ("mpzch", "mch")  # The data keeps its raw ids, and the model gives them rows.
# How data was read that was stored before these settings came.
SETTINGS_OF_FORMAT_1 = {"id_rules": 1, "multiline_cells": True}
_LARGEST_BAG = 10_000
_OF_LABELS = "label", "positive", "threshold", "task"
SplitMethod = Literal["tail", "random", "time", "last"]


def _separator(value: str) -> str:
    value = "\t" if value in ("tab", "\\t") else value
    is_one_character = len(value) == 1 and value.isascii() and value not in '"\n\r'
    if not is_one_character and value != "::":
        raise ValueError("should be one character, 'tab' or '::'")
    return value


def _encoding(name: str) -> str:
    try:
        b"    ".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError("should be an encoding, such as cp1251 or shift_jis") from None
    return name


def _labels(value: Any) -> Any:
    if not (names := as_list(value)):
        raise ValueError("should be a column, or several")
    return names if len(names) > 1 else names[0]


def _label_value(value: Any) -> str:
    if type(value) not in (str, int, float) or not str(value).strip():
        raise ValueError("should be a label's text, in quotes if YAML reads it as something else")
    return str(value)


def _bag_sizes(value: Any) -> str | list[int]:
    texts = ",".join(map(str, as_list(value))).replace(" ", "").split(",")
    if texts == ["mlperf"]:
        return "mlperf"
    if not all(text.isdecimal() and 0 < int(text) <= _LARGEST_BAG for text in texts):
        raise ValueError(f"should be 'mlperf', or sizes from 1 to {_LARGEST_BAG}, such as 3,1,20")
    return list(map(int, texts))


def join_parts(value: Any) -> tuple[str, str]:
    """Return the file and the key of FILE:KEY."""
    if not (found := re.fullmatch(r"((?:[A-Za-z]:[\\/])?[^:]+):(.+)", str(value))):
        raise ValueError("should be a file and its column of keys, such as items.csv:id")
    return absolute(found[1]), found[2]


Join = Annotated[str, BeforeValidator(lambda value: ":".join(join_parts(value)))]
Separator = Annotated[str, AfterValidator(_separator)]
BagSizes = Annotated[str | list[int], BeforeValidator(_bag_sizes)]


@settings_class
class ColumnOptions(Settings):
    """Columns."""

    label: Annotated[Column | list[Column], BeforeValidator(_labels)] | None = setting(
        None, "The column to predict. Repeat it for several.", "COL", means="found by its name"
    )
    positive: Annotated[str, BeforeValidator(_label_value)] | None = setting(
        None, "Of a label with two values, the one that counts as 1.", "VALUE"
    )
    threshold: Number | None = setting(None, "Labels from this number up count as 1.", "X")
    task: Literal["binary", "regression"] | None = setting(
        None, "Predict a class, or the label's number.", "binary|regression", means="by its values"
    )
    weight: Column | None = setting(None, "The column of sample weights.", "COL")
    numeric: Columns = setting([], "Read these columns as quantities.", "COL,...")
    categorical: Columns = setting([], "Read these columns as ids.", "COL,...")
    multi_valued: Columns = setting([], "Read these columns as lists of ids.", "COL,...")
    time: Columns = setting([], "Read these as times. The first orders the split.", "COL,...")
    text: Columns = setting([], "Read these columns as free text.", "COL,...")
    text_encoder: str | None = setting(
        None, "Also embed the text with this sentence-transformers model.", "NAME|DIR"
    )
    vector: Columns = setting([], "Read these columns as lists of floats.", "COL,...")
    history: Columns = setting([], "Read these as lists of earlier items, oldest first.", "COL,...")
    ignore: Columns = setting([], "Leave these columns out.", "COL,...")
    list_separator: Separator | None = setting(
        None, "The character between the items of a list.", "CHAR", means="|"
    )

    @property
    def labels(self) -> list[str]:
        return [] if self.label is None else as_list(self.label)


@settings_class
class EventOptions(Settings):
    """Users, items and side tables."""

    user: Column | None = setting(
        None,
        "The column of users. With --item and no label, it trains a model that recommends. "
        "With a label, their earlier events are features.",
        "COL",
    )
    item: Column | None = setting(None, "The column of items.", "COL")
    sequences: bool = setting(
        False, "Each line is a user, and then that user's items. It is detected if lengths differ."
    )
    join: Annotated[list[Join], BeforeValidator(as_list)] = setting(
        [], "Add the columns of a side table, by its column KEY. It may be repeated.", "FILE:KEY"
    )


@settings_class
class SplitOptions(Settings):
    """Validation rows."""

    valid: Paths = setting([], "Validate on these files, and hold no rows out.", "FILE")
    valid_fraction: Fraction | None = setting(
        None, "The share of rows to hold out for validation.", "X", means="0.1"
    )
    split: SplitMethod | None = setting(
        None,
        "Which rows to hold out. For retrieval: time, or each user's last event.",
        "tail|random|time|last",
        means="the latest, if there is a time column",
    )
    seed: CountOrZero = setting(0, "The seed of everything that is random.", "N")


@settings_class
class IdOptions(Settings):
    """Ids and table rows."""

    id_map: Literal["vocabulary", "hash", "mpzch", "mch"] | None = setting(
        None, "How ids get their table rows.", "vocabulary|hash|mpzch|mch", means="vocabulary"
    )
    min_count: Count | None = setting(
        None, "Ids that occur less often count as unknown.", "N", means="1 or 3, by the data"
    )
    table_rows: Annotated[Count, Field(ge=2)] | None = setting(
        None, "The most rows of a table.", "N", means="no limit for a vocabulary, or else 100000"
    )
    unknown_rows: Count | None = setting(None, "The rows that unknown ids share.", "N", means="1")
    # With no help, these are not shown. They are 1 and a Unicode form for a run that 0.1 began.
    id_rules: Annotated[Count, Field(le=1)] | None = setting(None, "")
    accents: Literal["NFC", "NFD"] | None = setting(None, "")


@settings_class
class ReadOptions(Settings):
    """Reading text files.

    What is left out is detected from the file.
    """

    delimiter: Separator | None = setting(
        None, "The character between fields.", "CHAR|tab", means="detected"
    )
    decimal: Literal[".", ","] | None = setting(None, "The decimal mark.", ".|,", means="detected")
    date_order: Literal["dmy", "mdy"] | None = setting(
        None, "Whether the day or the month is first in 01/02/2024.", "dmy|mdy", means="detected"
    )
    encoding: Annotated[str, AfterValidator(_encoding)] | None = setting(
        None, "The text encoding.", "NAME", means="UTF-8, UTF-16 or Latin-1, as detected"
    )
    header: Columns = setting([], "The column names, for a file without a header.", "COL,...")
    no_quotes: bool = setting(False, 'Read " as an ordinary character.')
    multiline_cells: bool = setting(
        False, "Read lines within quotes as one field, even if they look like rows."
    )


@settings_class
class BadRowOptions(Settings):
    """Reading text files."""

    skip_bad_rows: bool = setting(False, "Count bad rows and go on, and do not stop at the first.")


@settings_class
class DataConfig(BadRowOptions, ReadOptions, IdOptions, SplitOptions, EventOptions, ColumnOptions):
    """Data."""

    data: Paths = setting(
        [], "Files, folders or patterns, or prepared data.", "DATA", means="a generated log"
    )

    @property
    def is_for_retrieval(self) -> bool:
        """Whether it names the columns of a log, and says nothing of a label."""
        is_labelled = any(getattr(self, name) is not None for name in _OF_LABELS)
        return self.sequences or bool((self.user or self.item) and not is_labelled)


@settings_class
class DatasetOptions(DataConfig):
    """The arguments of a FileDataset."""

    batch_size: Count = 1
    part: Literal["train", "valid"] = "train"
    multi_hot: BagSizes | None = None


def check_consistent(config: DataConfig) -> None:
    """Raise an `InputError` if settings conflict, or one would have no effect."""

    def refuse(names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(config, name) is not None:
                raise InputError(why.format(flag(name)))

    if config.is_for_retrieval:
        _check_events(config)
    elif config.user and not config.item:
        raise InputError("a user's earlier events need --item too.")
    if config.text_encoder and not config.text:
        raise InputError("--text-encoder embeds the columns of --text. Name one.")
    if config.valid:
        refuse(
            ("split", "valid_fraction"),
            "--valid names the validation rows, so {} has nothing to split.",
        )
    if config.id_map not in (None, "vocabulary"):
        why = f"--id-map {config.id_map} has no vocabulary, and so no {{}}."
        refuse(("min_count", "unknown_rows"), why)
    if config.task == "regression":
        why = "{} makes a binary label, so it rules out --task regression."
        refuse(("threshold", "positive"), why)
    if config.threshold is not None and len(config.labels) < 2:
        refuse(("positive",), "--threshold and {} both say which labels count as 1. Give one.")
    if config.table_rows and config.table_rows <= (config.unknown_rows or 0):
        raise InputError("--table-rows has to be above --unknown-rows, which it includes.")
    if max(config.table_rows or 0, config.unknown_rows or 0) >= 2**31:
        raise InputError("--table-rows and --unknown-rows have to be below 2,147,483,648.")
    if config.id_rules is None:
        refuse(("accents",), "accents is for a run that jagrec 0.1 began. Leave it out.")
    if config.list_separator == "::":
        raise InputError("--list-separator is '::', and must be one character.")


def check_labelled(config: DataConfig) -> None:
    """Refuse the settings of event logs, for rows that are to be ranked."""
    if config.split == "last":
        raise InputError("--split last is for retrieval, which has --user, --item and no label.")


def _check_events(config: DataConfig) -> None:
    if (config.user is None) != (config.item is None):
        raise InputError("retrieval needs both --user and --item.")
    for name in *_OF_LABELS, "weight", "min_count", "unknown_rows", "history":
        if getattr(config, name) not in (None, []):
            raise InputError(
                f"{flag(name)} is for ranking, which takes labelled rows. Retrieval learns from "
                "every event."
            )
    for name in "numeric", "categorical", "multi_valued", "text", "vector", "ignore":
        if getattr(config, name) and not config.join:
            raise InputError(
                f"retrieval reads only --user, --item and --time, so {flag(name)} is for the "
                "columns of a --join file."
            )
    names = [name.casefold() for name in (config.user, config.item, *config.time) if name]
    if len(set(names)) < len(names) or len(config.time) > 1:
        raise InputError("--user, --item and --time each take one column of their own.")
    if config.sequences and config.time:
        raise InputError("a file of sequences has no times. Leave out --time.")
    if config.split in ("tail", "random"):
        raise InputError(
            f"retrieval validates on later events, so it has no --split {config.split}."
        )
    if config.split == "last" and config.valid_fraction:
        raise InputError("--split last holds out each user's last event, and no --valid-fraction.")
    if (config.table_rows is None) != (config.id_map in (None, "vocabulary")):
        raise InputError("for retrieval, --table-rows and --id-map hash, mpzch or mch go together.")

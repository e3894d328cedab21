"""The settings for reading and preparing data. It imports nothing large, so --help is quick."""

from dataclasses import dataclass

from jagrec.support.errors import InputError
from jagrec.support.settings import Settings, flag, setting

LEARNED_MAPS = ("mpzch", "mch")  # The data keeps its raw ids, and the model gives them rows.
# How data was read that was stored before these settings came.
SETTINGS_OF_FORMAT_1 = {"id_rules": 1, "multiline_cells": True}


@dataclass(frozen=True)
class ReadOptions(Settings):
    """How a text file is written. What is left out is found from the file."""

    delimiter: str | None = setting(None, "separator")
    decimal: str | None = setting(None, "text", choices=(".", ","))
    date_order: str | None = setting(None, "text", choices=("dmy", "mdy"))
    encoding: str | None = setting(None, "encoding")
    header: list[str] = setting([], "names")
    no_quotes: bool = setting(False, "switch")
    multiline_cells: bool = setting(False, "switch")


@dataclass(frozen=True)
class DataConfig(ReadOptions):
    """docs/data.md explains each setting. None stands for "not given"."""

    data: list[str] = setting([], "paths")
    valid: list[str] = setting([], "paths")

    label: str | None = setting(None, "label")
    positive: str | None = setting(None, "cell")
    threshold: float | None = setting(None, "number")
    task: str | None = setting(None, "text", choices=("binary", "regression"))
    weight: str | None = setting(None, "name")
    numeric: list[str] = setting([], "names")
    categorical: list[str] = setting([], "names")
    multi_valued: list[str] = setting([], "names")
    time: list[str] = setting([], "names")
    ignore: list[str] = setting([], "names")
    list_separator: str | None = setting(None, "separator")
    skip_bad_rows: bool = setting(False, "switch")

    split: str | None = setting(None, "text", choices=("tail", "random", "time"))
    valid_fraction: float | None = setting(None, "fraction")
    seed: int = setting(0, "integer", least=0)

    id_map: str | None = setting(None, "text", choices=("vocabulary", "hash", *LEARNED_MAPS))
    min_count: int | None = setting(None, "integer")
    table_rows: int | None = setting(None, "integer", least=2)
    unknown_rows: int | None = setting(None, "integer")
    id_rules: int | None = setting(None, "integer")  # 1 for a run that jagrec 0.1 began.
    accents: str | None = setting(None, "text", choices=("NFC", "NFD"))  # Of such a run's ids.


def check_consistent(config: DataConfig) -> None:
    """No setting may be one that has no effect."""

    def refuse(names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(config, name) is not None:
                raise InputError(why.format(flag(name)))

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
    if config.threshold is not None:
        refuse(("positive",), "--threshold and {} both say which labels count as 1. Give one.")
    if config.table_rows and config.table_rows <= (config.unknown_rows or 0):
        raise InputError("--table-rows has to be above --unknown-rows, which it includes.")
    if max(config.table_rows or 0, config.unknown_rows or 0) >= 2**31:
        raise InputError("--table-rows and --unknown-rows have to be below 2,147,483,648.")
    if config.id_rules is None:
        refuse(("accents",), "accents is for a run that jagrec 0.1 began. Leave it out.")
    if config.id_rules not in (None, 1):
        raise InputError("id_rules is 1 for a run that jagrec 0.1 began. Otherwise leave it out.")
    if config.list_separator == "::":
        raise InputError("--list-separator is '::', and must be one character.")

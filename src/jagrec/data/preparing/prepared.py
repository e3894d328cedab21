"""A folder of prepared data, and the settings that it stands for."""

import contextlib
import functools
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import numpy as safetensors

from jagrec.data.arrays import Arrays
from jagrec.data.config import SETTINGS_OF_FORMAT_1, DataConfig
from jagrec.data.features import Features
from jagrec.data.preparing.array_files import ArrayFiles
from jagrec.data.preparing.fitting import PARTS
from jagrec.data.reading.block import key_of
from jagrec.data.reading.layouts import untyped
from jagrec.support.errors import InputError
from jagrec.support.files import DATA_MARKER, BundleFormat
from jagrec.support.settings import as_list

FORMAT = BundleFormat("data", version=2)


@dataclass(frozen=True)
class Prepared:
    """An opened folder of prepared data."""

    metadata: Mapping[str, Any]
    tensors: Arrays
    parts: Mapping[str, Arrays]  # Mapped, so they outlive their folder.

    @staticmethod
    def open(folder: Path, verify: bool = True) -> "Prepared":
        if (folder / DATA_MARKER).exists() and not FORMAT.document(folder).exists():
            raise InputError(f"{folder} is not fully prepared. Run its 'data prepare' again.")
        metadata, arrays = FORMAT.load(folder, safetensors.load_file)
        metadata["settings"] = asdict(DataConfig()) | SETTINGS_OF_FORMAT_1 | metadata["settings"]
        files = ArrayFiles(folder, metadata["arrays"])
        if verify:
            files.verify()
        return Prepared(metadata, arrays, parts_of(files))

    @functools.cached_property
    def features(self) -> Features:
        if "events" in self.metadata:
            raise InputError(
                "this is an event log, which has no labelled rows. Give it to 'train'."
            )
        return Features.from_stored(self.metadata["features"], self.tensors)

    @property
    def settings(self) -> DataConfig:
        return DataConfig(**self.metadata["settings"])

    def rows(self, part: str) -> int:
        return len(self.parts[part]["labels"])

    def summary(self) -> dict[str, Any]:
        if events := self.metadata.get("events"):
            rows = {f"{part}_rows": events[f"{part}_events"] for part in PARTS}
            tables_rows = {"table_rows": {self.settings.item: events["items"]}}
            return {**rows, "skipped_rows": self.metadata["skipped_rows"], **tables_rows, **events}
        tables = zip(self.features.id_columns, self.features.vocabularies, strict=True)
        return {
            **{f"{part}_rows": self.rows(part) for part in PARTS},
            "skipped_rows": self.metadata["skipped_rows"],
            "table_rows": {name: len(vocabulary) for name, vocabulary in tables},
        }

    @property
    def fingerprint(self) -> str:
        """Equal for equal examples, whatever files they came from."""
        index = self.metadata["arrays"]
        # Those for the refit follow from the others, and format 1 lacks them.
        names = [name for name in sorted(index) if not name.startswith("valid-refit-")]
        checksum = zlib.crc32(repr([(name, index[name]) for name in names]).encode())
        return f"{checksum:08x}{self.metadata['tensors_crc32']:08x}"


def parts_of(files: ArrayFiles) -> dict[str, Arrays]:
    parts: dict[str, Arrays] = {part: {} for part in PARTS}
    for name in files.index:
        part, _, array = name.partition("-")
        parts.setdefault(part, {})[array] = files.mapped(name)
    return parts


def is_prepared(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return (path / DATA_MARKER).exists() or (
            FORMAT.document(path).is_file() and (path / "train-labels.bin").is_file()
        )
    return False


def find_conflict(config: DataConfig, metadata: Mapping[str, Any]) -> str | None:
    """Return a setting that is given, and is not what the data was prepared with."""
    unset = asdict(DataConfig())
    for name, value in asdict(replace(config, data=[], seed=0)).items():
        if value != unset[name] and not _is_same(name, value, metadata["settings"][name]):
            return name
    return None


def can_reuse(config: DataConfig, metadata: Mapping[str, Any]) -> bool:
    """Return whether preparing with `config` would give this data again.

    A run stores its settings as they were resolved, and has to find its data by those too.
    """
    unset = asdict(DataConfig())  # Format 1 lacks the later settings.
    asked, resolved = unset | metadata["asked"], unset | metadata["settings"]
    return all(
        value in (asked[name], resolved[name]) or (name == "seed" and resolved["split"] != "random")
        for name, value in asdict(config).items()
    )


def _is_same(name: str, given: Any, stored: Any) -> bool:
    if name in ("label", "weight", "user", "item") and stored is not None:
        given, stored = ([untyped(key_of(n)) for n in as_list(one)] for one in (given, stored))
    return given == stored

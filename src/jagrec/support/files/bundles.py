"""A *bundle* is a folder with one JSON document, and tensors in safetensors.

The document carries a format version and checksums. Models, checkpoints and prepared data are such.
None has a pickle.
"""

import contextlib
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jagrec.support.errors import InputError
from jagrec.support.files.publication import publishing
from jagrec.support.version import __version__

_TENSORS = "tensors.safetensors"
_DOCUMENTS = (
    "model.json",
    "export.json",
    "checkpoint.json",
    "data.json",
    "delta.json",
    "state.json",
)
RUN_FILES = ("config.yaml", "metrics.json", "report.html", "id_maps.csv")  # At a RUN's top.
RUN_MARKER = ".jagrec-run"  # Only `jagrec train` makes this file, so it proves whose a folder is.
CONTINUATION = "continuation"  # In a RUN: what an update needs of it, beside its model.
DATA_MARKER = ".jagrec-data"  # The same for prepared data, finished or not.


def to_json(value: Any) -> str:
    """Strict JSON, in which a number that is undefined is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def stored_format(folder: Path) -> str | None:
    """The format of what jagrec wrote into `folder`: "model", "onnx" and so on, or None."""
    for name in "model.json", "export.json", "delta.json":
        if document := _own_document(folder / name):
            return document["format"].removeprefix("jagrec-")
    return None


def stored_files(path: Path) -> list[Path]:
    """The document at `path` and the files that it names. Empty if jagrec did not write it."""
    if not (document := _own_document(path)):
        return []
    names = [path.name, *document.get("files", ()), *document.get("vectors", {}).values()]
    names += [f"{array}.bin" for array in document.get("arrays", ())]
    names += [table["known_ids"] for table in document.get("sparse", ()) if "known_ids" in table]
    names += [join["file"] for join in document.get("joins", ())]
    names.append(document.get("events", {}).get("file"))
    if "tensors_crc32" in document:
        names.append(_TENSORS)
    if "file" in document:
        names.append(document["file"])
    if document["format"] == "jagrec-onnx":
        names.append(f"{document['file']}.data")
    return [file for file in path.parent.iterdir() if file.name in names]


def is_part_of_a_result(file: Path) -> bool:
    """Whether `file` belongs to a run, a model, an export, a checkpoint or prepared data."""
    if file.name in RUN_FILES and (file.parent / RUN_MARKER).exists():
        return True
    return any(file in stored_files(file.with_name(name)) for name in _DOCUMENTS)


def _own_document(path: Path) -> dict[str, Any]:
    # A user's data.json may be gigabytes, so it is read only if it starts as ours do.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        if b'"jagrec-' in (start := file.read(100)):
            document = json.loads(start + file.read())
            if str(document["format"]).startswith("jagrec-"):
                return document
    return {}


@dataclass(frozen=True)
class BundleFormat:
    """Reads and writes one kind of bundle, such as "model", up to a format version."""

    kind: str
    version: int

    def save(self, folder: Path, metadata: Mapping[str, Any], write: Callable[[Path], Any]) -> None:
        """Publish a bundle. `write` makes the safetensors file at the path that it is given."""
        with publishing(folder, self._earlier) as scratch:
            scratch.mkdir()
            self.write(scratch, metadata, write)

    def write(
        self, folder: Path, metadata: Mapping[str, Any], write: Callable[[Path], Any]
    ) -> None:
        write(folder / _TENSORS)
        self.write_facts(folder, {**metadata, "tensors_crc32": file_checksum(folder / _TENSORS)})

    def write_facts(self, folder: Path, metadata: Mapping[str, Any]) -> None:
        document = {
            "format": f"jagrec-{self.kind}",
            "format_version": self.version,
            "written_by": f"jagrec {__version__}",
            **metadata,
        }
        document["crc32"] = _document_checksum(document)
        fields = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in document.items())
        self.document(folder).write_text("{\n" + ",\n".join(fields) + "\n}\n", encoding="utf-8")

    def load(self, folder: Path, load_file: Callable[[Path], Any]) -> tuple[dict[str, Any], Any]:
        """Return the checked document and tensors. `load_file` is that of safetensors."""
        document, path = self.load_metadata(folder), folder / _TENSORS
        if not path.is_file():
            raise InputError(f"the {self.kind} {folder} is incomplete: {_TENSORS} is missing.")
        if file_checksum(path) != document["tensors_crc32"]:
            raise InputError(f"{path} is damaged or cut short: its checksum is wrong.")
        return document, load_file(path)

    def load_metadata(self, folder: Path) -> dict[str, Any]:
        path = self.document(folder)
        if not path.is_file():
            cause = f"it has no {path.name}" if folder.exists() else "it does not exist"
            raise InputError(f"{folder} is not a jagrec {self.kind}: {cause}.")
        try:
            document = json.loads(path.read_bytes())
            kind, version = document["format"], int(document["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {type(error).__name__}: {error}") from None
        if kind != f"jagrec-{self.kind}":
            raise InputError(f"{folder} is not a jagrec {self.kind}: its format is {kind!r}.")
        if version > self.version:
            raise InputError(
                f"{folder} has format version {version}, and jagrec {__version__} reads up to "
                f"{self.version}. Upgrade jagrec."
            )
        if document.pop("crc32", None) != _document_checksum(document):
            raise InputError(f"{path} is damaged or was edited: its checksum is wrong.")
        return document

    def document(self, folder: Path) -> Path:
        return folder / f"{self.kind}.json"

    def _earlier(self, folder: Path) -> list[Path]:
        if (folder.parent / RUN_MARKER).exists():  # There even a damaged one is known to be ours.
            return [self.document(folder), folder / _TENSORS]
        return stored_files(self.document(folder))


def _document_checksum(document: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum

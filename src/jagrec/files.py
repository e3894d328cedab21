"""Write files and folders so that a crash leaves the old or the new one, and read them back safely.

A *bundle* is a folder with one JSON document, and tensors in safetensors. The document carries a
format version and checksums. Models, checkpoints and prepared data are such. None has a pickle.
"""

import contextlib
import glob
import gzip
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jagrec.errors import InputError
from jagrec.version import __version__

_UNFINISHED = ".unfinished-"
_TENSORS = "tensors.safetensors"
RUN_MARKER = ".jagrec-run"  # Only `jagrec train` makes this file, so it proves whose a folder is.
DATA_MARKER = ".jagrec-data"  # The same for prepared data, finished or not.
EXPORTED_FILES = re.compile(
    r"(model|export)\.json|tensors\.safetensors|model\.(pt2?|onnx(\.data)?)"
    r"|((ids|join)-\d+|vectors-.*)\.parquet"
)


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and rename it to `path` once it is whole and on disk."""
    if is_stream(path):
        yield path
        return
    target = Path(os.path.realpath(path))
    scratch = _scratch_beside(target)
    try:
        with writing_errors(path):
            if not target.parent.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            for written in [*(p for p in scratch.glob("*") if not p.is_symlink()), scratch]:
                _flush(written)
            if target.exists() and target.is_dir() == scratch.is_dir():
                shutil.copymode(target, scratch)  # What was private stays so.
            if scratch.is_dir():
                discard(target)
            scratch.replace(target)
            _flush(target.parent)
    finally:
        delete_scratch(scratch)


@contextlib.contextmanager
def writing_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"{path} cannot be written: {cause}.") from None


def scratch_folder(folder: Path) -> Path:
    """A new folder for `publish_into`. What killed attempts at the same one left is deleted."""
    target = Path(os.path.realpath(folder))
    for leftover in target.parent.glob(f"{_UNFINISHED}{'?' * 8}-{glob.escape(target.name)}"):
        _delete(leftover)
    scratch = _scratch_beside(target)
    scratch.mkdir(parents=True)
    return scratch


def delete_scratch(scratch: Path) -> None:
    with contextlib.suppress(OSError):
        _delete(scratch)


def publish_into(scratch: Path, folder: Path, document: str, data: str) -> None:
    """Make `folder` have the files of `scratch`, whose names are new except for `document`.

    A folder cannot be replaced in one step, but the document that names the others can. Older
    files that match `data` are deleted after that.
    """
    target = Path(os.path.realpath(folder))
    _flush(scratch / document)
    _flush(scratch)
    if not target.exists():
        _flush(scratch.rename(target).parent)
        return
    older = list(target.glob(data))
    for path in scratch.glob(data):
        path.rename(target / path.name)
    _flush(target)
    (scratch / document).replace(target / document)
    _flush(target)
    for path in older:
        path.unlink()


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device, which must be appended to and not replaced."""
    names_a_descriptor = path.absolute().parent in (Path("/dev"), Path("/dev/fd"))
    return names_a_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Any]:
    """A binary file that is published as `path`, compressed if that ends in .gz."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out the name of a file.")
    with publishing(path) as scratch, scratch.open("ab") as file:
        if path.suffix.lower() != ".gz":
            yield file
            return
        with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as zipped:
            yield zipped


def write_text(path: Path, text: str) -> None:
    with publishing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def to_json(value: Any) -> str:
    """Strict JSON, in which a number that is undefined is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def discard(path: Path) -> None:
    """Delete a file or folder without ever leaving a part of it under its name."""
    if path.exists():
        _delete(path.rename(_scratch_beside(path)))


def stored_format(folder: Path) -> str | None:
    """Of the model or export that jagrec wrote there: "model", "onnx" and so on."""
    for name in "model.json", "export.json":
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            prefix, kind = str(json.loads((folder / name).read_bytes())["format"]).split("-", 1)
            if prefix == "jagrec":
                return kind
    return None


def belongs_to_a_run(file: Path) -> bool:
    """Or to an export."""
    if EXPORTED_FILES.fullmatch(file.name) and stored_format(file.parent):
        return True
    if file.name in ("model.json", "checkpoint.json") or file.suffix == ".safetensors":
        return any(file.parent.glob("*.safetensors"))
    in_run = (file.parent / RUN_MARKER).exists()
    return in_run and file.name in ("config.yaml", "metrics.json", "report.html", "id_maps.csv")


def is_unfinished(path: Path) -> bool:
    return path.name.startswith(_UNFINISHED)


def sweep(folder: Path) -> None:
    """Delete what a killed process left unfinished."""
    for leftover in folder.glob(f"{_UNFINISHED}*"):
        _delete(leftover)


@dataclass(frozen=True)
class BundleFormat:
    kind: str
    version: int

    def save(self, folder: Path, facts: Mapping[str, Any], write: Callable[[Path], None]) -> None:
        """`write` makes the safetensors file at the path that it is given."""
        with publishing(folder) as scratch:
            scratch.mkdir()
            if folder.is_dir():  # Whatever a user has put beside the bundle stays.
                own = shutil.ignore_patterns(_TENSORS, self.document(folder).name)
                shutil.copytree(folder, scratch, symlinks=True, ignore=own, dirs_exist_ok=True)
            self.write(scratch, facts, write)

    def write(self, folder: Path, facts: Mapping[str, Any], write: Callable[[Path], Any]) -> None:
        write(folder / _TENSORS)
        self.write_facts(folder, {**facts, "tensors_crc32": file_checksum(folder / _TENSORS)})

    def write_facts(self, folder: Path, facts: Mapping[str, Any]) -> None:
        document = {
            "format": f"jagrec-{self.kind}",
            "format_version": self.version,
            "written_by": f"jagrec {__version__}",
            **facts,
        }
        document["crc32"] = _document_checksum(document)
        fields = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in document.items())
        self.document(folder).write_text("{\n" + ",\n".join(fields) + "\n}\n", encoding="utf-8")

    def load(self, folder: Path, load_file: Callable[[Path], Any]) -> tuple[dict[str, Any], Any]:
        """`load_file` is that of safetensors, for PyTorch or NumPy."""
        document, path = self.load_facts(folder), folder / _TENSORS
        if not path.is_file():
            raise InputError(f"the {self.kind} {folder} is incomplete: {_TENSORS} is missing.")
        if file_checksum(path) != document["tensors_crc32"]:
            raise InputError(f"{path} is damaged or cut short: its checksum is wrong.")
        return document, load_file(path)

    def load_facts(self, folder: Path) -> dict[str, Any]:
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


def _document_checksum(document: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f"{_UNFINISHED}{secrets.token_hex(4)}-{path.name}")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Write files and folders so that nothing is lost, and read them back safely."""

from jagrec.support.files.bundles import (
    DATA_MARKER,
    RUN_FILES,
    RUN_MARKER,
    BundleFormat,
    file_checksum,
    stored_files,
    stored_format,
    to_json,
)
from jagrec.support.files.outputs import OutputFile, gzipped_by_name
from jagrec.support.files.publication import (
    contents,
    discard,
    is_stream,
    publish,
    publishing,
    sweep,
    write_text,
    writing_errors,
)
from jagrec.support.files.switching import finish_switch, incoming

__all__ = [
    "DATA_MARKER",
    "RUN_FILES",
    "RUN_MARKER",
    "BundleFormat",
    "OutputFile",
    "contents",
    "discard",
    "file_checksum",
    "finish_switch",
    "gzipped_by_name",
    "incoming",
    "is_stream",
    "publish",
    "publishing",
    "stored_files",
    "stored_format",
    "sweep",
    "to_json",
    "write_text",
    "writing_errors",
]

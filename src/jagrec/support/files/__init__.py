"""Write files and folders so that nothing is lost, and read them back safely."""

from jagrec.support.files.bundles import (
    CONTINUATION,
    DATA_MARKER,
    RUN_FILES,
    RUN_MARKER,
    BundleFormat,
    file_checksum,
    stored_files,
    stored_format,
    to_json,
)
from jagrec.support.files.locks import discard_unless_locked, job_folder, lock_at
from jagrec.support.files.outputs import OutputFile, gzipped_by_name, write_utf8_to_pipes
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
from jagrec.support.files.temporary import temporary_folder, user_cache

__all__ = [
    "CONTINUATION",
    "DATA_MARKER",
    "RUN_FILES",
    "RUN_MARKER",
    "BundleFormat",
    "OutputFile",
    "contents",
    "discard",
    "discard_unless_locked",
    "file_checksum",
    "finish_switch",
    "gzipped_by_name",
    "incoming",
    "is_stream",
    "job_folder",
    "lock_at",
    "publish",
    "publishing",
    "stored_files",
    "stored_format",
    "sweep",
    "temporary_folder",
    "to_json",
    "user_cache",
    "write_text",
    "write_utf8_to_pipes",
    "writing_errors",
]

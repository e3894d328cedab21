"""Turn the bytes of a user's file into text."""

from typing import NamedTuple

import charset_normalizer

# UTF-16 needs its byte-order mark. Windows-1252 is Latin-1 with letters for some control codes.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


class Decoded(NamedTuple):
    text: str  # Without a byte-order mark.
    encoding: str  # One of _ENCODINGS.


def decode(data: bytes) -> Decoded:
    """Decode UTF-8, UTF-16 or Latin-1, whichever first fits all the bytes."""
    # No sample is rated for looking like prose, since ids do not.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    assert match is not None  # Any bytes are Latin-1.
    return Decoded(str(match), match.encoding)

"""Free text: as hashed words, and as the vectors of a pretrained sentence encoder."""

import functools
import itertools
import re
import threading
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa

from jagrec.data.values import tokens
from jagrec.data.values.base import Values
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.hashing import hashes_of
from jagrec.support.errors import InputError, quoted

WORD_BUCKETS, MOST_WORDS, _MOST_CHARACTERS = 1 << 20, 512, 1 << 14
# Chinese, Japanese and Thai have no spaces, so each character counts as a word. The other scripts
# of India keep their vowel signs, which \\w lacks.
_SPACELESS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(f"[{_SPACELESS}]|(?:[^\\W_{_SPACELESS}]|[\u0900-\u0963\u0966-\u0dff])+")
_REMEMBERED_TEXTS = 1 << 16


def hashed_words(values: Values) -> tuple[np.ndarray, StringColumn]:
    """Return each row's number of words, and the words' buckets as ids."""
    texts = texts_of(values)
    found = {t: WORD.findall(unicodedata.normalize("NFKC", t).casefold()) for t in set(texts)}
    words = [found[text][:MOST_WORDS] for text in texts]
    buckets = hashes_of(StringColumn.of([*itertools.chain(*words)])) % np.uint64(WORD_BUCKETS)
    return np.array(list(map(len, words)), np.int32), StringColumn.from_arrow(pa.array(buckets))


def texts_of(values: Values) -> list[str]:
    cells = (
        values.texts() if values.flattened() is None else StringColumn.from_arrow(values.shown())
    )
    return [text[:_MOST_CHARACTERS] for text in tokens.clean(cells).cells.to_list()]


def encoded_name(column: str) -> str:
    """Return the name under which a side table has its text's vectors ready."""
    return f"{column} (encoded)"


class SentenceEncoder:
    """A sentence-transformers model that remembers recent texts. Threads may share one."""

    def __init__(self, name: str) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError:
            raise InputError(
                "--text-encoder needs more. Run: pip install sentence-transformers"
            ) from None
        try:
            self._model: Any = SentenceTransformer(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"the text encoder {quoted(name)} cannot be loaded: {cause}") from None
        self._known: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()
        self.dim = len(self._encode(["a"])[0])

    def vectors(self, texts: list[str]) -> np.ndarray:
        """Return [texts, dim] float32, with NaN for an empty text."""
        with self._lock:
            if len(self._known) > _REMEMBERED_TEXTS:
                self._known.clear()
            self._known[""] = np.full(self.dim, np.nan, np.float32)
            if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
                self._known.update(zip(new, self._encode(new), strict=True))
            return np.array([self._known[text] for text in texts], np.float32).reshape(-1, self.dim)

    def _encode(self, texts: list[str]) -> np.ndarray:
        return self._model.encode(texts, show_progress_bar=False)


encoder_named = functools.cache(SentenceEncoder)

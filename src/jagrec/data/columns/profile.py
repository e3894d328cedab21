"""Counts of what a column's cells look like, in memory that does not grow with the file."""

import math
from collections import Counter

import numpy as np
from pyarrow import compute

from jagrec.data.values import numbers, times, tokens
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.hashing import hashes_of

_SAMPLED_VALUES = 4096
_TRIED_CELLS = 32  # A block's first texts decide whether the others are worth parsing.
_EXAMPLES = 3
FEW_WORDS = 10
_LIST_FLAGS = tokens.IS_NATIVE_LIST | tokens.IS_BRACKETED | tokens.HAS_SEPARATOR
_NA = tokens.bits_of(["NA"])
_MAY_BE_DATE = r"\d[-/., ] ?\w*[-/., ]*\d"
# Texts that are read as categories, though they seem to be more.
_LOOKS = {
    "with_unit": r"^([$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]*( \pL{1,7}\.?| ?[%$€£°].?))$",
    "like_times": r"(19|20)\d\d.*\d:\d\d|\d:\d\d.*(19|20)\d\d",
    "like_codes": r"^[A-Z]{2}$",
    "like_lists": r"^[^ ,;]+([,;][^ ,;]+)+$|^[^,;]+([,;] [^ ,;]+){2,}$",
}


class Profile:
    def __init__(
        self, separator: str = "|", date_order: str | None = None, reads_words: bool = True
    ) -> None:
        """Without `reads_words`, as in format 1, a word among numbers or a typed NA is no value."""
        self.reads_words = reads_words
        self._separator, self._date_order = separator, date_order
        self.counts: Counter[str] = Counter()
        self.least, self.most = math.inf, -math.inf
        self.examples: list[str] = []
        self.words: list[str] = []  # The first distinct texts, up to one more than FEW_WORDS.
        # The values with the smallest hashes are a uniform sample of the distinct ones.
        self._hashes, self._repeats = np.empty(0, np.uint64), np.empty(0, np.int64)

    def add(self, raw: StringColumn, decimal_mark: str | None) -> None:
        column = tokens.tidy(raw, decimal_mark, self._separator)
        is_present = ~column.cells.are_empty()
        if raw.is_typed and self.reads_words and column.seen & tokens.ALL_WORDS:
            literal = tokens.tidy(raw[~is_present], None, kept=tokens.ALL_WORDS).cells
            self._add_typed_words(literal[~literal.are_empty()])
        if not raw.is_typed and self.reads_words:
            self._count(empty=raw.are_empty().sum(), na_blocks=bool(column.seen & _NA))
        if not is_present.any():
            return
        cells, flags = column.cells[is_present], column.flags[is_present]
        values, kinds = numbers.numbers_in(cells, decimal_mark)
        by_kind = np.bincount(kinds, minlength=numbers.DOUBTFUL + 1)
        self._count(
            present=len(cells),
            numbers=len(cells) - by_kind[numbers.TEXT],
            fractions=by_kind[numbers.FRACTION] + by_kind[numbers.DOUBTFUL],
            negatives=np.count_nonzero((values < -1) & (values > -1e6)),
            timestamps=np.count_nonzero(times.may_be_times(values)),
            nevers=np.count_nonzero(times.mean_never(values)),
            lists=np.count_nonzero(flags & _LIST_FLAGS),
        )
        self.least = np.fmin.reduce(values, initial=self.least)
        self.most = np.fmax.reduce(values, initial=self.most)
        if by_kind[numbers.TEXT]:
            is_text = kinds == numbers.TEXT
            self._add_texts(tokens.Tidy(cells[is_text], flags[is_text], column.seen))
        self._sample(hashes_of(tokens.ids_in(tokens.Tidy(cells, flags, column.seen))[0]))
        if len(self.examples) < _EXAMPLES:
            shown = cells[:_TRIED_CELLS].shown().to_pylist()
            self.examples = [*dict.fromkeys([*self.examples, *shown])][:_EXAMPLES]

    def share(self, what: str, of: str = "present") -> float:
        return self.counts[what] / max(self.counts[of], 1)

    @property
    def filled(self) -> int:
        """The cells that are not null. A typed "NA" is one, but says nothing of the kind."""
        return self.counts["present"] + self.counts["typed_words"]

    @property
    def has_few_words(self) -> bool:
        return len(self.words) <= (FEW_WORDS if self.reads_words else 0)

    @property
    def distinct(self) -> int:
        """Exact up to 4,096, and within about 2% beyond."""
        if len(self._hashes) < _SAMPLED_VALUES:
            return len(self._hashes)
        estimate = round((_SAMPLED_VALUES - 1) * 2**64 / int(self._hashes[-1]))
        return min(estimate, self.filled)

    @property
    def share_seen_once(self) -> float:
        """Of the cells. One frequent value may escape the sample, but not the count."""
        in_sample = float(np.mean(self._repeats == 1)) if len(self._repeats) else 0.0
        of_cells = self.distinct / max(self.filled, 1)
        is_within_error = len(self._hashes) == _SAMPLED_VALUES and of_cells > 0.94
        return in_sample * (1 if is_within_error else of_cells)

    def _add_typed_words(self, words: StringColumn) -> None:
        self._count(typed_words=len(words))
        self._sample(hashes_of(words))

    def _add_texts(self, texts: tokens.Tidy) -> None:
        if len(self.words) <= FEW_WORDS:
            words = compute.unique(texts.cells.to_arrow())[: FEW_WORDS + 1].to_pylist()
            self.words = [*dict.fromkeys([*self.words, *words])][: FEW_WORDS + 1]
        first = tokens.Tidy(texts.cells[:_TRIED_CELLS], texts.flags[:_TRIED_CELLS], texts.seen)
        tried = first.cells.to_arrow()
        if tokens.matches(tried, _MAY_BE_DATE).any():
            found = times.times_in(texts.cells, self._date_order)
            dates = np.sum(~np.isnan(found.dmy) | ~np.isnan(found.mdy))
            self._count(dates=dates, **{o: found.proof_of(o).sum() for o in ("dmy", "mdy")})
        if not texts.cells.is_plain:
            for look, pattern in _LOOKS.items():
                self._count(**{look: tokens.matches(tried, pattern).mean() * len(texts.cells)})
        if texts.seen & _LIST_FLAGS:
            kinds = numbers.numbers_in(tokens.items_in(first, self._separator)[0].cells, ".").kinds
            self._count(items=len(kinds), fractional_items=np.sum(kinds == numbers.FRACTION))

    def _count(self, **counts: float | np.number) -> None:
        self.counts.update({name: int(count) for name, count in counts.items()})

    def _sample(self, hashes: np.ndarray) -> None:
        if len(self._hashes) == _SAMPLED_VALUES:
            hashes = hashes[hashes <= self._hashes[-1]]
        hashes, repeats = np.unique(hashes, return_counts=True)
        merged, places = np.unique(np.concatenate([self._hashes, hashes]), return_inverse=True)
        repeats = np.bincount(places, np.concatenate([self._repeats, repeats])).astype(np.int64)
        self._hashes, self._repeats = merged[:_SAMPLED_VALUES], repeats[:_SAMPLED_VALUES]

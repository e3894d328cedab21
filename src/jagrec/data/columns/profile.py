"""Counts of what a column's cells look like, in memory that does not grow with the file."""

import math
from collections import Counter

import numpy as np
from pyarrow import compute

from jagrec.data.values import numbers, times, tokens
from jagrec.data.values.base import Items, TextValues, Values
from jagrec.data.values.hashing import hashes_of, mixed

_SAMPLED_VALUES = 4096
_TRIED_CELLS = 32  # A block's first texts decide whether the others are worth parsing.
_EXAMPLES = 3
FEW_WORDS = 10
_LIST_FLAGS = tokens.IS_BRACKETED | tokens.HAS_SEPARATOR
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
    """Statistics of one column, from which its kind is inferred.

    Args:
        keeps_words: Whether a word among numbers, or a typed "NA", is a value. See IdRules.
    """

    def __init__(
        self, separator: str = "|", date_order: str | None = None, keeps_words: bool = True
    ) -> None:
        self.keeps_words = keeps_words
        self._separator, self._date_order = separator, date_order
        self.counts: Counter[str] = Counter()
        self.least, self.most = math.inf, -math.inf
        self.examples: list[str] = []
        self.words: list[str] = []  # The first distinct texts, up to one more than FEW_WORDS.
        # The values with the smallest hashes are a uniform sample of the distinct ones.
        self._hashes, self._repeats = np.empty(0, np.uint64), np.empty(0, np.int64)

    def add(self, values: Values, decimal_mark: str | None) -> None:
        if (items := values.flattened()) is not None:
            self._add_lists(items)
            self._add_examples(values, np.flatnonzero(items.are_lists))
            values = items.values.take(np.flatnonzero(~items.are_lists[items.rows]))
        if (keys := values.integer_keys()) is None:
            self._add_strings(values, decimal_mark)
            return
        if (seconds := values.seconds()) is not None:
            rows = np.flatnonzero(~np.isnan(seconds))
            self._count(present=len(rows), dates=len(rows))
        else:
            found = values.numbers(None)
            rows = np.flatnonzero(found.kinds != numbers.MISSING)
            self._add_numbers(found.values[rows], found.kinds[rows])
            if found.has(numbers.TEXT):  # Such as inf.
                self._add_texts(tokens.clean(values.texts()[found.kinds == numbers.TEXT]))
        self._sample(hashes_of(keys))
        self._add_examples(values, rows)

    def share(self, what: str, of: str = "present") -> float:
        return self.counts[what] / max(self.counts[of], 1)

    @property
    def filled(self) -> int:
        """The cells that are not null. A typed "NA" is one, but says nothing of the kind."""
        return self.counts["present"] + self.counts["typed_words"]

    @property
    def has_few_words(self) -> bool:
        return len(self.words) <= (FEW_WORDS if self.keeps_words else 0)

    @property
    def distinct(self) -> int:
        """Exact up to 4,096, and within about 2% beyond."""
        if len(self._hashes) < _SAMPLED_VALUES:
            return len(self._hashes)
        estimate = round((_SAMPLED_VALUES - 1) * 2**64 / int(self._hashes[-1]))
        return min(estimate, self.filled)

    @property
    def share_seen_once(self) -> float:
        """The share of cells whose value occurs once. A frequent value may escape the sample."""
        in_sample = float(np.mean(self._repeats == 1)) if len(self._repeats) else 0.0
        of_cells = self.distinct / max(self.filled, 1)
        is_within_error = len(self._hashes) == _SAMPLED_VALUES and of_cells > 0.94
        return in_sample * (1 if is_within_error else of_cells)

    def _add_strings(self, values: Values, decimal_mark: str | None) -> None:
        if decimal_mark and values.are_unspelled().any():
            decimal_mark = None  # Typed numbers are written with a point.
        raw = values.texts()
        column = tokens.clean(raw, decimal_mark, self._separator)
        is_present = ~column.cells.are_empty()
        if values.is_typed and self.keeps_words and column.seen & tokens.ALL_WORDS:
            words = tokens.clean(raw[~is_present], kept=tokens.KEEP_ALL).cells
            words = words[~words.are_empty()]
            self._count(typed_words=len(words))
            self._sample(hashes_of(words))
        if not values.is_typed and self.keeps_words:
            self._count(empty=raw.are_empty().sum(), na_blocks=bool(column.seen & _NA))
        if not is_present.any():
            return
        column = column.filtered(is_present)
        found = numbers.parse_numbers(column.cells, decimal_mark)
        self._add_numbers(*found)
        self._count(lists=np.count_nonzero(column.flags & _LIST_FLAGS))
        if found.has(numbers.TEXT):
            self._add_texts(column.filtered(found.kinds == numbers.TEXT))
        self._sample(hashes_of(tokens.canonical_ids(column)[0]))
        self._add_examples(TextValues(column.cells), np.arange(len(column.cells)))

    def _add_numbers(self, values: np.ndarray, kinds: np.ndarray) -> None:
        by_kind = np.bincount(kinds, minlength=numbers.AMBIGUOUS + 1)
        self._count(
            present=len(values),
            numbers=len(values) - by_kind[numbers.TEXT],
            fractions=by_kind[numbers.FRACTION] + by_kind[numbers.AMBIGUOUS],
            negatives=np.count_nonzero((values < -1) & (values > -1e6)),
            timestamps=np.count_nonzero(times.may_be_times(values)),
            placeholders=np.count_nonzero(times.are_placeholders(values)),
        )
        self.least = np.fmin.reduce(values, initial=self.least)
        self.most = np.fmax.reduce(values, initial=self.most)

    def _add_lists(self, items: Items) -> None:
        rows = np.flatnonzero(items.are_lists)
        self._count(present=len(rows), lists=len(rows))
        tried = np.flatnonzero(np.isin(items.rows, rows[:_TRIED_CELLS]))
        self._add_items(items.values.take(tried))
        keys = items.values.integer_keys()
        if keys is not None and len(keys) == len(items.rows):  # Nulls have no key.
            hashes = hashes_of(keys)
        else:
            hashes = hashes_of(items.values.texts())
        # A list's hash is a sum over its items, each mixed with its position.
        bounds = np.searchsorted(items.rows, np.arange(len(items.are_lists) + 1))
        positions = (np.arange(len(hashes)) - bounds[items.rows]).astype(np.uint64)
        sums = np.concatenate([np.zeros(1, np.uint64), mixed(hashes + positions).cumsum()])
        self._sample(np.diff(sums[bounds])[rows])

    def _add_items(self, items: Values) -> None:
        kinds = items.numbers(".").kinds
        present, fractions = np.sum(kinds != numbers.MISSING), np.sum(kinds == numbers.FRACTION)
        self._count(items=present, fractional_items=fractions)

    def _add_examples(self, values: Values, rows: np.ndarray) -> None:
        if len(self.examples) < _EXAMPLES:
            shown = filter(None, values.take(rows[:_TRIED_CELLS]).shown().to_pylist())
            self.examples = [*dict.fromkeys([*self.examples, *shown])][:_EXAMPLES]

    def _add_texts(self, texts: tokens.Cleaned) -> None:
        if len(self.words) <= FEW_WORDS:
            words = compute.unique(texts.cells.to_arrow())[: FEW_WORDS + 1].to_pylist()
            self.words = [*dict.fromkeys([*self.words, *words])][: FEW_WORDS + 1]
        first = texts.filtered(slice(_TRIED_CELLS))
        tried = first.cells.to_arrow()
        if tokens.matches(tried, _MAY_BE_DATE).any():
            found = times.parse_dates(texts.cells, self._date_order)
            dates = np.sum(~np.isnan(found.dmy) | ~np.isnan(found.mdy))
            self._count(dates=dates, **{o: found.proof_of(o).sum() for o in ("dmy", "mdy")})
        if not texts.cells.is_plain:
            for look, pattern in _LOOKS.items():
                self._count(**{look: tokens.matches(tried, pattern).mean() * len(texts.cells)})
        if texts.seen & _LIST_FLAGS:
            self._add_items(TextValues(tokens.split_lists(first, self._separator)[0]))

    def _count(self, **counts: float | np.number) -> None:
        self.counts.update({name: int(count) for name, count in counts.items()})

    def _sample(self, hashes: np.ndarray) -> None:
        if len(self._hashes) == _SAMPLED_VALUES:
            hashes = hashes[hashes <= self._hashes[-1]]
        hashes, repeats = np.unique(hashes, return_counts=True)
        merged, places = np.unique(np.concatenate([self._hashes, hashes]), return_inverse=True)
        repeats = np.bincount(places, np.concatenate([self._repeats, repeats])).astype(np.int64)
        self._hashes, self._repeats = merged[:_SAMPLED_VALUES], repeats[:_SAMPLED_VALUES]

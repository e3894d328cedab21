"""The versions of the rules by which values become ids. A model and prepared data name theirs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IdRules:
    version: int
    keeps_words: bool  # A typed "NA" is a value, and so is a word among numbers.
    has_exact_texts: bool  # A typed number, time or UUID has one text, whatever its type.
    reads_all_exponents: bool  # 1.2e1 is 12 without a plus too, and floats past 2^53 are refused.
    follows_hive: bool  # Hive's null marker is missing, and a named partition gives its columns.
    shuffles_ties: bool  # Rows of one time that are sorted by their label are held out at random.
    reads_ambiguous_as_both: bool  # Whole numbers of no clear kind are ids, and also quantities.


LATEST = IdRules(2, True, True, True, True, True, True)
FORMAT_1 = IdRules(1, False, False, False, False, False, False)  # Of what jagrec 0.1 stored.


def rules_of(version: int | None) -> IdRules:
    return FORMAT_1 if version == FORMAT_1.version else LATEST

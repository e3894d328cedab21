"""The rules that give a column its kind, from its name and its cells."""

import re
from dataclasses import replace

from jagrec.data.columns.profile import FEW_WORDS, Profile
from jagrec.data.columns.schema import (
    ALSO_NUMERIC,
    CATEGORICAL,
    IGNORED,
    MULTI_VALUED,
    NUMERIC,
    TIME,
    Column,
)
from jagrec.data.id_rules import IdRules
from jagrec.data.reading.block import key_of
from jagrec.data.values.spelling import Spelling
from jagrec.support.errors import quoted

_FEWEST_FOR_UNIQUE = 20
_FEW_LISTS = 0.05
_LARGEST_QUANTITY = 1e9
_WHOLE, _FRACTION_LISTS = "whole numbers", "it has lists of fractions, and lists hold ids"
_SPREADSHEET_DAYS = 20_000, 80_000  # 1954 to 2119.
_UNNAMED = re.compile(r"(unnamed column |unnamed: |__index_level_)\d+_*")


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b({pattern})\b")


_CODE_NAME = _words(r"(\w*code|no|category|cat|type|class|version|zone)$")  # May have points.
_ID_NAME = _words(
    r"(ids?|uu?id|guid|key|zip|sku|isbn|hash|index|idx|\w{3,}(?<!pa|al|qu|ap|br|ol|vo)(?<!b)id)$"
)
_THING_NAME = _words(
    "user|item|product|customer|client|visitor|member|account|session|order|device|movie|ad"
    "|campaign|site|app|shop|store|seller|brand|article|video|song|query|page|id"
)
_QUANTITY_NAME = _words(
    r"^(n|num|number|nb)(?= )|ages?|price|cost|amount|value|total|sum|count|cnt|quantity|qty|size"
    "|length|len|width|height|weight|duration|time|seconds|secs?|ms|minutes|hours|days|weeks|months"
    "|years?|score|rating|rate|ratio|income|salary|revenue|spend|spent|balance|budget|discount|bid"
    "|cents|views|visits|clicks|impressions|purchases|orders|sessions|likes|followers|votes|reviews"
    "|distance|temperature|temp|rank|position|tenure|recency|frequency|avg|mean|max|min|percent|pct"
    "|stock|points|depth|volume|speed|area|fee|tax|loss|gain|profit|shares|comments|pages|words"
)
_DATE_NAME = _words(r"\w*(timestamp|date|datetime)|ts|dt|epoch|when|at$|created|updated")
_TIME_NAME = _words(r"\w*time|day")


def infer(
    name: str, profile: Profile, rows: int, rules: IdRules
) -> tuple[list[Column], str | None]:
    """Return the column, or two for numbers among words, and a notice if it may be a surprise."""
    kind, reason = _kind_of(name, profile, rows)
    words = [word for word in profile.words if key_of(word) != key_of(name)]  # Not a header.
    has_na_and_null = profile.counts["typed_words"] and profile.filled < rows
    if kind == NUMERIC and profile.keeps_words and (words or has_na_and_null):
        numeric = Column(name, NUMERIC, f"{reason}, and some words", has_words=True)
        categorical = Column(name, CATEGORICAL, "the words among its numbers", has_words=True)
        count = profile.filled - profile.counts["numbers"]
        notice = (
            f"has numbers, and in {count:,} of {profile.filled:,} cells words such as "
            f"{', '.join(map(quoted, words[:3] or ['NA']))}. Those are read as categories. If they "
            "are mistakes, pass --numeric to have them named."
        )
        return [numeric, categorical], notice
    # Among codes of two letters, where empty cells stand for the missing ones, NA is Namibia.
    has_na_and_empty = profile.counts["na_blocks"] and profile.counts["empty"]
    if kind == CATEGORICAL and has_na_and_empty and profile.share("like_codes") > 0.9:
        return [Column(name, kind, reason, spelling=Spelling(value_words=["NA"]))], None
    column = time_column(name, profile, reason) if kind == TIME else Column(name, kind, reason)
    is_ambiguous = reason == _WHOLE and profile.distinct > 2 and profile.most < _LARGEST_QUANTITY
    if is_ambiguous and rules.reads_ambiguous_as_both:
        column = replace(
            column, reason=f"{reason}, which are also read as quantities", form=ALSO_NUMERIC
        )
    return [column], _notice(column, profile)


def time_column(name: str, profile: Profile, reason: str) -> Column:
    counts, unit = profile.counts, None
    order = max(("dmy", "mdy"), key=counts.__getitem__) if counts["dmy"] or counts["mdy"] else None
    if profile.share("numbers") > 0.5 and not _are_timestamps(profile):
        unit = "spreadsheet" if _are_spreadsheet_days(name, profile) else "count"
    return Column(name, TIME, reason, order, unit)


def _notice(column: Column, profile: Profile) -> str | None:
    hint = _hint(profile) if column.kind in (IGNORED, CATEGORICAL) else ""
    if column.kind == IGNORED:
        if profile.share_seen_once == 1 and profile.share("numbers") > 0.5:
            hint = " If it is a quantity, pass --numeric."
            if _are_timestamps(profile):
                hint += " If it is a time, pass --time."
        elif column.reason == _FRACTION_LISTS:
            hint = " For embeddings, pass --vector."
        elif profile.share_seen_once == 1 and any(" " in text for text in profile.examples):
            hint = hint or " If it is free text, pass --text."
        return f"is left out: {column.reason}.{hint}"
    if column.time_unit == "spreadsheet":
        return "is read as a spreadsheet's day numbers. If it is not that, pass --numeric."
    if column.kind == TIME and profile.counts["placeholders"]:
        return "has 0 or -1 among its times. Those are read as missing."
    if column.kind == MULTI_VALUED and profile.share("lists") < _FEW_LISTS:
        count = f"{profile.counts['lists']:,} of {profile.counts['present']:,} cells"
        return (
            f"is read as lists, since {count} look like one. If they are not, pass --categorical."
        )
    if column.kind != CATEGORICAL:
        return None
    if profile.share("fractions") > 0.1 and profile.distinct > 20:
        return f"has numbers with fractions, but is read as categories: {column.reason}."
    if profile.share_seen_once > 0.95 and profile.distinct > 20:
        return f"is read as categories, though hardly any value repeats.{hint}"
    return f"is read as categories.{hint}" if hint else None


def _hint(profile: Profile) -> str:
    if profile.share("with_unit") > 0.5:
        return " It has numbers with a unit. For numbers, remove the unit."
    if profile.share("like_times") > 0.5:
        return " For times, write them like 2024-01-31 17:30:00+01:00."
    if profile.share("like_lists") > 0.2:
        return " If it has lists, pass --list-separator with what separates their items."
    return ""


def _kind_of(name: str, profile: Profile, rows: int) -> tuple[str, str]:
    present = profile.filled
    if not present:
        return IGNORED, "it is empty"
    if profile.distinct == 1 and present == rows > 1:
        return IGNORED, "it has one value"
    if profile.share("dates") > 0.5:
        return TIME, "dates"
    is_unique = present >= _FEWEST_FOR_UNIQUE and profile.share_seen_once == 1
    words, lists = _words_in(name), profile.share("lists")
    is_an_id = _CODE_NAME.search(words) or (
        _ID_NAME.search(words) and profile.share("fractions") <= 0.5
    )
    # Most cells may say "unknown", and the others still be a quantity.
    has_numbers = profile.share("numbers") > 0.5 or (
        profile.has_few_words and profile.distinct > 5 * FEW_WORDS
    )
    may_be_quantity = has_numbers and not is_an_id and lists < _FEW_LISTS
    if may_be_quantity and (found := _kind_of_numbers(name, profile, is_unique)):
        return found
    # A bar or a bracket in a few titles does not make a list.
    if lists > (0.2 if is_unique else 0):
        if profile.share("fractional_items", of="items") > 0.5:
            return IGNORED, _FRACTION_LISTS
        return MULTI_VALUED, "lists"
    if is_unique:
        return IGNORED, "it is unique per row"
    if profile.share("numbers") <= 0.5:
        return CATEGORICAL, "text"
    is_named = is_an_id or _THING_NAME.search(words)
    return CATEGORICAL, "named like an id" if is_named else _WHOLE


def _kind_of_numbers(name: str, profile: Profile, is_unique: bool) -> tuple[str, str] | None:
    """Return the kind, or None for ids: a quantity misread as ids loses least."""
    words = _words_in(name)
    is_named_for_time = _DATE_NAME.search(words) or _TIME_NAME.search(words)
    if (is_named_for_time and _are_timestamps(profile)) or _are_spreadsheet_days(name, profile):
        return TIME, "numbers, named like a time"
    if profile.share("fractions", of="numbers") > 0 and (
        profile.share("numbers") == 1
        or profile.share("fractions", of="numbers" if profile.has_few_words else "present") > 0.01
    ):
        return NUMERIC, "numbers with fractions"
    if _QUANTITY_NAME.search(words):
        return NUMERIC, "whole numbers, named like a quantity"
    if _THING_NAME.search(words) or _UNNAMED.fullmatch(key_of(name)) or is_unique:
        return None
    if profile.has_few_words and profile.distinct > 20 and profile.most < _LARGEST_QUANTITY:
        if profile.share("negatives") > 0.01:
            return NUMERIC, "whole numbers of both signs"
        if profile.share_seen_once > 0.8:
            return NUMERIC, "whole numbers that seldom repeat"
    return None


def _are_timestamps(profile: Profile) -> bool:
    counts = profile.counts
    return counts["timestamps"] > 0.9 * (counts["numbers"] - counts["placeholders"])


def _are_spreadsheet_days(name: str, profile: Profile) -> bool:
    low, high = _SPREADSHEET_DAYS
    return bool(_DATE_NAME.search(_words_in(name))) and low < profile.least <= profile.most < high


def _words_in(name: str) -> str:
    """ "userId_2" has the words "user id"."""
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))

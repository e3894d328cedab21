"""The rules that give a column its kind, from its name and its cells."""

import re

from jagrec.data.columns.profile import Profile
from jagrec.data.columns.schema import CATEGORICAL, IGNORED, MULTI_VALUED, NUMERIC, TIME, Column
from jagrec.data.reading.block import key_of
from jagrec.data.reading.forms import UNNAMED
from jagrec.data.values.times import LEAST_EPOCH

_FEWEST_FOR_UNIQUE = 20
_SPREADSHEET_DAYS = 20_000, 80_000  # 1954 to 2119.


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b({pattern})\b")


_ID_NAME = _words(
    r"(ids?|uu?id|guid|key|code|zip|sku|isbn|hash|index|idx|no|category|cat|type|class"
    r"|\w{3,}(?<!pa|al|qu|ap|br|ol|vo)(?<!b)id|\w+code)$"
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
)
_DATE_NAME = _words(r"\w*(timestamp|date|datetime)|ts|dt|epoch|when|at$|created|updated")
_TIME_NAME = _words(r"\w*time|day")


def infer(name: str, profile: Profile, rows: int) -> tuple[Column, str | None]:
    """The column, and a notice if the user may want otherwise."""
    kind, reason = _kind_of(name, profile, rows)
    column = time_column(name, profile, reason) if kind == TIME else Column(name, kind, reason)
    notice = None
    if kind == IGNORED:
        notice = f"is left out: {reason}."
        notice += " If it is a quantity, pass --numeric." * (profile.share_seen_once == 1)
    elif column.time_unit == "spreadsheet":
        notice = "is read as a spreadsheet's day numbers. If it is not that, pass --numeric."
    elif kind == CATEGORICAL and profile.share("with_unit") > 0.5:
        notice = "has numbers with a unit, and is read as categories. For numbers, remove the unit."
    elif kind == CATEGORICAL and profile.share("fractions") > 0.1 and profile.distinct > 20:
        notice = f"has numbers with fractions, but is read as categories: {reason}."
    return column, notice


def time_column(name: str, profile: Profile, reason: str) -> Column:
    counts, unit = profile.counts, None
    order = max(("dmy", "mdy"), key=counts.__getitem__) if counts["dmy"] or counts["mdy"] else None
    if profile.share("numbers") > 0.5 and not _are_timestamps(profile):
        unit = "spreadsheet" if _are_spreadsheet_days(name, profile) else "count"
    return Column(name, TIME, reason, order, unit)


def _kind_of(name: str, profile: Profile, rows: int) -> tuple[str, str]:
    present = profile.counts["present"]
    if not present:
        return IGNORED, "it is empty"
    if profile.distinct == 1 and present == rows > 1:
        return IGNORED, "it has one value"
    if profile.share("dates") > 0.5:
        return TIME, "dates"
    is_unique = present >= _FEWEST_FOR_UNIQUE and profile.share_seen_once == 1
    # A bar or a bracket in a few titles does not make a list.
    lists = profile.share("lists") + profile.share("separators")
    if lists > (0.2 if is_unique else 0):
        if profile.share("fractional_items", of="items") > 0.5:
            return IGNORED, "it has lists of fractions, and lists hold ids"
        return MULTI_VALUED, "lists"
    words = _words_in(name)
    may_be_quantity = profile.share("numbers") > 0.5 and not _ID_NAME.search(words)
    if may_be_quantity and (found := _kind_of_numbers(name, profile, is_unique)):
        return found
    if is_unique:
        return IGNORED, "it is unique per row"
    if profile.share("numbers") <= 0.5:
        return CATEGORICAL, "text"
    is_named = _ID_NAME.search(words) or _THING_NAME.search(words)
    return CATEGORICAL, "named like an id" if is_named else "whole numbers"


def _kind_of_numbers(name: str, profile: Profile, is_unique: bool) -> tuple[str, str] | None:
    """A quantity that is read as ids loses little, and ids that are read as one lose everything."""
    words = _words_in(name)
    is_named_for_time = _DATE_NAME.search(words) or _TIME_NAME.search(words)
    if (is_named_for_time and _are_timestamps(profile)) or _are_spreadsheet_days(name, profile):
        return TIME, "numbers, named like a time"
    if profile.share("fractions", of="numbers") > 0 and (
        profile.share("numbers") == 1 or profile.share("fractions") > 0.01
    ):
        return NUMERIC, "numbers with fractions"
    if _QUANTITY_NAME.search(words):
        return NUMERIC, "whole numbers, named like a quantity"
    if _THING_NAME.search(words) or UNNAMED.fullmatch(key_of(name)) or is_unique:
        return None
    if profile.share("numbers") == 1 and profile.distinct > 20 and profile.most < 1e9:
        if profile.share("negatives") > 0.01:
            return NUMERIC, "whole numbers of both signs"
        if profile.share_seen_once > 0.8:
            return NUMERIC, "whole numbers that seldom repeat"
    return None


def _are_timestamps(profile: Profile) -> bool:
    return profile.least >= LEAST_EPOCH or 19e6 < profile.least <= profile.most < 22e6


def _are_spreadsheet_days(name: str, profile: Profile) -> bool:
    low, high = _SPREADSHEET_DAYS
    return bool(_DATE_NAME.search(_words_in(name))) and low < profile.least <= profile.most < high


def _words_in(name: str) -> str:
    """ "userId_2" has the words "user id"."""
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))

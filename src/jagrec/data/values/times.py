"""Dates and times, as seconds since 1970. One without a zone counts as UTC."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.values.cells import StringColumn

DAY = 86_400
_LEAST_EPOCH = 1e8  # In 1973. Smaller numbers are dates such as 20240131, or counts.
_SPREADSHEET_1970 = 25_569
# From which size a number has which unit, in parts of a second. A negative unit marks a date
# written in digits, and is what pads it to 14 of them.
_SIZES, _UNITS = np.array(
    [
        *((-np.inf, np.nan), (19e6, -1e6), (22e6, np.nan), (_LEAST_EPOCH, 1), (1e11, 1e3)),
        *((19e10, -1e2), (22e10, 1e3), (19e12, -1), (22e12, 1e3), (1e14, 1e6), (1e17, 1e9)),
    ]
).T.copy()
INPUTS = "seconds", "day_sin", "day_cos", "week_sin", "week_cos"  # What `model_inputs` returns.
_PERIODS = np.array([[DAY], [7 * DAY]], np.float64)

_MONTHS = pa.array(
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
)
_MONTH = rf"(?:{'|'.join(_MONTHS.to_pylist())})[a-z]{{0,6}}"
_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<first>\d{{1,4}}|{_MONTH})(?P<gap>[-/. ]) ?(?P<second>\d\d?|{_MONTH})[-/., ] ?"
    r"(?P<third>\d{1,4})"
    r"(?:[t ,:]+(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<seconds>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_YEAR_LAST = r"^([a-z]{3} [a-z]{3}) +(\d\d?) (\d\d:.*) (\d{4})$"  # As C's ctime writes it.


class Times(NamedTuple):
    """NaN where a cell is no date. The two differ for cells such as 01/02/2024 and 31/01/2024."""

    dmy: np.ndarray
    mdy: np.ndarray

    def proof_of(self, order: str) -> np.ndarray:
        """Return which cells are dates only in this order."""
        mine, other = (self.dmy, self.mdy) if order == "dmy" else (self.mdy, self.dmy)
        return np.isnan(other) & ~np.isnan(mine)

    def are_ambiguous(self) -> np.ndarray:
        return np.abs(self.dmy - self.mdy) > 0


def parse_dates(cells: StringColumn, asked_order: str | None = None) -> Times:
    """Parse cleaned text. 01.02.2024 has the day first, unless the user has asked for "mdy"."""
    texts = cells.to_arrow()
    for zone in None, "UTC":
        try:  # ISO 8601, ten times as fast as the pattern.
            stamps = texts.cast(pa.timestamp("us", zone)).to_numpy().view(np.int64) / 1e6
            return Times(stamps, stamps)
        except pa.ArrowInvalid:
            continue
    texts = compute.replace_substring_regex(compute.ascii_lower(texts), _YEAR_LAST, r"\1 \2 \4 \3")
    found = compute.extract_regex(texts, _PATTERN)
    parts = dict(zip((field.name for field in found.type), found.flatten(), strict=True))
    hour, minute, seconds, zone_hour, zone_minute = (
        _numbers(parts[name]) for name in ("hour", "minute", "seconds", "zone_hour", "zone_minute")
    )
    is_am, is_pm = _equal(parts["half"], "am"), _equal(parts["half"], "pm")
    is_clock = (hour < np.where(is_am | is_pm, 13, 24)) & (minute < 60) & (seconds < 61)
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    zone_seconds = (zone_hour * 60 + zone_minute) * np.where(_equal(parts["sign"], "-"), -60, 60)
    clock = np.where(is_clock, (hour * 60 + minute) * 60 + seconds - zone_seconds, np.nan)
    return Times(*(days + clock for days in _days(parts, asked_order)))


def from_numbers(numbers: np.ndarray, are_spreadsheet_days: bool = False) -> np.ndarray:
    """Read 20240131, 202401311730, 20240131173000, or seconds to nanoseconds since 1970."""
    units = _UNITS[_SIZES.searchsorted(numbers, "right") - 1]
    times = numbers / units
    if len(rows := (units < 0).nonzero()[0]):
        digits = numbers[rows] * -units[rows]
        month, day, hour, minute, second = (digits // 100**k % 100 for k in (4, 3, 2, 1, 0))
        is_clock = (numbers[rows] % 1 == 0) & (hour < 24) & (minute < 60) & (second < 61)
        clock = np.where(is_clock, (hour * 60 + minute) * 60 + second, np.nan)
        times[rows] = _midnight(digits // 100**5, month, day) + clock
    if are_spreadsheet_days:
        return np.where(numbers < 1e6, (numbers - _SPREADSHEET_1970) * DAY, times)
    return times


def model_inputs(seconds: np.ndarray) -> np.ndarray:
    """Return [INPUTS, n]: the time itself, and where in the day and the week it falls."""
    angles = np.rint(seconds) % _PERIODS * (2 * np.pi / _PERIODS)
    inputs = np.empty((len(INPUTS), len(seconds)))
    inputs[0], inputs[1::2], inputs[2::2] = seconds, np.sin(angles), np.cos(angles)
    return inputs


def may_be_times(numbers: np.ndarray) -> np.ndarray:
    return (numbers >= _LEAST_EPOCH) | ((numbers >= 19e6) & (numbers < 22e6))


def are_placeholders(numbers: np.ndarray) -> np.ndarray:
    """Return which numbers stand for a missing timestamp."""
    return (numbers == 0) | (numbers == -1)


def _days(parts: dict[str, pa.Array], asked_order: str | None) -> list[np.ndarray]:
    """Each date's midnight, with the day first and with the month first where it does not say."""
    texts = [parts[name].fill_null("") for name in ("first", "second", "third")]
    widths = [compute.binary_length(text).to_numpy() for text in texts]
    named = [_months(text) for text in texts[:2]]
    first, second = (np.where(named[i], named[i], _numbers(texts[i])) for i in (0, 1))
    third = _numbers(texts[2])
    has_name = (named[0] > 0) | (named[1] > 0)
    is_day_first = _equal(parts["gap"], ".") & (asked_order != "mdy")
    is_ymd = (widths[0] == 4) & (named[0] == 0)
    # So that version 1.2.10 is no date.
    may_be_short = has_name | _equal(parts["gap"], "/") | ((widths[0] == 2) & (widths[1] == 2))
    short_year = np.where((widths[2] == 2) & may_be_short, 1969 + (third - 69) % 100, np.nan)
    year = np.where(widths[2] == 4, third, short_year)
    dmy = np.where(named[0], np.nan, _midnight(year, second, first))
    mdy = np.where(named[1], np.nan, _midnight(year, first, second))
    only = np.where(is_ymd, _midnight(first, second, third), np.where(named[0], mdy, dmy))
    return [np.where(is_ymd | has_name | is_day_first, only, days) for days in (dmy, mdy)]


def _midnight(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    is_date = (year >= 1) & (year < 10_000) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(is_date, (year - 1970) * 12 + month - 1, 0).astype(np.int64)
    first, end = ((months + i).view("datetime64[M]").astype("datetime64[D]") for i in (0, 1))
    is_date &= day <= (end - first).astype(int)
    return np.where(is_date, (first.astype(int) + day - 1) * DAY, np.nan)


def _numbers(texts: pa.Array) -> np.ndarray:
    """Zero for a part that is absent, or a name."""
    is_number = compute.ascii_is_decimal(compute.utf8_slice_codeunits(texts, 0, 1))
    texts = compute.replace_substring(texts, ",", ".")
    return compute.if_else(is_number, texts, "0").fill_null("0").cast(pa.float64()).to_numpy()


def _months(texts: pa.Array) -> np.ndarray:
    found = compute.index_in(compute.utf8_slice_codeunits(texts, 0, 3), _MONTHS)
    return found.fill_null(-1).to_numpy() + 1


def _equal(texts: pa.Array, text: str) -> np.ndarray:
    return compute.equal(texts, text).fill_null(False).to_numpy(zero_copy_only=False)

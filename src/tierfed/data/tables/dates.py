"""Reads dates and times as seconds since 1970, in UTC where a zone is given."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from tierfed.core.arrays import Floats
from tierfed.data.words import name_key

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CLOCK = r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)? ?([ap]m|z|utc|[+-][0-9]{2}:?([0-9]{2})?)?"
# With a short year, points and dashes need full days and months, or a version such as 1.2.10 would be a date.
EITHER_ORDER = r"^(([0-9]{1,2}[-/.]){2}[0-9]{4}|([0-9]{1,2}/){2}[0-9]{2}|([0-9]{2}[-.]){2}[0-9]{2})"
_DATE = "|".join(
    [
        r"^[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}",
        EITHER_ORDER,
        rf"^[0-9]{{1,2}}[- ]{_MONTH}[- ]([0-9]{{2}}){{1,2}}",
        rf"^{_MONTH} [0-9]{{1,2}},? [0-9]{{4}}",
    ]
)
_USUAL = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[ t][0-9]{2}:[0-9]{2}:[0-5][0-9]$"  # Needs no respelling.
_TIMES = ["", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M:%S%p", " %I:%M%p"]

# Spreadsheets count days from 30 December 1899. These are the years 1927 to 2118.
_SERIALS, _SERIAL_OF_1970 = (10_000, 80_000), 25_569
_RECENT_SERIALS = (36_526, 51_136)  # 2000 to 2039.
_DATE_NAMES = re.compile(r"(?<!\bto )\b(date|datum|datetime|dob)\b")


def from_serials(numbers: Floats) -> Floats:
    """A spreadsheet's serial numbers as seconds, to the millisecond, with NaN for any that is none."""
    plausible = (numbers >= _SERIALS[0]) & (numbers < _SERIALS[1])
    return np.where(plausible, ((numbers - _SERIAL_OF_1970) * 86_400).round(3), np.nan)


def are_serials(name: str, columns: Sequence[Floats]) -> bool:
    """Whether a column is named for dates, and all of its numbers could be a spreadsheet's."""
    words = name_key(re.sub(r"([a-z])([A-Z])", r"\1 \2", name))
    return bool(_DATE_NAMES.search(words)) and _within(columns, *_SERIALS)


def may_be_serials(columns: Sequence[Floats]) -> bool:
    return _within([column[:: len(column) // 1000 + 1] for column in columns], *_RECENT_SERIALS)


def _within(columns: Sequence[Floats], low: float, high: float) -> bool:
    numbers = np.concatenate(columns)
    return bool(low <= np.fmin.reduce(numbers, initial=np.inf) <= np.fmax.reduce(numbers, initial=0) < high)


def is_date(cells: pl.Series) -> pl.Series:
    """Which cleaned cells look like a date, a time of day, or both."""
    return cells.str.contains(rf"({_DATE})(,?[ t]{_CLOCK})?$|^{_CLOCK}$")


def seconds(cells: pl.Series, order: str) -> pl.Series:
    """Cleaned cells as seconds, with null for those that are no date. `order` is "dmy" or "mdy"."""
    usual = pl.select(pl.when(cells.str.contains(_USUAL)).then(cells)).to_series()
    result = _parsed(usual.str.replace("t", " ", literal=True), "%Y-%m-%d %H:%M:%S")
    places = result.is_null().arg_true()
    if not len(places := places.filter(is_date(cells.gather(places)))):
        return result
    # One spelling for each kind of date leaves few formats to try.
    text = (
        cells.gather(places)
        .str.replace(r"^([0-9a-z]+)[-/. ]([0-9a-z]+),?[-/. ]([0-9]+),?t?", "${1}-${2}-${3} ")
        .str.replace(r"^([0-9]+:)", "1970-01-01 ${1}")
        .str.replace(r" ?(z|utc)$", "")
        .str.replace(r" ([ap]m|[+-][0-9:]+)$", "${1}")
        .str.replace("  ", " ", literal=True)
        .str.strip_chars()
    )
    day = "%d-%m" if order == "dmy" else "%m-%d"
    shapes = {
        r"^[0-9]{4}-": "%Y-%m-%d",
        r"^[0-9]{1,2}-[0-9]+-[0-9]{4}": f"{day}-%Y",
        r"^[0-9]{1,2}-[0-9]+-[0-9]{2}\b": f"{day}-%y",
        r"^[0-9]+-[a-z]+-[0-9]{4}": "%d-%B-%Y",
        r"^[0-9]+-[a-z]+-[0-9]{2}\b": "%d-%B-%y",
        r"^[a-z]": "%B-%d-%Y",
    }
    for shape, date in shapes.items():
        left = text.str.contains(shape).arg_true()
        for time in _TIMES:
            if len(left):
                result.scatter(places.gather(left), parsed := _parsed(text.gather(left), date + time))
                left = left.filter(parsed.is_null())
    return result


def _parsed(text: pl.Series, form: str) -> pl.Series:
    return text.str.to_datetime(form, time_unit="us", strict=False, cache=False).dt.epoch("us") / 1e6

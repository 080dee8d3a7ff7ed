"""Reads dates and times as seconds since 1970, in UTC where a zone is given."""

import polars as pl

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
_TIMES = ["", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M:%S%p", " %I:%M%p"]


def is_date(cells: pl.Series) -> pl.Series:
    """Which cleaned cells look like a date, a time of day, or both."""
    return cells.str.contains(rf"({_DATE})(,?[ t]{_CLOCK})?$|^{_CLOCK}$")


def seconds(cells: pl.Series, order: str) -> pl.Series:
    """Cleaned cells as seconds, with null for those that are no date. `order` is "dmy" or "mdy"."""
    # One spelling for each kind of date leaves few formats to try.
    text = (
        pl.select(pl.when(is_date(cells)).then(cells))
        .to_series()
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
    result = pl.repeat(None, len(cells), dtype=pl.Float64, eager=True)
    for shape, date in shapes.items():
        left = text.str.contains(shape).fill_null(False).arg_true()
        for time in _TIMES:
            if len(left):
                parsed = text.gather(left).str.to_datetime(
                    date + time, time_unit="us", strict=False, cache=False
                )
                result.scatter(left, parsed.dt.epoch("us") / 1e6)
                left = left.filter(parsed.is_null())
    return result

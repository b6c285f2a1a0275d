"""Turns a column of dates and times, however a spreadsheet spelled them, into seconds."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from pdserve.common.errors import UserError

_STAMP = re.compile(
    r"(?P<date>.+?)[\sT]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d):(?P<second>[0-5]\d(?:[.,]\d+)?)\s*"
    r"(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?",
    re.IGNORECASE,
)
_PLAIN_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y")
# A file keeps to one order of day, month and year, so each order is tried on the whole column.
_ORDERS = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"), ("%y %m %d",))
_FIX = "write times like 2023-11-16 18:17:03.979"


def elapsed_s(cells: Sequence[tuple[int, str]]) -> list[float]:
    """Seconds from the first of the (line number, text) cells to each.

    01/02/2024 is accepted as long as every way to read the column gives the same intervals.
    """
    stamps = [_split(line, text) for line, text in cells]
    for (line, text), stamp in zip(cells, stamps, strict=True):
        if bool(stamp["zone"]) != bool(stamps[0]["zone"]):
            raise UserError(f"line {line}: some times have a time zone and some have none, such as {text!r}")

    columns = [[_day(stamp["date"], order) for stamp in stamps] for order in _ORDERS]
    readings = [[day - days[0] for day in days] for days in columns if all(days)]
    if not readings:
        line, text = cells[max(days.index(0) for days in columns)]
        raise UserError(f"line {line}: cannot read the date in {text!r}; {_FIX}")
    for (line, text), *days in zip(cells, *readings, strict=True):
        if len(set(days)) > 1:
            raise UserError(f"line {line}: the order of day and month in {text!r} is ambiguous; {_FIX}")

    first_s = _time_of_day_s(stamps[0])
    return [day * 86_400 + _time_of_day_s(stamp) - first_s for day, stamp in zip(readings[0], stamps, strict=True)]


def _split(line: int, text: str) -> re.Match[str]:
    if stamp := _STAMP.fullmatch(text):
        return stamp
    if re.fullmatch(r"[\d.,]+", text):
        cause = "is a number with no unit"
    else:
        # Unless told otherwise, spreadsheets save these times as 17:04.0 or drop the seconds.
        cause = "is not a date with hours, minutes and seconds"
    raise UserError(f"line {line}: the time {text!r} {cause}; {_FIX}")


@lru_cache(maxsize=1024)
def _day(text: str, order: tuple[str, ...]) -> int:
    """The ordinal of a date, or 0 if it is no date in this order."""
    words = " ".join(re.findall(r"[^\W_]+", text))
    for spelling in _PLAIN_FORMATS + order:
        with suppress(ValueError):
            return datetime.strptime(words, spelling).toordinal()
    return 0


def _time_of_day_s(stamp: re.Match[str]) -> float:
    hour = int(stamp["hour"])
    if stamp["half"]:
        hour = hour % 12 + (12 if stamp["half"].upper() == "PM" else 0)
    zone_s = int(stamp["zone_hour"] or 0) * 3600 + int(stamp["zone_minute"] or 0) * 60
    local_s = hour * 3600 + int(stamp["minute"]) * 60 + float(stamp["second"].replace(",", "."))
    return local_s + zone_s if stamp["sign"] == "-" else local_s - zone_s

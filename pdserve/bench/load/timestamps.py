"""Turns a trace's column of dates and times into seconds.

dateutil reads the text. By itself it would fill in a missing field, and would swap day and month in single rows, both
in silence. The checks here refuse such a column instead.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

import dateutil.parser

from pdserve.common.errors import UserError

# The seconds are split off, so that dateutil, which is slow, is called once for each minute and not for each row.
_TIMESTAMP = re.compile(
    r"(?P<date>.+?)[\sT]+(?P<minute>(?:[01]?\d|2[0-3]):[0-5]\d):(?P<seconds>[0-5]\d(?:[.,]\d+)?)\s*"
    r"(?P<am_pm>(?:[AP]M)?)\s*(?P<zone>(?:Z|UTC|GMT|[+-][01]\d(?::?[0-5]\d)?)?)",
    re.IGNORECASE,
)
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_FIELD_ORDERS = (("day", "month", "year"), ("month", "day", "year"), ("year", "month", "day"))
_FIX = "write times like 2023-11-16 18:17:03.979"


def elapsed_s(cells: Sequence[tuple[int, str]]) -> list[float]:
    """Returns the seconds from the first cell to each. A cell is a line number and the text on that line.

    A date such as 01/02/2024 is accepted as long as every order of fields that fits the whole column gives the same
    intervals.
    """
    stamps = [_split(line, text) for line, text in cells]
    for (line, text), stamp in zip(cells, stamps, strict=True):
        if bool(stamp["zone"]) != bool(stamps[0]["zone"]):
            raise UserError(f"line {line}: some times have a time zone and some have none, such as {text!r}")

    readings = [_read_while_possible(stamps, order) for order in _FIELD_ORDERS]
    complete = [reading for reading in readings if len(reading) == len(cells)]
    if not complete:
        line, text = cells[max(map(len, readings))]
        raise UserError(f"line {line}: cannot read the date in {text!r}; {_FIX}")
    for (line, text), *candidates_s in zip(cells, *complete, strict=True):
        if len(set(candidates_s)) > 1:
            raise UserError(f"line {line}: the order of day and month in {text!r} is ambiguous; {_FIX}")
    return complete[0]


def _split(line: int, text: str) -> re.Match[str]:
    if stamp := _TIMESTAMP.fullmatch(text):
        return stamp
    if re.fullmatch(r"[\d.,]+", text):
        cause = "is a number with no unit"
    else:
        # Unless told otherwise, spreadsheets save these times as 17:04.0, or drop the seconds.
        cause = "is not a date with hours, minutes and seconds"
    raise UserError(f"line {line}: the time {text!r} {cause}; {_FIX}")


def _read_while_possible(stamps: list[re.Match[str]], order: tuple[str, ...]) -> list[float]:
    """Returns the seconds from the first stamp to each, and stops at a stamp whose date is not in this order."""
    times: list[tuple[datetime, float]] = []
    for stamp in stamps:
        minute = _parse_minute(stamp["date"], f"{stamp['minute']} {stamp['am_pm']} {stamp['zone']}".upper(), order)
        if minute is None:
            break
        times.append((minute, float(stamp["seconds"].replace(",", "."))))
    if not times:
        return []
    first_minute, first_seconds = times[0]
    return [(minute - first_minute).total_seconds() + seconds - first_seconds for minute, seconds in times]


@lru_cache(maxsize=1024)
def _parse_minute(date: str, time: str, order: tuple[str, ...]) -> datetime | None:
    """Returns None unless `date` has a day, a month and a year in this order. A month's name may stand anywhere."""
    try:
        parsed = dateutil.parser.parse(f"{date} {time}", dayfirst=order[0] == "day", yearfirst=order[0] == "year")
    except (ValueError, OverflowError):
        return None
    # dateutil takes the order only as a hint, so the result is compared with the numbers that were written.
    written = [int(digits) for digits in re.findall(r"\d+", date)]
    fields = ("day", "year") if _MONTH_NAME.search(date) else order
    expected = [getattr(parsed, field) for field in fields]
    if len(written) != len(expected):
        return None
    if any(number not in (value, value % 100) for number, value in zip(written, expected, strict=True)):
        return None
    return parsed

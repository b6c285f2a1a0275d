"""How figures are written, in a terminal and in reports alike."""

import math
from collections.abc import Sequence

import msgspec

from pdserve.bench.goodput import Slo


def percent(share: float) -> str:
    """Rounded down, so that a run which just misses 90% does not read as 90.0%."""
    return "-" if math.isnan(share) else f"{math.floor(1000 * share + 1e-9) / 10:.1f}%"


def figure(value: float) -> str:
    """To three significant digits, or whole."""
    return "-" if math.isnan(value) else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def describe_slo(slo: Slo) -> str:
    targets = (("TTFT", slo.ttft_s), ("a p99 gap", slo.itl_s))
    return " and ".join(f"{name} within {1000 * limit_s:,g} ms" for name, limit_s in targets if limit_s < math.inf)


def text_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is set to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows]


def json_text(value: object) -> str:
    # msgspec writes NaN and infinity as null; the standard library's output for them is not JSON.
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def printable(text: str) -> str:
    """A server's or a file's text, without the line breaks and control codes that a terminal would obey."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())

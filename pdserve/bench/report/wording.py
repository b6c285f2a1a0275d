"""Formats numbers, tables and text, for both the terminal and the HTML reports."""

import math
from collections.abc import Sequence

import msgspec

from pdserve.bench.goodput import Slo


def percent(share: float) -> str:
    """Rounds down, so that a run which just misses 90% does not read as 90.0%."""
    if math.isnan(share):
        return "-"
    per_mille = math.floor(1000 * share + 1e-9)
    return f"{per_mille / 10:.1f}%"


def figure(value: float) -> str:
    """Formats a number to three significant digits, or as a whole number from 100 up."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def describe_slo(slo: Slo) -> str:
    targets = (("TTFT", slo.ttft_s), ("a p99 gap", slo.itl_s))
    return " and ".join(f"{name} within {1000 * limit_s:,g} ms" for name, limit_s in targets if limit_s < math.inf)


def text_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a table's lines, with the first column aligned left and the others right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for label, *cells in rows:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([label.ljust(label_width), *padded]).rstrip())
    return lines


def json_text(value: object) -> str:
    # msgspec writes NaN and infinity as null; the standard library's output for them is not JSON.
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def printable(text: str) -> str:
    """Removes line breaks and terminal control codes from text that came from a server or a file."""
    visible = "".join(char if char.isprintable() else " " for char in text)
    return " ".join(visible.split())

"""Formats what the commands print. Text may come from a server, so it is never treated as markup or terminal codes."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path


def printable(value: object) -> str:
    """Replaces each control character by a space."""
    return "".join(character if character.isprintable() else " " for character in str(value))


def path_text(path: Path) -> str:
    """Returns a path as text that JSON can hold, since a file's name need not be valid UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def local_time(unix_time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time_s))


def warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(padded).rstrip())

"""Formats what the commands print. Text may come from a server, so it is never treated as markup or terminal codes."""

import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from pdserve.common.errors import UserError

# The "surrogateescape" error handler turns each byte that it cannot decode into one of these.
_UNDECODED_BYTES = re.compile("[\udc80-\udcff]")
_TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(value: object) -> str:
    """Replaces each control character by a space."""
    return "".join(character if character.isprintable() else " " for character in str(value))


def print_model_text(text: str, file: TextIO | None = None) -> None:
    """Prints text at once, with its line breaks and tabs but no other control characters."""
    print(_TERMINAL_CODES.sub("", text), end="", file=file, flush=True)


def require_text(text: str, subject: str) -> None:
    """Raises if an argument or a line of input has bytes that are not valid in the terminal's encoding."""
    if _UNDECODED_BYTES.search(text):
        raise UserError(f"{subject} is not text in {sys.stdin.encoding}")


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

"""Prints tables and warnings. They may hold what a server sent, so they are never read as markup or terminal codes."""

import sys
from collections.abc import Sequence


def printable(value: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(value))


def warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

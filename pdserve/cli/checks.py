"""Checks on the flags of `bench` and `plan`. Each takes flags by their names, and passes over those not given."""

import math
import os
from pathlib import Path

from pdserve.common.errors import UserError
from pdserve.common.settings import flag


def require_positive(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not value > 0:
            raise UserError(f"{flag(name)} must be above 0, not {value:g}")


def require_finite(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not math.isfinite(value):
            raise UserError(f"{flag(name)} must be a finite number")


def refuse(reason: str, **flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None:
            raise UserError(f"{flag(name)} {reason}")


def path_text(path: Path) -> str:
    """A file's name need not be UTF-8, but JSON must be."""
    return os.fsencode(path).decode(errors="replace")

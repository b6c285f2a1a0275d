"""Counts of nodes by role, as people type them: `prefill=4 decode=8`."""

import difflib
import re
from collections.abc import Iterable, Mapping

from pdserve.common.errors import UserError
from pdserve.common.settings import Role

Counts = dict[Role, int]


def parse_counts(words: Iterable[str]) -> Counts:
    """The result has only the roles that the words name."""
    counts: Counts = {}
    for word in " ".join(words).replace(",", " ").split():
        name, equals, number = word.lower().partition("=")
        if not equals:
            raise UserError(f"{word!r} is not ROLE=COUNT, as in prefill=4 decode=8")
        if name not in list(Role):
            close = difflib.get_close_matches(name, list(Role), n=1)
            hint = f"did you mean {close[0]}?" if close else "the roles are prefill, decode and mixed"
            raise UserError(f"{name!r} is not a role; {hint}")
        if not re.fullmatch(r"[0-9]{1,6}", number):
            raise UserError(f"the count of {name} nodes must be a whole number from 0 to 999999, not {number!r}")
        if name in counts:
            raise UserError(f"{name} is given twice")
        counts[Role(name)] = int(number)
    return counts


def format_counts(counts: Mapping[Role, int]) -> str:
    """Always names prefill and decode, and names mixed only if there are such nodes."""
    roles = [role for role in Role if role is not Role.MIXED or counts.get(role)]
    return " ".join(f"{role}={counts.get(role, 0)}" for role in roles)

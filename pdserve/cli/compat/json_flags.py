"""Parses flags whose value is a JSON object.

Such a value may come as JSON text, as a mapping in a config file, or one member at a time as `--flag.member=value`.
"""

import json
import re
from collections import deque
from typing import Any

from pdserve.cli.compat.served_names import ServedNamesCommand
from pdserve.common.errors import UserError

LIMIT_MM_PER_PROMPT = "limit-mm-per-prompt"
JSON_FLAGS = ("speculative-config", LIMIT_MM_PER_PROMPT, "mm-processor-kwargs")

_MAX_DEPTH = 3  # No flag has members further down, and YAML can make cycles.
_JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?")
_FLAG = re.compile(r"--(?P<name>[\w-]+)(?:\.(?P<member>[^=]*))?(?:=(?P<value>.*))?", re.DOTALL)


class DottedMembers(dict[str, Any]):
    """Members in vLLM's dotted form. They add to the flag's earlier value, whereas a whole object replaces it."""


def dotted_member(name: str, value: object) -> DottedMembers:
    """Each further dot in `name` leads into an inner object."""
    outermost, *inner_names = name.replace("-", "_").split(".", _MAX_DEPTH - 1)
    for inner_name in reversed(inner_names):
        value = DottedMembers({inner_name: value})
    return DottedMembers({outermost: value})


def merge_values(name: str, earlier: object, later: object) -> object:
    """Returns the value of a flag that is given twice."""
    if earlier is None or not isinstance(later, DottedMembers):
        return later
    members = earlier if isinstance(earlier, dict) else parse_object(name, earlier)
    merged = dict(members)
    for member, value in later.items():
        inner = members.get(member)
        merged[member] = merge_values(name, inner, value) if isinstance(inner, dict) else value
    # Members that have not met a whole object yet stay dotted, so that they can still be added to a config file's.
    return DottedMembers(merged) if isinstance(earlier, DottedMembers) else merged


def parse_object(name: str, value: object) -> dict[str, Any]:
    """Returns the value of the flag `name`, which is JSON text or a mapping, as a new dict."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UserError(f"--{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f'--{name} must be an object, as in {{"member": 1}}')
    return dict(value)


def object_json(flag_name: str, members: dict[str, Any]) -> str:
    typed = {name: _parse_literal(value) for name, value in members.items()}
    try:
        return json.dumps(typed)
    except (TypeError, ValueError) as error:  # YAML can also make sets, bytes and cycles.
        raise UserError(f"--{flag_name} cannot be written as JSON: {error}") from None


def _parse_literal(value: object, depth: int = 1) -> object:
    """Gives numbers, booleans and null their types, since command lines and our YAML reader leave them as text."""
    if isinstance(value, str) and _JSON_LITERAL.fullmatch(value.lower()):
        return json.loads(value.lower())
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {name: _parse_literal(member, depth + 1) for name, member in value.items()}
    return value


def pop_value(remaining: deque[str], flag: str) -> str:
    """Takes the word after `flag` from the remaining arguments."""
    if not remaining or remaining[0].startswith("--"):
        raise UserError(f"{flag} needs a value")
    return remaining.popleft()


class MemberCommand(ServedNamesCommand):
    """Accepts `--flag.member=value` for the JSON flags, in the commands that start members, other than `serve`.

    The dotted form lets the values of a Helm chart do without quoted JSON.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        remaining = deque(args)
        rewritten = []
        values: dict[str, Any] = {}
        while remaining:
            word = remaining.popleft()
            match = _FLAG.fullmatch(word)
            name = match["name"].replace("_", "-") if match else ""
            if match is None or name not in JSON_FLAGS:
                rewritten.append(word)
                continue
            value: object = match["value"]
            if value is None:
                value = pop_value(remaining, word)
            if match["member"] is not None:
                value = dotted_member(match["member"], value)
            values[name] = merge_values(name, values.get(name), value)
        for name, value in values.items():
            rewritten.append(f"--{name}={object_json(name, value) if isinstance(value, dict) else value}")
        return super().parse_args(ctx, rewritten)

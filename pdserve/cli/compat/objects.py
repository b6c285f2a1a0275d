"""Flags whose value is a JSON object. It may come as text, as a file's mapping, or a member at a time."""

import json
import re
from typing import Any

from typer.core import TyperCommand

from pdserve.common.errors import UserError

SPECULATION = "speculative-config"

_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?")
_ASSIGNMENT = re.compile(r"--speculative[-_]config(?:\.([^=]*))?(?:=(.*))?", re.DOTALL)


class Members(dict[str, Any]):
    """From vLLM's --flag.member=value. They add to the flag's earlier value, which a whole object would replace."""


def overlay(name: str, earlier: object, later: object) -> object:
    if earlier is None or not isinstance(later, Members):
        return later
    merged = as_object(name, earlier) | later
    return Members(merged) if isinstance(earlier, Members) else merged


def as_object(name: str, value: object) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"--{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f'--{name} must be an object, as in {{"member": 1}}')
    return dict(value)


def as_json(members: dict[str, Any]) -> str:
    """Command lines and our YAML reader leave every value as text, so numbers and truths get their types here."""
    typed = {
        name: json.loads(value.lower()) if isinstance(value, str) and _LITERAL.fullmatch(value.lower()) else value
        for name, value in members.items()
    }
    try:
        return json.dumps(typed)
    except (TypeError, ValueError) as error:  # YAML can also make sets, bytes and cycles.
        raise UserError(f"--{SPECULATION} cannot be written as JSON: {error}") from None


class EngineCommand(TyperCommand):
    """Gives the other commands that start engines the dotted form, which spares a chart's values the quoting."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = args[::-1]
        others = []
        config: Any = None
        while rest:
            if not (found := _ASSIGNMENT.fullmatch(word := rest.pop())):
                others.append(word)
                continue
            member, value = found.groups()
            if value is None and (not rest or rest[-1].startswith("--")):
                raise UserError(f"{word} needs a value")
            value = rest.pop() if value is None else value
            config = overlay(SPECULATION, config, value if member is None else one_member(member, value))
        if config is not None:
            others.append(f"--{SPECULATION}={config if isinstance(config, str) else as_json(config)}")
        return super().parse_args(ctx, others)


def one_member(name: str, value: object) -> Members:
    return Members({name.replace("-", "_"): value})

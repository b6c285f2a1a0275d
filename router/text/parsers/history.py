"""Renames the calls in a conversation's history, for the models that were trained on ids of one form."""

from collections.abc import Callable
from itertools import count

from pdserve.router.text.parsers.base import Turns


def with_call_ids(turns: Turns, *, make_id: Callable[[str, int], str]) -> Turns:
    """`make_id` takes a function's name and the call's number in the conversation. A result gets its call's new id."""
    numbers = count()
    new_ids: dict[str | None, str] = {}
    renamed = []
    for turn in turns:
        fitted = dict(turn)
        if "tool_calls" in turn:
            fitted["tool_calls"] = []
            for call in turn["tool_calls"]:
                new_id = make_id(call["function"]["name"], next(numbers))
                new_ids[call.get("id")] = new_id
                fitted["tool_calls"].append({**call, "id": new_id})
        elif turn["role"] in ("tool", "function"):
            # A client that shortens its history may have dropped the call.
            known_id = new_ids.get(turn.get("tool_call_id"))
            fitted["tool_call_id"] = known_id or make_id(turn.get("name", "unknown"), next(numbers))
        renamed.append(fitted)
    return renamed

"""Reshapes a conversation and its tools where a chat template would refuse them or leave something out."""

import json
from collections import deque
from collections.abc import Callable

from pdserve.router.text.templates.traits import Turn

_SYSTEM_ROLES = ("system", "developer")
# The name under which a template that needs an object gets arguments that are none.
_BROKEN_ARGUMENTS_KEY = "invalid_json"


def with_system_turns_joined(turns: list[Turn], *, as_user: bool) -> list[Turn]:
    """Joins all system turns into one turn at the start.

    With `as_user`, the joined text becomes a user's turn. If the conversation begins with a user's turn, the text is
    put at the start of that turn.
    """
    system_turns = [turn for turn in turns if turn["role"] in _SYSTEM_ROLES]
    if not system_turns:
        return turns
    texts = [turn["content"] for turn in system_turns]
    others = [turn for turn in turns if turn["role"] not in _SYSTEM_ROLES]
    first: Turn = {"role": "user"} if as_user else system_turns[0]
    if as_user and others and others[0]["role"] == "user":
        first = others.pop(0)
        texts.append(first["content"])
    return [{**first, "content": "\n\n".join(texts)}, *others]


def with_one_call_per_turn(turns: list[Turn]) -> list[Turn]:
    """Gives each of a turn's parallel calls a turn of its own, which is followed by that call's result."""
    split: list[Turn] = []
    remaining = deque(turns)
    while remaining:
        turn = remaining.popleft()
        calls = turn.get("tool_calls", [])
        if len(calls) < 2:
            split.append(turn)
            continue
        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        positions = {call["id"]: index for index, call in enumerate(calls) if "id" in call}
        results_by_call: list[list[Turn]] = [[] for _ in calls]
        for index, result in enumerate(results):
            # Results may come in any order. One without a known id belongs to the call in the same position.
            position = positions.get(result.get("tool_call_id"), min(index, len(calls) - 1))
            results_by_call[position].append(result)
        for index, call in enumerate(calls):
            rest_of_turn = {"role": turn["role"], "content": ""} if index else turn
            split += [{**rest_of_turn, "tool_calls": [call]}, *results_by_call[index]]
    return split


def with_reasoning_as(name: str, turn: Turn) -> Turn:
    """Gives a turn's reasoning a second name, by which the template reads it."""
    if "reasoning_content" not in turn:
        return turn
    if name == "thinking" and turn["content"] and "tool_calls" in turn:
        return turn  # GPT-OSS's template has one place for either of the two before a call, and refuses both.
    return {**turn, name: turn["reasoning_content"]}


def with_arguments(convert: Callable[[Turn | str], Turn | str], turn: Turn) -> Turn:
    """Converts the arguments of the turn's calls. Those are an object, or the text of broken arguments."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        function = {**call["function"], "arguments": convert(call["function"]["arguments"])}
        calls.append({**call, "function": function})
    return {**turn, "tool_calls": calls}


def as_object(arguments: Turn | str) -> Turn:
    return {_BROKEN_ARGUMENTS_KEY: arguments} if isinstance(arguments, str) else arguments


def as_text(arguments: Turn | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def are_function_tools(tools: object) -> bool:
    """A client's `chat_template_kwargs` can put any value in the place of the tools."""
    if not isinstance(tools, list) or not tools:
        return False
    functions = [tool.get("function") if isinstance(tool, dict) else None for tool in tools]
    return all(
        isinstance(function, dict) and "name" in function and isinstance(function.get("parameters", {}), dict)
        for function in functions
    )


def plain_tool(tool: Turn) -> Turn:
    """Returns the tool with all the members that templates take for granted, and with no others."""
    function = tool["function"]
    parameters = function.get("parameters") or {}
    properties = parameters.get("properties")
    required = parameters.get("required")
    if not isinstance(properties, dict):
        properties = {}
    plain_parameters = {
        "type": "object",
        "properties": {name: _plain_property(schema) for name, schema in properties.items()},
        "required": [name for name in properties if isinstance(required, list) and name in required],
    }
    description = function.get("description") or ""
    return {**tool, "function": {"name": function["name"], "description": description, "parameters": plain_parameters}}


def _plain_property(schema: object) -> Turn:
    if not isinstance(schema, dict):
        return {"type": schema if isinstance(schema, str) else "any", "description": ""}
    type_name = schema.get("type")
    description = schema.get("description")
    plain = {
        "type": type_name if isinstance(type_name, str) else "any",
        "description": description if isinstance(description, str) else "",
    }
    # The model still reads the rest of the schema, as a part of the description.
    if rest := {keyword: value for keyword, value in schema.items() if plain.get(keyword) != value}:
        plain["description"] = f"{plain['description']} {json.dumps(rest, ensure_ascii=False)}".lstrip()
    return plain

"""Brings OpenAI's chat messages into the form that chat templates are written for."""

from collections.abc import Sequence
from typing import Any

import msgspec

from router.api.body import check_structure
from router.api.errors import ApiError, invalid
from router.api.schema import ContentPart, Message, ToolCall

_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text")


def template_messages(messages: list[Message]) -> list[dict[str, Any]]:
    return [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]


def joined_text(parts: Sequence[ContentPart | str], path: str) -> str:
    return "\n".join(_part_text(part, f"{path}[{index}]") for index, part in enumerate(parts))


def _turn(message: Message, path: str) -> dict[str, Any]:
    content = message.refusal if message.refusal and not message.content else message.content
    if content is None and message.role != "assistant":
        raise invalid(f"{path}.content", f"a {message.role} message needs content")
    if isinstance(content, list):
        content = joined_text(content, f"{path}.content")
    calls = message.tool_calls or ([ToolCall(message.function_call)] if message.function_call else [])
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning or message.thoughts,
        "tool_calls": [_tool_call(call) for call in calls],
        "tool_call_id": message.tool_call_id,
    }
    # Templates test whether a key is present, so an empty one is left out.
    return {"role": message.role, "content": content or "", **{key: value for key, value in optional.items() if value}}


def _part_text(part: ContentPart | str, path: str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in _TEXT_PART_TYPES:
        raise invalid(path, f"this model takes text only, and this part is of type {part.type!r}")
    field, text = ("refusal", part.refusal) if part.type == "refusal" else ("text", part.text)
    if text is None:
        raise invalid(f"{path}.{field}", "this field is required")
    return text


def _tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    function = {
        "name": call.function.name,
        "arguments": _parsed(arguments) if isinstance(arguments, str) else arguments,
    }
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def _parsed(arguments: str) -> object:
    """Templates expect an object. A model may have written broken JSON, which must not end the conversation."""
    try:
        check_structure(arguments.encode())
        return msgspec.json.decode(arguments)
    except (msgspec.DecodeError, ApiError):
        return arguments

"""Brings OpenAI's chat messages into the form that chat templates are written for."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, cast

import msgspec

from pdserve.router.api.errors import ApiError, invalid
from pdserve.router.api.limits import MAX_ANSWER_TAGS, MAX_TEMPLATE_VALUES
from pdserve.router.api.media.parts import MediaInput, read_medium
from pdserve.router.api.parsing.body import check_structure
from pdserve.router.api.parsing.schema import ContentPart, Message, ToolCall
from pdserve.router.text.parsers import ANSWER_TAGS
from pdserve.router.text.surrogates import replace_lone_surrogates
from pdserve.router.text.templates.control_tokens import ControlTokens
from pdserve.router.text.templates.media_marks import media_mark
from pdserve.router.text.templates.traits import Turn

_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text")
_THINKING_PART_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")


def template_messages(messages: list[Message]) -> tuple[list[Turn], list[MediaInput]]:
    """Returns the turns and their media. A media mark's number is its medium's index."""
    turns = []
    media: list[MediaInput] = []
    num_values = 0
    for index, message in enumerate(messages):
        turn = _to_turn(message, f"messages[{index}]", media)
        if "tool_calls" in turn:
            arguments = [call["function"]["arguments"] for call in turn["tool_calls"]]
            num_values = count_values(arguments, f"messages[{index}].tool_calls", counted=num_values)
        turns.append(turn)
    return turns, media


def count_values(value: list[Any] | dict[str, Any], param: str, *, counted: int = 0) -> int:
    """Returns `counted` plus the members of all arrays and objects in `value`. Raises a 400 over the limit."""
    containers = [value]
    for container in containers:
        counted += len(container)
        if counted > MAX_TEMPLATE_VALUES:
            raise invalid(param, f"a chat template takes at most {MAX_TEMPLATE_VALUES} JSON values of this kind")
        members = container.values() if isinstance(container, dict) else container
        for member in members:
            if type(member) is dict or type(member) is list:
                containers.append(member)
    return counted


def mark_answer_tags(turns: list[Turn], controls: ControlTokens) -> None:
    """Makes the reasoning and tool-call tags in assistant turns control tokens again, as the model wrote them."""
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    tags = [tag for tag in ANSWER_TAGS if tag in controls.marks] if answers else []
    num_tags = 0
    for turn in answers:
        for tag in tags:
            # Searching for one character is far quicker than counting, and most turns have no tag.
            count = turn["content"].count(tag) if tag[0] in turn["content"] else 0
            if not count:
                continue
            num_tags += count
            if num_tags > MAX_ANSWER_TAGS:
                raise invalid("messages", f"the assistant's turns have more than {MAX_ANSWER_TAGS} tags in all")
            turn["content"] = turn["content"].replace(tag, controls.marks[tag])


def joined_text(parts: Sequence[ContentPart | str], path: str) -> str:
    return "\n".join(_part_text(part, f"{path}[{index}]") for index, part in enumerate(parts))


def read_part(part: ContentPart | str, path: str) -> str | MediaInput:
    return read_medium(part, path) or _part_text(part, path)


def _marked_text(pieces: Sequence[str | MediaInput], media: list[MediaInput]) -> str:
    """Adds the pieces' media to `media`. Two texts get a newline between them, and a medium gets none."""
    joined = []
    for are_texts, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
        if are_texts:
            joined.append("\n".join(cast(Iterable[str], group)))
            continue
        for medium in cast(Iterable[MediaInput], group):
            joined.append(media_mark(medium.kind, len(media)))
            media.append(medium)
    return "".join(joined)


def _to_turn(message: Message, path: str, media: list[MediaInput]) -> Turn:
    content = message.refusal if message.refusal and not message.content else message.content
    if content is None and message.role != "assistant":
        raise invalid(f"{path}.content", f"a {message.role} message needs content")
    reasoning = message.reasoning_content or message.reasoning or message.thoughts
    if isinstance(content, list) and message.role == "assistant":
        pieces, thinking = _pieces_and_thinking(content, f"{path}.content")
        content = _marked_text(pieces, media)
        reasoning = reasoning or thinking
    elif isinstance(content, list):
        pieces = [read_part(part, f"{path}.content[{index}]") for index, part in enumerate(content)]
        content = _marked_text(pieces, media)
    calls = message.tool_calls or []
    if not calls and message.function_call:
        calls = [ToolCall(function=message.function_call)]
    optional = {
        "name": message.name,
        "reasoning_content": reasoning,
        "tool_calls": [_template_call(call) for call in calls],
        "tool_call_id": message.tool_call_id,
    }
    # Templates test whether a key is present, so an empty one is left out.
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": content or "", **present}


def _pieces_and_thinking(parts: Sequence[ContentPart | str], path: str) -> tuple[list[str | MediaInput], str]:
    pieces = []
    thoughts = []
    for index, part in enumerate(parts):
        if isinstance(part, str) or part.type not in _THINKING_PART_TYPES:
            pieces.append(read_part(part, f"{path}[{index}]"))
        elif isinstance(part.thinking, list):
            thoughts += [chunk.text for chunk in part.thinking]
        else:
            # A redacted part has none of these, because only its own provider can read it.
            thoughts.append(part.thinking or part.reasoning or part.text or "")
    return pieces, "\n".join(filter(None, thoughts))


def _part_text(part: ContentPart | str, path: str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in _TEXT_PART_TYPES:
        if part.type in _THINKING_PART_TYPES:
            raise invalid(path, f"only an assistant's message can have a part of type {part.type!r}")
        if not part.type:
            raise invalid(f"{path}.type", "this field is required")
        raise invalid(path, f"a part of type {part.type[:100]!r} is not supported in this place")
    field = "refusal" if part.type == "refusal" else "text"
    text: str | None = getattr(part, field)
    if text is None:
        raise invalid(f"{path}.{field}", "this field is required")
    return text


def _template_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": _template_arguments(call.function.arguments)}
    id_field = {"id": call.id} if call.id else {}
    return {**id_field, "type": "function", "function": function}


def _template_arguments(arguments: object) -> dict[str, Any] | str:
    """Templates expect an object. Whatever else a model wrote stays text, because it must not end the conversation."""
    if isinstance(arguments, dict):
        return arguments
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    if text.strip() in ("", "null"):
        return {}
    parsed = _parse_json(text)
    if isinstance(parsed, str):  # Some clients encode the arguments twice.
        parsed = _parse_json(parsed)
    return parsed if isinstance(parsed, dict) else text


def _parse_json(text: str) -> object:
    """Returns None if the text is not JSON, or is over the limits."""
    encoded = bytearray(text.encode())
    try:
        check_structure(encoded)
        replace_lone_surrogates(encoded)
        return msgspec.json.decode(encoded)
    except (msgspec.DecodeError, ApiError):
        return None

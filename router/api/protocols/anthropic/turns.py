"""Translates Anthropic's system prompt and turns of content blocks into chat messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from pdserve.router.api.errors import invalid, unsupported
from pdserve.router.api.limits import MAX_MESSAGES
from pdserve.router.api.media.parts import MediaInput, translated_content
from pdserve.router.api.parsing.schema import FunctionCall, Message, ToolCall
from pdserve.router.api.protocols.anthropic.schema import CountTokensRequest, InputTurn, ReadableBlock, TurnBlock

T = TypeVar("T")
# Each block comes with its path in the request, for errors.
_Blocks = list[tuple[TurnBlock, str]]

# Claude Code's first system block is meant for Anthropic's billing. It differs between requests, so at the start of a
# prompt it would keep every prefix out of the cache.
_BILLING_PREFIX = "x-anthropic-billing-header:"


def chat_messages(request: CountTokensRequest) -> list[Message]:
    messages = []
    if system := _system_text(request.system):
        messages.append(Message(role="system", content=system))
    # Anthropic takes consecutive turns of one role as one turn.
    for role, turns in groupby(enumerate(request.messages), key=lambda numbered: numbered[1].role):
        blocks = [block for index, turn in turns for block in _blocks_of(turn, f"messages[{index}].content")]
        if role == "assistant":
            messages.append(_assistant_message(blocks))
        elif role == "user":
            messages += _user_messages(blocks)
        else:
            messages.append(Message(role="system", content="\n".join(_text_of(*block) for block in blocks)))
    if len(messages) > MAX_MESSAGES:
        raise invalid("messages", f"a conversation may have {MAX_MESSAGES} turns and tool results in all")
    return messages


def _system_text(system: str | Sequence[ReadableBlock]) -> str:
    if isinstance(system, str):
        return system
    texts = _texts_of(system, "system")
    return "\n".join(text for text in texts if not text.startswith(_BILLING_PREFIX))


def _blocks_of(turn: InputTurn, path: str) -> _Blocks:
    if isinstance(turn.content, str):
        return [(TurnBlock(type="text", text=turn.content), path)]
    return [(block, f"{path}[{index}]") for index, block in enumerate(turn.content)]


def _assistant_message(blocks: _Blocks) -> Message:
    pieces = []
    thoughts = []
    calls = []
    for block, path in blocks:
        match block.type:
            case "thinking":
                thoughts.append(_required(block.thinking, f"{path}.thinking"))
            case "redacted_thinking":
                pass  # Only Anthropic can decrypt it.
            case "tool_use":
                function = FunctionCall(name=_required(block.name, f"{path}.name"), arguments=block.input)
                calls.append(ToolCall(function=function, id=_required(block.id, f"{path}.id")))
            case _:
                pieces.append(_piece_of(block, path))
    return Message(
        role="assistant", content=translated_content(pieces), reasoning_content="\n".join(thoughts), tool_calls=calls
    )


def _user_messages(blocks: _Blocks) -> Iterator[Message]:
    """Yields the tools' results first, because templates expect them right after the calls."""
    results = [_tool_message(block, path) for block, path in blocks if block.type == "tool_result"]
    pieces = [_piece_of(block, path) for block, path in blocks if block.type != "tool_result"]
    yield from results
    if pieces or not results:
        yield Message(role="user", content=translated_content(pieces))


def _tool_message(block: TurnBlock, path: str) -> Message:
    if isinstance(block.content, dict):
        raise invalid(f"{path}.content", "must be a string or a list of blocks")
    if isinstance(block.content, list):
        pieces = [_piece_of(inner, f"{path}.content[{index}]") for index, inner in enumerate(block.content)]
    else:
        pieces = [block.content or ""]
    if block.is_error:  # Templates have no other place for this flag than the text.
        first_text = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
        pieces.insert(0, f"Error: {first_text}")
    call_id = _required(block.tool_use_id, f"{path}.tool_use_id")
    return Message(role="tool", content=translated_content(pieces), tool_call_id=call_id)


def _piece_of(block: ReadableBlock, path: str) -> str | MediaInput:
    if block.type != "image":
        return _text_of(block, path)
    source = block.source if isinstance(block.source, dict) else {}
    if source.get("type") == "base64" and isinstance(source.get("data"), str):
        # The decoder goes by the file itself, so `media_type` makes no difference.
        return MediaInput(kind="image", url=f"data:;base64,{source['data']}", path=path)
    if source.get("type") == "url" and isinstance(source.get("url"), str):
        return MediaInput(kind="image", url=source["url"], path=path)
    raise unsupported(f"{path}.source", "give a source of type 'base64' with its data, or of type 'url' with its url")


def _texts_of(blocks: Sequence[ReadableBlock], path: str) -> list[str]:
    return [_text_of(block, f"{path}[{index}]") for index, block in enumerate(blocks)]


def _text_of(block: ReadableBlock, path: str) -> str:
    if block.type == "text":
        if block.source:
            raise invalid(f"{path}.source", "an image or a document needs a block of its own")
        return _required(block.text, f"{path}.text")
    if block.type == "document":
        return _document_text(block, path)
    raise unsupported(f"{path}.type", f"a block of type {block.type!r} is not supported in this place")


def _document_text(block: ReadableBlock, path: str) -> str:
    source = block.source
    if not isinstance(source, dict) or source.get("type") != "text" or not isinstance(source.get("data"), str):
        raise unsupported(f"{path}.source", "a document must be text only; give a source of type 'text', with its data")
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        raise unsupported(f"{path}.citations")
    return "\n".join(text for text in (block.title, block.context, source["data"]) if text)


def _required(value: T | None, path: str) -> T:
    if value is None:
        raise invalid(path, "this field is required")
    return value

"""Tells a model of its tools when its chat template has no place for them."""

import json
from typing import Any

from router.text.formats.base import ToolFormat

Turn = dict[str, Any]


def with_tools_as_text(turns: list[Turn], tools: list[Turn], written: ToolFormat) -> list[Turn]:
    """Puts the tools in the system turn, and earlier calls and their results in turns of plain text."""
    plain: list[Turn] = []
    for turn, before in zip(turns, [None, *turns], strict=False):
        if turn["role"] in ("tool", "function"):
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            if before and before["role"] == turn["role"]:  # Many templates refuse two user turns in a row.
                plain[-1]["content"] += f"\n{result}"
            else:
                plain.append({"role": "user", "content": result})
        else:
            calls = [_call(written, **call["function"]) for call in turn.get("tool_calls", ())]
            plain.append({"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *calls]))})
    if not tools:
        return plain
    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To call one, write:",
        _call(written, "the function's name", {"an argument's name": "its value"}),
    ]
    if plain[0]["role"] in ("system", "developer"):
        lines.insert(0, plain.pop(0)["content"] + "\n")
    return [{"role": "system", "content": "\n".join(lines)}, *plain]


def _call(written: ToolFormat, name: str, arguments: object) -> str:
    call = json.dumps({"name": name, written.arguments_key: arguments}, ensure_ascii=False)
    return f"{written.opening}\n{call}\n{written.closing}".strip()

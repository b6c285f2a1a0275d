"""Tells a model about its tools and its earlier calls, if its chat template has no place for them."""

import json
from itertools import groupby

from pdserve.router.text.parsers.base import ToolFormat
from pdserve.router.text.parsers.writing import write_calls
from pdserve.router.text.templates.control_tokens import ControlTokens
from pdserve.router.text.templates.traits import Turn


def has_calls(turns: list[Turn]) -> bool:
    return any("tool_calls" in turn or _is_result(turn) for turn in turns)


def _is_result(turn: Turn) -> bool:
    return turn["role"] in ("tool", "function")


class ToolPrompt:
    """Writes in place of the template. So the tags that it writes become control tokens if the tokenizer has them."""

    def __init__(self, tool_format: ToolFormat, controls: ControlTokens) -> None:
        self._format = tool_format
        self._mark = controls.mark
        self._result_opening = controls.mark("<tool_response>")
        self._result_closing = controls.mark("</tool_response>")

    def with_calls_as_text(self, turns: list[Turn]) -> list[Turn]:
        """Puts earlier calls in their turns' content, and their results in user turns."""
        plain: list[Turn] = []
        for are_results, group in groupby(turns, key=_is_result):
            if are_results:
                # Consecutive results share one turn, because many templates refuse two user turns in a row.
                results = [f"{self._result_opening}\n{turn['content']}\n{self._result_closing}" for turn in group]
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += map(self._without_calls, group)
        return plain

    def with_tools_as_text(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        """Describes the tools in the system turn."""
        lines = [
            "You can call these functions:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            "To call one, write:",
            write_calls(self._format, [("the function's name", {"an argument's name": "its value"})], self._mark),
        ]
        if turns[0]["role"] in ("system", "developer"):
            lines.insert(0, turns[0]["content"] + "\n")
            turns = turns[1:]
        return [{"role": "system", "content": "\n".join(lines)}, *turns]

    def _without_calls(self, turn: Turn) -> Turn:
        if "tool_calls" not in turn:
            return turn
        plain = dict(turn)
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in plain.pop("tool_calls")]
        plain["content"] = "\n".join(filter(None, [turn["content"], write_calls(self._format, calls, self._mark)]))
        return plain

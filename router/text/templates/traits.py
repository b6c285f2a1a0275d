"""Finds out what a chat template does with each kind of turn, by rendering small conversations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Turn = dict[str, Any]
# Takes the turns, whether to add the generation prompt, and the tools. Returns None if the template refuses them.
TryRender = Callable[[list[Turn], bool, list[Turn] | None], str | None]

# Each text to look for begins with "probe". Some templates insist on ids of nine characters.
_SYSTEM: Turn = {"role": "system", "content": "probe-rule"}
_LATER_SYSTEM: Turn = {"role": "system", "content": "probe-amendment"}
_USER: Turn = {"role": "user", "content": "probe-question"}
_ANSWER: Turn = {"role": "assistant", "content": "probe-answer", "reasoning_content": "probe-thought"}
_FUNCTION = {"name": "probe_function", "arguments": {"key": "probe-argument"}}
_CALL: Turn = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": _FUNCTION}],
}
_RESULT: Turn = {"role": "tool", "content": "probe-result", "name": "f", "tool_call_id": "123456789"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS: list[Turn] = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    drops_system: bool  # The template leaves out a system turn.
    drops_some_system: bool  # The template keeps only one of several system turns.
    drops_function_role: bool  # The template leaves out a result whose role is `function`.
    # The template leaves out earlier tool calls or their results, in a request with tools or in one without.
    drops_calls_with_tools: bool
    drops_calls_without_tools: bool
    # The text of an assistant's turn after the generation prompt. It is empty if the turn does not begin with that.
    answer_start: str
    samples: tuple[str, ...]  # The conversations that were rendered to find these traits.


def find_traits(try_render: TryRender, *, takes_tools: bool) -> TemplateTraits:
    samples = []

    def drops(turns: list[Turn], *texts: str, tools: list[Turn] | None = None, if_refused: bool = False) -> bool:
        """Returns whether the template leaves any of `texts` out when it renders `turns`."""
        rendered = try_render(turns, True, tools)
        if rendered is None:
            return if_refused
        samples.append(rendered)
        # A template that shows not even the question does not write conversations, so there is nothing to mend.
        return _USER["content"] in rendered and not all(text in rendered for text in texts)

    prompt = try_render([_USER], True, None)
    answered = try_render([_USER, _ANSWER], False, None) or ""
    history = [_USER, _CALL, _RESULT]
    history_texts = ("probe_function", "probe-argument", "probe-result")
    return TemplateTraits(
        drops_system=drops([_SYSTEM, _USER], "probe-rule"),
        drops_some_system=drops([_SYSTEM, _USER, _ANSWER, _LATER_SYSTEM, _USER], "probe-rule", "probe-amendment"),
        drops_function_role=drops([_USER, _CALL, {**_RESULT, "role": "function"}], "probe-result"),
        drops_calls_with_tools=drops(history, *history_texts, tools=_TOOLS),
        # If a template takes no tools, a request with tools writes its calls as text. So one without tools can too.
        drops_calls_without_tools=drops(history, *history_texts, if_refused=not takes_tools),
        answer_start=answered.removeprefix(prompt) if prompt and answered.startswith(prompt) else "",
        samples=tuple(samples),
    )

"""Finds out what a chat template does with each kind of turn, by rendering small conversations."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Turn = dict[str, Any]
# Takes the turns, whether to add the generation prompt, and the tools. Returns None if the template refuses them.
TryRender = Callable[[list[Turn], bool, list[Turn] | None], str | None]

# Each text to look for begins with "probe". Some templates insist on ids of nine characters. The id is also the
# function's name, because Kimi's template shows a name only as a part of the id.
_SYSTEM: Turn = {"role": "system", "content": "probe-rule"}
_LATER_SYSTEM: Turn = {"role": "system", "content": "probe-amendment"}
_USER: Turn = {"role": "user", "content": "probe-question"}
_ANSWER: Turn = {"role": "assistant", "content": "probe-answer", "reasoning_content": "probe-thought"}
_ARGUMENTS = {"key": "probe-argument"}
_RESULT: Turn = {"role": "tool", "content": "probe-result", "name": "f", "tool_call_id": "probefunc"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS: list[Turn] = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    drops_system: bool  # The template leaves out or refuses a system turn.
    drops_some_system: bool  # The template leaves out or refuses a system turn that is not the first turn.
    needs_text_arguments: bool  # The template refuses a call's arguments as an object, and takes them as JSON text.
    needs_object_arguments: bool  # The template leaves out or refuses arguments that are text.
    refuses_parallel_calls: bool  # The template takes a turn with one call, and refuses a turn with two.
    drops_function_role: bool  # The template leaves out a result whose role is `function`.
    # The template leaves out earlier tool calls or their results, in a request with tools or in one without.
    drops_calls_with_tools: bool
    drops_calls_without_tools: bool
    # The text of an assistant's turn after the generation prompt. It is empty if the turn does not begin with that.
    answer_start: str
    samples: tuple[str, ...]  # The conversations that were rendered to find these traits.


def needs_parts(try_render: TryRender) -> bool:
    """Whether the template shows a text only if it is in a list of parts, as PaddleOCR-VL's does."""
    question = _USER["content"]
    if question in (try_render([_USER], True, None) or ""):
        return False
    return question in (try_render([{**_USER, "content": [{"type": "text", "text": question}]}], True, None) or "")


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
    takes_chats = prompt is not None
    drops_system = drops([_SYSTEM, _USER], "probe-rule", if_refused=takes_chats)
    tools = _TOOLS if takes_tools else None
    text_call = _call(json.dumps(_ARGUMENTS))
    drops_text_arguments = drops([_USER, text_call, _RESULT], "probe-argument", tools=tools, if_refused=True)
    refuses_object_arguments = try_render([_USER, _call(_ARGUMENTS), _RESULT], True, tools) is None
    needs_text_arguments = refuses_object_arguments and not drops_text_arguments
    call = text_call if needs_text_arguments else _call(_ARGUMENTS)
    history = [_USER, call, _RESULT]
    parallel_history = [_USER, {**call, "tool_calls": call["tool_calls"] * 2}, _RESULT, _RESULT]
    takes_one_call = try_render(history, True, tools) is not None
    history_texts = ("probefunc", "probe-argument", "probe-result")
    return TemplateTraits(
        drops_system=drops_system,
        drops_some_system=any(
            drops(turns, "probe-rule", "probe-amendment", if_refused=takes_chats)
            for turns in ([_SYSTEM, _USER, _ANSWER, _LATER_SYSTEM, _USER], [_SYSTEM, _LATER_SYSTEM, _USER])
        ),
        needs_text_arguments=needs_text_arguments,
        needs_object_arguments=drops_text_arguments,
        refuses_parallel_calls=takes_one_call and try_render(parallel_history, True, tools) is None,
        drops_function_role=drops([_USER, call, {**_RESULT, "role": "function"}], "probe-result"),
        drops_calls_with_tools=drops(history, *history_texts, tools=_TOOLS),
        # If a template takes no tools, a request with tools writes its calls as text. So one without tools can too.
        drops_calls_without_tools=drops(history, *history_texts, if_refused=not takes_tools),
        answer_start=answered.removeprefix(prompt) if prompt and answered.startswith(prompt) else "",
        samples=tuple(samples),
    )


def _call(arguments: object) -> Turn:
    function = {"name": "probefunc", "arguments": arguments}
    call = {"id": "probefunc", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}

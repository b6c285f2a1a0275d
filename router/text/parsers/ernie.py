"""ERNIE 4.5 Thinking and X1: reasoning up to `</think>`, then text in `<response>` tags, or calls like Hermes's."""

from dataclasses import replace

from pdserve.router.text.parsers import hermes, think

_NAMES = ("ernie45", "ernie-x1", "ernie_x1", "ernie-45-vl-thinking")

TOOLS = replace(
    hermes.TOOLS,
    names=_NAMES,
    fits=lambda template: "<response>" in template and "<tool_call>" in template,
)
REASONING = replace(
    think.REASONING,
    names=_NAMES,
    fits=lambda template: "<response>" in template and "<think>" in template,
    wrapper=("<response>", "</response>"),
)

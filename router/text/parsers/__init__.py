"""The ways in which models write tool calls and reasoning. A format is one file, and an entry here."""

from collections.abc import Sequence
from typing import TypeVar

from pdserve.common.errors import UserError
from pdserve.router.text.parsers import ernie, hermes, llama3, think
from pdserve.router.text.parsers.base import Format

# The first that fits a template is taken.
TOOL_FORMATS = (ernie.TOOLS, hermes.TOOLS, llama3.TOOLS)
REASONING_FORMATS = (ernie.REASONING, think.REASONING)

# The tags that a model writes inside its own turn. None of them begins or ends a turn.
ANSWER_TAGS = frozenset(
    [
        *(marker for tools in TOOL_FORMATS for marker in tools.markers),
        *(marker for reasoning in REASONING_FORMATS for marker in reasoning.markers),
        # These have no parser here, so clients get them as content and send them back.
        *("<tool_response>", "</tool_response>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        *("<|begin_of_box|>", "<|end_of_box|>", "[TOOL_CALLS]", "[THINK]", "[/THINK]"),
        *(f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")),
    ]
)

F = TypeVar("F", bound=Format)


def choose_format(formats: Sequence[F], name: str, template: str, flag: str) -> F | None:
    if name == "none":
        return None
    if name == "auto":
        return next((known for known in formats if known.fits(template)), None)
    for known in formats:
        if name in known.names:
            return known
    names = ", ".join(name for known in formats for name in known.names)
    raise UserError(f"{flag} must be one of auto, none, {names}, not {name!r}")

"""The tool-call parsers and reasoning parsers, with a file for each format in which models write them.

To add a parser, write a file here that declares a `ToolFormat` or a `ReasoningFormat`, as `hermes.py` and `think.py`
do, and add it to `TOOL_FORMATS` or `REASONING_FORMATS`. The names that `--tool-call-parser` and `--reasoning-parser`
accept come from these two lists.
"""

from collections.abc import Sequence
from typing import TypeVar

from pdserve.common.errors import UserError
from pdserve.router.text.parsers import ernie, hermes, llama3, think
from pdserve.router.text.parsers.base import Format

# With "auto", the first format that fits the chat template is chosen.
TOOL_FORMATS = (ernie.TOOLS, hermes.TOOLS, llama3.TOOLS)
REASONING_FORMATS = (ernie.REASONING, think.REASONING)

# No parser reads these tags, so clients get them as content and send them back in a conversation's history.
_UNPARSED_TAGS = (
    "<tool_response>",
    "</tool_response>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<|begin_of_box|>",
    "<|end_of_box|>",
    "[TOOL_CALLS]",
    "[THINK]",
    "[/THINK]",
    "<\uff5ctool▁calls▁begin\uff5c>",
    "<\uff5ctool▁call▁begin\uff5c>",
    "<\uff5ctool▁sep\uff5c>",
    "<\uff5ctool▁call▁end\uff5c>",
    "<\uff5ctool▁calls▁end\uff5c>",
)
# The tags that a model writes inside its own turn. None of them begins or ends a turn.
ANSWER_TAGS = frozenset(_UNPARSED_TAGS).union(
    *(tool_format.markers for tool_format in TOOL_FORMATS),
    *(reasoning_format.markers for reasoning_format in REASONING_FORMATS),
)

F = TypeVar("F", bound=Format)


def choose_format(formats: Sequence[F], name: str, template: str, flag: str) -> F | None:
    """Returns the format that a parser flag names. `template` is the source of the chat template."""
    if name == "none":
        return None
    if name == "auto":
        return next((candidate for candidate in formats if candidate.fits(template)), None)
    for candidate in formats:
        if name in candidate.names:
            return candidate
    names = ", ".join(name for candidate in formats for name in candidate.names)
    raise UserError(f"{flag} must be one of auto, none, {names}, not {name!r}")

"""The tool-call parsers and reasoning parsers, with a file for each format in which models write them.

To add a parser, write a file here that declares a `ToolFormat` or a `ReasoningFormat`, as `hermes.py` and `think.py`
do, and add it to `TOOL_FORMATS` or `REASONING_FORMATS`. The names that `--tool-call-parser` and `--reasoning-parser`
accept come from these two lists.
"""

from collections.abc import Sequence
from typing import TypeVar

from pdserve.common.errors import UserError
from pdserve.router.text.parsers import deepseek, ernie, glm, harmony, hermes, kimi, llama3, mistral, qwen_xml, think
from pdserve.router.text.parsers.base import Format

# With "auto", the first format that fits the chat template is chosen.
TOOL_FORMATS = (
    glm.TOOLS_47,
    glm.TOOLS_45,
    qwen_xml.TOOLS,
    ernie.TOOLS,
    hermes.TOOLS,
    llama3.TOOLS,
    deepseek.TOOLS_V3,
    deepseek.TOOLS_V31,
    kimi.TOOLS,
    mistral.TOOLS,
    mistral.LISTED_TOOLS,
    harmony.TOOLS,
)
REASONING_FORMATS = (harmony.REASONING, ernie.REASONING, think.REASONING, mistral.REASONING)

# No parser reads these tags, so clients get them as content and send them back in a conversation's history.
_UNPARSED_TAGS = ("<tool_response>", "</tool_response>", "<|begin_of_box|>", "<|end_of_box|>")
# The tags that a model writes inside its own turn. None of them begins or ends a turn.
ANSWER_TAGS = frozenset(_UNPARSED_TAGS).union(
    *(tools.markers for tools in TOOL_FORMATS if not tools.tags_delimit_turns),
    *(reasoning.markers for reasoning in REASONING_FORMATS if not reasoning.tags_delimit_turns),
)

F = TypeVar("F", bound=Format)


def choose_format(formats: Sequence[F], name: str, template: str, flag: str) -> F | None:
    """Returns the format that a parser flag names. `template` is the source of the chat template."""
    if name == "none":
        return None
    if name == "auto":
        return next((candidate for candidate in formats if candidate.fits(template)), None)
    if named := [candidate for candidate in formats if name in candidate.names]:
        # One name may stand for several generations of a format.
        return next((candidate for candidate in named if candidate.fits(template)), named[0])
    names = ", ".join(dict.fromkeys(name for candidate in formats for name in candidate.names))
    raise UserError(f"{flag} must be one of auto, none, {names}, not {name!r}")

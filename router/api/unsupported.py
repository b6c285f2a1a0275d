"""Refuses the features of other servers that a route lacks, since ignoring one would give a different answer."""

from collections.abc import Container
from typing import Any

from router.api.errors import invalid

# For each field, the values that ask for nothing, besides null, false and an empty string, list or object.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("best_of", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    **dict.fromkeys(("suffix", "prompt_embeds", "truncate_prompt_tokens", "allowed_token_ids", "use_beam_search"), ()),
    **dict.fromkeys(("structural_tag", "tools", "functions", "documents", "audio", "web_search_options"), ()),
    **dict.fromkeys(("chat_template", "reasoning_max_tokens", "thinking_token_budget"), ()),
}


def refuse_unsupported(fields: dict[str, Any], honoured: Container[str]) -> None:
    for name in sorted(fields.keys() & _NEUTRAL_VALUES.keys()):
        value = fields[name]
        if name in honoured or value is None or value is False or value in ("", [], {}, *_NEUTRAL_VALUES[name]):
            continue
        raise invalid(name, "this route does not support this feature; leave it out", code="unsupported_parameter")

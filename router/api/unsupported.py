"""Refuses the features of other servers that a route lacks, since ignoring one would give a different answer."""

from collections.abc import Container
from typing import Any

from router.api.errors import unsupported

# For each field, the values that ask for nothing, besides null, false and an empty string, list or object.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("best_of", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    **dict.fromkeys(("suffix", "prompt_embeds", "truncate_prompt_tokens", "allowed_token_ids", "use_beam_search"), ()),
    **dict.fromkeys(("structural_tag", "tools", "functions", "documents", "audio", "web_search_options"), ()),
    **dict.fromkeys(("chat_template", "reasoning_max_tokens", "thinking_token_budget", "response_max_tokens"), ()),
    **dict.fromkeys(("prompt_token_ids", "completion_token_ids", "disable_chat_template", "return_prompt_text"), ()),
    **dict.fromkeys(("logprobs", "logprob_token_ids", "temp_scaled_logprobs", "top_p_normalized_logprobs"), ()),
    **dict.fromkeys(("logits_processors", "logits_processors_args", "repetition_detection", "moderation"), ()),
}
UNSUPPORTED_FIELDS = (*_NEUTRAL_VALUES, "metadata")
# FastDeploy once took its extra fields in `metadata`. OpenAI's is for labels, whose values are all strings.
_ONCE_IN_METADATA = (
    *("enable_thinking", "reasoning_max_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "bad_words"),
    *("top_k", "min_p", "repetition_penalty", "include_stop_str_in_output"),
)


def refuse_unsupported(fields: dict[str, Any], honoured: Container[str]) -> None:
    for name in sorted(fields.keys() & _NEUTRAL_VALUES.keys()):
        value = fields[name]
        if name in honoured or value is None or value is False or value in ("", [], {}, *_NEUTRAL_VALUES[name]):
            continue
        raise unsupported(name)
    if isinstance(metadata := fields.get("metadata"), dict):
        for name in _ONCE_IN_METADATA:
            if not isinstance(metadata.get(name), str | None):
                place = "chat_template_kwargs" if name == "enable_thinking" else "the request itself"
                raise unsupported(f"metadata.{name}", f"has no effect here; put it in {place}")

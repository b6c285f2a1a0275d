"""Refuses the features of other servers that we lack, since ignoring one would give a different answer."""

from typing import Any

from router.api.errors import invalid

# For each field, the values that ask for nothing, besides null, false and an empty string, list or object.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("best_of", "repetition_penalty", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens", "top_logprobs"), (0,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    # `logprobs: 0` asks for the chosen token's own.
    **dict.fromkeys(("logprobs", "prompt_logprobs", "echo", "suffix", "prompt_embeds", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("logit_bias", "bad_words", "bad_words_token_ids", "allowed_token_ids", "use_beam_search"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_json_object"), ()),
    **dict.fromkeys(("structured_outputs", "structural_tag", "tools", "functions", "documents", "audio"), ()),
    **dict.fromkeys(("chat_template", "continue_final_message", "include_stop_str_in_output"), ()),
    **dict.fromkeys(("reasoning_max_tokens", "cache_salt"), ()),
}


def refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, neutral in _NEUTRAL_VALUES.items():
        value = fields.get(name)
        if value is None or value is False or value in ("", [], {}) or value in neutral:
            continue
        raise invalid(name, "this server does not support this feature; leave it out", code="unsupported_parameter")

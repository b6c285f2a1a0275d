"""Refuses the features of other servers that a route lacks, since ignoring one would give a different answer."""

from collections.abc import Container, Mapping
from typing import Any

from pdserve.router.api.errors import unsupported

# Maps a field to its neutral values, which ask for nothing. Null and an empty string, list or object are neutral too.
NeutralValues = Mapping[str, tuple[object, ...]]


def _off_by_default(names: str) -> NeutralValues:
    """Declares fields whose neutral value is false. `names` are separated by spaces."""
    return dict.fromkeys(names.split(), (False,))


_OPENAI: NeutralValues = {
    **_off_by_default("suffix tools functions audio web_search_options moderation logprobs"),
    "best_of": (False, 1),
    "top_logprobs": (False, 0),
    "tool_choice": (False, "none", "auto"),
    "function_call": (False, "none", "auto"),
    "modalities": (False, ["text"]),
    "verbosity": ("medium",),
}
_VLLM: NeutralValues = {
    **_off_by_default("prompt_embeds truncate_prompt_tokens documents chat_template previous_input_messages"),
    **_off_by_default(
        "use_beam_search allowed_token_ids structural_tag logits_processors repetition_detection watermarking"
    ),
    **_off_by_default(
        "logprob_token_ids return_prompt_text return_token_offsets return_weight_versions enable_response_messages"
    ),
    **_off_by_default("vllm_xargs kv_transfer_params ec_transfer_params"),
    "length_penalty": (False, 1),
    "thinking_token_budget": (False, -1),
    "include_reasoning": (True,),
}
_FASTDEPLOY: NeutralValues = {
    **_off_by_default(
        "prompt_token_ids completion_token_ids disable_chat_template disaggregate_info logits_processors_args"
    ),
    **_off_by_default("reasoning_max_tokens response_max_tokens thinking_mode"),
    **_off_by_default("temp_scaled_logprobs top_p_normalized_logprobs include_draft_logprobs"),
}
_SGLANG: NeutralValues = {
    **_off_by_default(
        "lora_path input_ids session_params task stop_regex custom_logit_processor custom_params sampling_params"
    ),
    **_off_by_default("return_hidden_states return_routed_experts return_sampling_mask return_meta_info"),
    **_off_by_default("return_input_ids_in_sglext return_output_ids_in_sglext return_flat_raw_output_top_logprobs"),
    "watermark": (False, {"enabled": False}),
    "separate_reasoning": (True,),
}
_LLAMA_CPP: NeutralValues = {
    **_off_by_default(
        "lora samplers grammar_lazy grammar_triggers preserved_tokens post_sampling_probs response_fields"
    ),
    **_off_by_default(
        "image_data multimodal_data system_prompt generation_prompt reasoning_budget_message with_pieces"
    ),
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (False, 1)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
    "parse_special": (True,),
}
_FIELDS: NeutralValues = {**_OPENAI, **_VLLM, **_FASTDEPLOY, **_SGLANG, **_LLAMA_CPP}
# In these fields 0 is a real limit, although Python compares it as equal to false.
_TOKEN_LIMITS = ("reasoning_max_tokens", "thinking_token_budget", "response_max_tokens", "truncate_prompt_tokens")

# The unsupported members of a field's object, or of each object in its list.
_MEMBERS: Mapping[str, NeutralValues] = {
    "messages": _off_by_default("tools audio"),
    "tools": {**_off_by_default("defer_loading async"), "allowed_callers": (["direct"],)},
    "structured_outputs": _off_by_default("structural_tag disable_additional_properties"),
    "stream_options": _off_by_default("include_internal_content"),
    "chat_template_kwargs": _off_by_default("chat_template"),
    "text": {"verbosity": ("medium",)},
    "reasoning": {"context": ("auto",), "mode": ("standard",), "experimental": ()},
}
_FUNCTION_MEMBERS = _off_by_default("defer_loading")

# Older clients of FastDeploy put these fields in `metadata`. OpenAI's `metadata` holds labels, which are all strings.
_FASTDEPLOY_METADATA_FIELDS = (
    "enable_thinking",
    "reasoning_max_tokens",
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
    "bad_words",
    "top_k",
    "min_p",
    "repetition_penalty",
    "include_stop_str_in_output",
    "bad_words_token_ids",
    "response_max_tokens",
    "chat_template_kwargs",
    "guided_json",
    "guided_choice",
)
_NO_PENALTY = {"repeat_penalty": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

UNSUPPORTED_FIELDS = (*_FIELDS, *_MEMBERS, "metadata", "repeat_last_n")


def refuse_unsupported(fields: dict[str, Any], schema_fields: Container[str]) -> None:
    """Raises a 400 if a field asks for a feature that the route's schema does not have."""
    _refuse_members(fields, _FIELDS, prefix="", supported=schema_fields)
    for name in sorted(fields.keys() & _MEMBERS.keys()):
        _refuse_nested(name, fields[name])
    _refuse_penalty_window(fields)
    metadata = fields.get("metadata")
    if isinstance(metadata, dict):
        for name in _FASTDEPLOY_METADATA_FIELDS:
            if not isinstance(metadata.get(name), str | None):
                raise unsupported(f"metadata.{name}", "has no effect here; put it in the request itself")


def _refuse_nested(name: str, value: object) -> None:
    if not isinstance(value, list):
        _refuse_members(value, _MEMBERS[name], prefix=f"{name}.")
        return
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            return  # The schema will refuse this list, and it may be very long.
        _refuse_members(item, _MEMBERS[name], prefix=f"{name}[{index}].")
        if name == "tools":
            _refuse_members(item.get("function"), _FUNCTION_MEMBERS, prefix=f"tools[{index}].function.")


def _refuse_members(members: object, neutral: NeutralValues, *, prefix: str, supported: Container[str] = ()) -> None:
    if not isinstance(members, dict) or members.keys().isdisjoint(neutral.keys()):
        return
    for name in sorted(members.keys() & neutral.keys()):
        if name in supported:
            continue
        value = members[name]
        is_limit_of_zero = name in _TOKEN_LIMITS and value == 0 and value is not False
        if is_limit_of_zero or value not in (None, "", [], {}, *neutral[name]):
            raise unsupported(prefix + name)


def _refuse_penalty_window(fields: dict[str, Any]) -> None:
    """Refuses llama.cpp's `repeat_last_n` only together with a penalty. Its clients also send it without one."""
    if fields.get("repeat_last_n") in (None, -1):
        return
    if any(fields.get(name) not in (None, neutral) for name, neutral in _NO_PENALTY.items()):
        raise unsupported("repeat_last_n", "penalties here look at all earlier tokens; leave it out, or give -1")

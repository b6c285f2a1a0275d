"""Refuses the features of other servers that a route lacks, since ignoring one would give a different answer."""

from collections.abc import Container, Mapping
from typing import Any

from pdserve.router.api.errors import unsupported

# Maps a field to its neutral values, which ask for nothing. Null and an empty string, list or object are neutral too.
NeutralValues = Mapping[str, tuple[object, ...]]
_OFF = (False,)

_FIELDS: NeutralValues = {
    # OpenAI
    "suffix": _OFF,
    "tools": _OFF,
    "functions": _OFF,
    "audio": _OFF,
    "web_search_options": _OFF,
    "moderation": _OFF,
    "logprobs": _OFF,
    "best_of": (False, 1),
    "top_logprobs": (False, 0),
    "tool_choice": (False, "none", "auto"),
    "function_call": (False, "none", "auto"),
    "modalities": (False, ["text"]),
    "verbosity": ("medium",),
    # vLLM
    "prompt_embeds": _OFF,
    "media_io_kwargs": _OFF,
    "truncate_prompt_tokens": _OFF,
    "documents": _OFF,
    "chat_template": _OFF,
    "previous_input_messages": _OFF,
    "use_beam_search": _OFF,
    "allowed_token_ids": _OFF,
    "logits_processors": _OFF,
    "repetition_detection": _OFF,
    "watermarking": _OFF,
    "logprob_token_ids": _OFF,
    "return_prompt_text": _OFF,
    "return_token_offsets": _OFF,
    "return_weight_versions": _OFF,
    "enable_response_messages": _OFF,
    "vllm_xargs": _OFF,
    "kv_transfer_params": _OFF,
    "ec_transfer_params": _OFF,
    "length_penalty": (False, 1),
    "thinking_token_budget": (False, -1),
    "include_reasoning": (True,),
    # FastDeploy
    "prompt_token_ids": _OFF,
    "completion_token_ids": _OFF,
    "disable_chat_template": _OFF,
    "disaggregate_info": _OFF,
    "logits_processors_args": _OFF,
    "reasoning_max_tokens": _OFF,
    "response_max_tokens": _OFF,
    "temp_scaled_logprobs": _OFF,
    "top_p_normalized_logprobs": _OFF,
    "include_draft_logprobs": _OFF,
    # SGLang
    "lora_path": _OFF,
    "input_ids": _OFF,
    "session_params": _OFF,
    "task": _OFF,
    "stop_regex": _OFF,
    "custom_logit_processor": _OFF,
    "custom_params": _OFF,
    "sampling_params": _OFF,
    "return_hidden_states": _OFF,
    "return_routed_experts": _OFF,
    "return_sampling_mask": _OFF,
    "return_meta_info": _OFF,
    "return_input_ids_in_sglext": _OFF,
    "return_output_ids_in_sglext": _OFF,
    "return_flat_raw_output_top_logprobs": _OFF,
    "watermark": (False, {"enabled": False}),
    "separate_reasoning": (True,),
    # llama.cpp
    "lora": _OFF,
    "samplers": _OFF,
    "grammar_lazy": _OFF,
    "grammar_triggers": _OFF,
    "preserved_tokens": _OFF,
    "post_sampling_probs": _OFF,
    "response_fields": _OFF,
    "image_data": _OFF,
    "multimodal_data": _OFF,
    "system_prompt": _OFF,
    "generation_prompt": _OFF,
    "reasoning_budget_message": _OFF,
    "with_pieces": _OFF,
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "typical_p": (False, 1),
    "typ_p": (False, 1),
    "tfs_z": (False, 1),
    "top_n_sigma": (0, -1),
    "t_max_predict_ms": (0, -1),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
    "parse_special": (True,),
}
# In these fields 0 is a real limit, although Python compares it as equal to false.
_TOKEN_LIMITS = ("reasoning_max_tokens", "thinking_token_budget", "response_max_tokens", "truncate_prompt_tokens")

# The unsupported members of a field's object, or of each object in its list.
_MEMBERS: Mapping[str, NeutralValues] = {
    "messages": {"tools": _OFF, "audio": _OFF, "images": _OFF},
    "tools": {"defer_loading": _OFF, "async": _OFF, "allowed_callers": (["direct"],)},
    "structured_outputs": {"disable_additional_properties": _OFF},
    "stream_options": {"include_internal_content": _OFF},
    "chat_template_kwargs": {"chat_template": _OFF},
    "text": {"verbosity": ("medium",)},
    "reasoning": {"context": ("auto",), "mode": ("standard",), "experimental": ()},
}
_FUNCTION_MEMBERS = {"defer_loading": _OFF}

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

"""Refuses the features of other servers that a route lacks, since ignoring one would give a different answer."""

from collections.abc import Container, Mapping
from typing import Any

from pdserve.router.api.errors import unsupported

# For each field, the values that ask for nothing. Null and an empty string, list or object never ask for anything.
NeutralValues = Mapping[str, tuple[object, ...]]


def _off(names: str) -> NeutralValues:
    """Fields that ask for nothing when they are false."""
    return dict.fromkeys(names.split(), (False,))


_OPENAI: NeutralValues = {
    **_off("suffix tools functions audio web_search_options moderation logprobs"),
    "best_of": (False, 1),
    "top_logprobs": (False, 0),
    "tool_choice": (False, "none", "auto"),
    "function_call": (False, "none", "auto"),
    "modalities": (False, ["text"]),
    "verbosity": ("medium",),
}
_VLLM: NeutralValues = {
    **_off("prompt_embeds truncate_prompt_tokens documents chat_template previous_input_messages"),
    **_off("use_beam_search allowed_token_ids structural_tag logits_processors repetition_detection watermarking"),
    **_off("logprob_token_ids return_prompt_text return_token_offsets return_weight_versions enable_response_messages"),
    **_off("vllm_xargs kv_transfer_params ec_transfer_params"),
    "length_penalty": (False, 1),
    "thinking_token_budget": (False, -1),
    "include_reasoning": (True,),
}
_FASTDEPLOY: NeutralValues = {
    **_off("prompt_token_ids completion_token_ids disable_chat_template disaggregate_info logits_processors_args"),
    **_off("reasoning_max_tokens response_max_tokens thinking_mode"),
    **_off("temp_scaled_logprobs top_p_normalized_logprobs include_draft_logprobs"),
}
_SGLANG: NeutralValues = {
    **_off("lora_path input_ids session_params task stop_regex custom_logit_processor custom_params sampling_params"),
    **_off("return_hidden_states return_routed_experts return_sampling_mask return_meta_info"),
    **_off("return_input_ids_in_sglext return_output_ids_in_sglext return_flat_raw_output_top_logprobs"),
    "watermark": (False, {"enabled": False}),
    "separate_reasoning": (True,),
}
_LLAMA_CPP: NeutralValues = {
    **_off("lora samplers grammar_lazy grammar_triggers preserved_tokens post_sampling_probs response_fields"),
    **_off("image_data multimodal_data system_prompt generation_prompt reasoning_budget_message with_pieces"),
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
# For these, 0 is a limit, although Python takes it for false.
_TOKEN_LIMITS = ("reasoning_max_tokens", "thinking_token_budget", "response_max_tokens", "truncate_prompt_tokens")

# The members of a field's object, or of each object in its list.
_MEMBERS: Mapping[str, NeutralValues] = {
    "messages": _off("tools audio"),
    "tools": {**_off("defer_loading async"), "allowed_callers": (["direct"],)},
    "structured_outputs": _off("structural_tag disable_additional_properties"),
    "stream_options": _off("include_internal_content"),
    "chat_template_kwargs": _off("chat_template"),
    "text": {"verbosity": ("medium",)},
    "reasoning": {"context": ("auto",), "mode": ("standard",), "experimental": ()},
}
_FUNCTION_MEMBERS = _off("defer_loading")

# FastDeploy once took its extra fields in `metadata`. OpenAI's is for labels, whose values are all strings.
_ONCE_IN_METADATA = (
    *("enable_thinking", "reasoning_max_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "bad_words"),
    *("top_k", "min_p", "repetition_penalty", "include_stop_str_in_output", "bad_words_token_ids"),
    *("response_max_tokens", "chat_template_kwargs", "guided_json", "guided_choice"),
)
_NO_PENALTY = {"repeat_penalty": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

UNSUPPORTED_FIELDS = (*_FIELDS, *_MEMBERS, "metadata", "repeat_last_n")


def refuse_unsupported(fields: dict[str, Any], honoured: Container[str]) -> None:
    _refuse_members(fields, _FIELDS, "", honoured)
    for name in sorted(fields.keys() & _MEMBERS.keys()):
        value = fields[name]
        if not isinstance(value, list):
            _refuse_members(value, _MEMBERS[name], f"{name}.")
            continue
        for index, item in enumerate(value):
            if not isinstance(item, dict):
                break  # The schema refuses this list, which may be very long.
            _refuse_members(item, _MEMBERS[name], f"{name}[{index}].")
            if name == "tools":
                _refuse_members(item.get("function"), _FUNCTION_MEMBERS, f"tools[{index}].function.")
    _refuse_penalty_window(fields)
    if isinstance(metadata := fields.get("metadata"), dict):
        for name in _ONCE_IN_METADATA:
            if not isinstance(metadata.get(name), str | None):
                raise unsupported(f"metadata.{name}", "has no effect here; put it in the request itself")


def _refuse_members(holder: object, neutral: NeutralValues, prefix: str, honoured: Container[str] = ()) -> None:
    if not isinstance(holder, dict) or holder.keys().isdisjoint(neutral.keys()):
        return
    for name in sorted(holder.keys() & neutral.keys()):
        if name in honoured:
            continue
        value = holder[name]
        is_limit_of_zero = name in _TOKEN_LIMITS and value == 0 and value is not False
        if is_limit_of_zero or value not in (None, "", [], {}, *neutral[name]):
            raise unsupported(prefix + name)


def _refuse_penalty_window(fields: dict[str, Any]) -> None:
    """Clients of llama.cpp send its window even when they ask for no penalty, and then it changes nothing."""
    if fields.get("repeat_last_n") in (None, -1):
        return
    if any(fields.get(name) not in (None, neutral) for name, neutral in _NO_PENALTY.items()):
        raise unsupported("repeat_last_n", "penalties here look at all earlier tokens; leave it out, or give -1")

"""Renames the request fields of other servers to our fields of the same meaning."""

from collections.abc import Container, Iterator
from typing import Any

from pdserve.router.api.errors import invalid, unsupported

_ENABLE_THINKING = "chat_template_kwargs.enable_thinking"
# Maps their name to ours. A dot leads into an object. An alias applies only on the routes that have our field.
_ALIASES = {
    # SGLang
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "return_prompt_token_ids": "return_token_ids",
    "extra_key": "cache_salt",
    "enable_thinking": _ENABLE_THINKING,
    "thinking.type": _ENABLE_THINKING,
    "thinking.clear_thinking": "chat_template_kwargs.clear_thinking",
    "thinking.effort": "reasoning_effort",
    "thinking.budget_tokens": "thinking_token_budget",
    "thinking_budget": "thinking_token_budget",
    "reasoning.enabled": _ENABLE_THINKING,
    "reasoning.effort": "reasoning_effort",
    "reasoning.max_tokens": "thinking_token_budget",
    "reasoning.exclude": "include_reasoning",
    # llama.cpp
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "thinking_budget_tokens": "thinking_token_budget",
    "reasoning_budget_tokens": "thinking_token_budget",
    "add_special": "add_special_tokens",
    # FastDeploy
    "thinking_mode": _ENABLE_THINKING,
    # vLLM also takes this one among the template's variables.
    "chat_template_kwargs.continue_final_message": "continue_final_message",
    # OpenAI's chat and responses each have their own name for these.
    "max_output_tokens": "max_completion_tokens",
    "reasoning_effort": "reasoning.effort",
}
# DeepSeek's and Kimi's clients mark the last message with one of these to have it continued.
_CONTINUE_MARKS = ("prefix", "partial")
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False}
# These are FastDeploy's values, then those of DeepSeek's templates, then those of `thinking.type`.
_THINKING_MODES = {"open": True, "close": False, "true": True, "false": False, "thinking": True, "chat": False}
_THINKING_MODES |= _THINKING_TYPES
_NAMED_SWITCHES = {"thinking.type": _THINKING_TYPES, "thinking_mode": _THINKING_MODES}
# For these aliases, false is the other server's default and asks for nothing.
_OFF_BY_DEFAULT = (
    "no_stop_trim",
    "return_prompt_token_ids",
    "thinking_mode",
    "chat_template_kwargs.continue_final_message",
)
_NO_TOKEN_LIMIT = (-1, -2)  # In llama.cpp, these values of `n_predict` mean that there is no limit.

ALIAS_FIELDS = frozenset(alias.partition(".")[0] for alias in _ALIASES)


def resolve_aliases(fields: dict[str, Any], schema_fields: Container[str]) -> dict[str, str]:
    """Changes `fields` in place. Returns the client's name for each field that an alias has filled."""
    sent_as: dict[str, str] = {}
    for alias, target, value in list(_aliased_values(fields, schema_fields)):
        parent_name, _, name = target.rpartition(".")
        if parent_name and fields.get(parent_name) is None:
            fields[parent_name] = {}
        parent = fields[parent_name] if parent_name else fields
        if not isinstance(parent, dict):
            raise invalid(parent_name, "must be an object")
        if parent.get(name) is None:
            parent[name] = value
            sent_as[target] = alias
        elif parent[name] != value:
            raise invalid(alias, f"means the same as {sent_as.get(target, target)}, which has another value")
    return sent_as


def _aliased_values(fields: dict[str, Any], schema_fields: Container[str]) -> Iterator[tuple[str, str, object]]:
    """Yields each alias that asks for something, with the name of our field and the value that our field takes."""
    if "messages" in schema_fields:
        yield from _continue_marks(fields.get("messages"))
    if ALIAS_FIELDS.isdisjoint(fields):
        return
    if "chat_template_kwargs" in schema_fields:
        yield from _nested_thinking_mode(fields)
    for alias, target in _ALIASES.items():
        has_target = target.partition(".")[0] in schema_fields
        # A completion has no template, so it ignores the template's switches. But it must refuse a reasoning budget.
        is_unsupported_budget = target == "thinking_token_budget" and not has_target and "max_tokens" in schema_fields
        if alias in schema_fields or not (has_target or is_unsupported_budget):
            continue
        value = _value_at(fields, alias)
        if value is None or value == "" or (value is False and alias in _OFF_BY_DEFAULT):
            continue
        if is_unsupported_budget and value != -1:
            raise unsupported(alias)
        if alias == "n_predict" and value in _NO_TOKEN_LIMIT:
            # A chat has no token limit by default, so in a chat this value asks for nothing.
            is_completion = "tools" not in schema_fields
            if is_completion:
                raise unsupported(alias, "a completion needs a limit; give a number of tokens")
            continue
        yield alias, target, _convert_value(alias, target, value)


def _value_at(fields: dict[str, Any], path: str) -> object:
    parent_name, _, name = path.rpartition(".")
    parent = fields.get(parent_name) if parent_name else fields
    if not isinstance(parent, dict | None):
        raise invalid(parent_name, "must be an object")
    return parent.get(name) if parent else None


def _convert_value(alias: str, target: str, value: object) -> object:
    if switch := _NAMED_SWITCHES.get(alias):
        if not isinstance(value, str) or value not in switch:
            raise invalid(alias, f"must be one of {', '.join(switch)}")
        return switch[value]
    is_inverted = alias == "reasoning.exclude"
    # No schema checks a template's variables, and a template would take the string "false" for true.
    is_template_switch = target.startswith("chat_template_kwargs.")
    if (is_inverted or is_template_switch) and not isinstance(value, bool):
        raise invalid(alias, "must be true or false")
    return not value if is_inverted else value


def _nested_thinking_mode(fields: dict[str, Any]) -> Iterator[tuple[str, str, object]]:
    """FastDeploy's docs put the mode among the template's variables, where any other value is the template's affair."""
    options = _value_at(fields, "chat_template_kwargs.options")
    mode = options.get("thinking_mode") if isinstance(options, dict) else None
    if isinstance(mode, str) and mode in _THINKING_MODES:
        yield "chat_template_kwargs.options.thinking_mode", _ENABLE_THINKING, _THINKING_MODES[mode]


def _continue_marks(messages: object) -> Iterator[tuple[str, str, object]]:
    if isinstance(messages, list) and messages and isinstance(messages[-1], dict):
        for mark in _CONTINUE_MARKS:
            if value := messages[-1].get(mark):
                yield f"messages[{len(messages) - 1}].{mark}", "continue_final_message", value

"""A field of another server that would change the answer either works as ours does, or gets a 400."""

import pytest

from tests.router.text.families import family_model

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = {"role": "user", "content": "Hi"}
BODIES = {CHAT: {"messages": [HI]}, COMPLETIONS: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
GBNF = 'root ::= "yes" | "no"'
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
BEGUN = {"role": "assistant", "content": "So"}
FUNCTION = {"name": "f"}


@pytest.fixture
def post(http, served):
    served.model = family_model("qwen")
    return lambda route, fields: http.post(route, json={**BODIES[route], "seed": 1, **fields})


@pytest.fixture
def effect(post, cluster):
    """What the nodes are asked for, and the text that comes back."""

    async def effect(route, fields):
        before = len(cluster.generations)
        response = await post(route, fields)
        assert response.status == 200, await response.text()
        requests = [generation.request for generation in cluster.generations[before:]]
        asked = [(each.prompt, each.max_tokens, each.sampling, each.rules, each.cache_salt) for each in requests]
        return asked, (await response.json()).get("choices")

    return effect


@pytest.mark.parametrize(
    ("route", "theirs", "ours"),
    [
        (CHAT, {"regex": "a+"}, {"guided_regex": "a+"}),
        (CHAT, {"ebnf": GBNF}, {"guided_grammar": GBNF}),
        (COMPLETIONS, {"grammar": GBNF}, {"guided_grammar": GBNF}),
        (COMPLETIONS, {"json_schema": '{"type": "integer"}'}, {"guided_json": {"type": "integer"}}),
        (RESPONSES, {"json_schema": SCHEMA}, {"guided_json": SCHEMA}),
        (CHAT, {"response_format": {"type": "json_object", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        (COMPLETIONS, {"n_predict": 3}, {"max_tokens": 3}),
        (COMPLETIONS, {"max_new_tokens": 3, "user": "x" * 2**17}, {"max_tokens": 3}),  # Large bodies are read apart.
        (CHAT, {"max_output_tokens": 3}, {"max_tokens": 3}),
        (CHAT, {"min_new_tokens": 2}, {"min_tokens": 2}),
        (CHAT, {"n_cmpl": 2}, {"n": 2}),
        (CHAT, {"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2}),
        (COMPLETIONS, {"stop": "l", "no_stop_trim": True}, {"stop": "l", "include_stop_str_in_output": True}),
        (CHAT, {"extra_key": "a"}, {"cache_salt": "a"}),
        (CHAT, {"enable_thinking": False}, NO_THINKING),
        (RESPONSES, {"enable_thinking": False}, NO_THINKING),
        (CHAT, {"thinking_mode": "close"}, NO_THINKING),
        (CHAT, {"chat_template_kwargs": {"options": {"thinking_mode": "close"}}}, NO_THINKING),
        (CHAT, {"thinking": {"type": "disabled"}}, NO_THINKING),
        (CHAT, {"reasoning": {"effort": "none"}}, NO_THINKING),
        (RESPONSES, {"reasoning_effort": "none"}, NO_THINKING),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 5}}, {"reasoning_max_tokens": 5}),
        (RESPONSES, {"thinking_token_budget": 5}, {"reasoning_max_tokens": 5}),
        (
            CHAT,
            {"messages": [HI, {**BEGUN, "prefix": True}]},
            {"messages": [HI, BEGUN], "continue_final_message": True},
        ),
        (CHAT, {"messages": [HI, {"role": "assistant", "refusal": "So"}]}, {"messages": [HI, BEGUN]}),
    ],
)
async def test_another_name_has_the_effect_of_ours(effect, route, theirs, ours):
    assert await effect(route, theirs) == await effect(route, ours) != await effect(route, {})


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"lora_path": "adapter"}, "lora_path"),
        (COMPLETIONS, {"lora": [{"id": 0, "scale": 1}]}, "lora"),
        (CHAT, {"stop_regex": "a+"}, "stop_regex"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"separate_reasoning": False}, "separate_reasoning"),
        (CHAT, {"verbosity": "low"}, "verbosity"),
        (COMPLETIONS, {"response_max_tokens": 0}, "response_max_tokens"),
        (COMPLETIONS, {"prompt_token_ids": [1]}, "prompt_token_ids"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (COMPLETIONS, {"n_predict": -1}, "n_predict"),
        (COMPLETIONS, {"thinking_budget": 5}, "thinking_budget"),
        (CHAT, {"messages": [HI, {**HI, "tools": [{"function": FUNCTION}]}]}, "messages[1].tools"),
        (CHAT, {"tools": [{"function": {**FUNCTION, "defer_loading": True}}]}, "tools[0].function.defer_loading"),
        (RESPONSES, {"text": {"verbosity": "high"}}, "text.verbosity"),
        (RESPONSES, {"reasoning": {"context": "all_turns"}}, "reasoning.context"),
        (RESPONSES, {"include_reasoning": False}, "include_reasoning"),
    ],
)
async def test_a_feature_that_is_missing_is_refused_by_name(post, route, fields, param):
    error = (await (await post(route, fields)).json())["error"]
    assert (error["param"], error["code"]) == (param, "unsupported_parameter")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"repeat_penalty": -1}, "repeat_penalty"),
        ({"n_predict": 3, "max_tokens": 4}, "n_predict"),
        ({"enable_thinking": "false"}, "enable_thinking"),
        ({"enable_thinking": True, **NO_THINKING}, "enable_thinking"),
        ({"enable_thinking": True, "chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"thinking": {"type": []}}, "thinking.type"),
        ({"thinking": "off"}, "thinking"),
        ({"thinking_mode": "open", **NO_THINKING}, "thinking_mode"),
        ({"regex": "a", "ebnf": GBNF}, "ebnf"),
    ],
)
async def test_a_bad_value_is_named_as_the_client_sent_it(post, fields, param):
    response = await post(CHAT, fields)
    assert (response.status, (await response.json())["error"]["param"]) == (400, param)


async def test_other_servers_defaults_change_nothing(effect):
    llama_cpp = {"n_predict": -1, "repeat_penalty": 1.0, "repeat_last_n": 64, "mirostat": 0, "mirostat_tau": 5.0}
    llama_cpp |= {"dry_multiplier": 0.0, "dry_base": 1.75, "top_n_sigma": -1, "grammar": "", "cache_prompt": True}
    sglang = {"no_stop_trim": False, "separate_reasoning": True, "lora_path": None, "return_hidden_states": False}
    assert await effect(CHAT, {**llama_cpp, **sglang, "verbosity": "medium"}) == await effect(CHAT, {})


async def test_detokenize_can_skip_special_tokens(http):
    response = await http.post("/detokenize", json={"tokens": [256, 97], "skip_special_tokens": True})
    assert await response.json() == {"prompt": "a"}

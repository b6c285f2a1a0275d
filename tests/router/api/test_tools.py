"""Tools and reasoning through the official client: what reaches the prompt and the nodes, and what comes back."""

import json

import openai
import pytest

from pdserve.common.sampling import NO_RULES, Reasoning
from tests.router.text.call_formats import PARAMETERS, format_model, rendered_answer
from tests.router.text.families import family_model, tokens_of
from tests.router.text.tiny_tokenizers import EOS

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
ANSWERS = {
    "qwen": f"<think>\nHm.\n</think>\n\n{CALL}\n{CALL}",
    "ernie": f"Hm.\n</think>\n\n{CALL}\n{CALL}\n",
    "llama": '<|python_tag|>{"name": "f", "parameters": {"a": "é"}}; {"name": "f", "parameters": {"a": "é"}}',
    "plain": f"{CALL}\n{CALL}",
}


@pytest.fixture
def chat(client, cluster, served):
    def chat(family, answer="", *, markers="added", messages=HI, stream=False, **fields):
        served.model = family_model(family, markers)
        cluster.scripts, cluster.context_tokens = [[[token] for token in [*tokens_of(served.model, answer), EOS]]], 2000
        return client.chat.completions.create(model="default", messages=messages, stream=stream, extra_body=fields)

    return chat


@pytest.fixture
def prompt(cluster, served):
    return lambda: served.model.tokenizer.decode(cluster.last_request.prompt, skip_special_tokens=False)


@pytest.mark.parametrize("markers", ["added", "special", "text"])
@pytest.mark.parametrize("family", ANSWERS)
async def test_parallel_calls_come_back_in_openais_shape(chat, cluster, family, markers):
    (choice,) = (await chat(family, ANSWERS[family], markers=markers, tools=TOOLS)).choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert [(call.type, call.function.name, call.function.arguments) for call in calls] == [
        ("function", "f", '{"a": "é"}')
    ] * 2
    assert calls[0].id != calls[1].id
    assert choice.message.to_dict().get("reasoning_content") == ("Hm." if family in ("qwen", "ernie") else None)
    assert cluster.last_request.rules is NO_RULES


@pytest.mark.parametrize("name", ["glm45", "qwen_xml", "kimi", "harmony"])
async def test_a_second_turn_calls_in_the_models_own_format(client, cluster, served, prompt, name):
    served.model = format_model(name, special=True)
    answer = rendered_answer(served.model, [("f", {"text": "1", "count": 1})])
    cluster.scripts = [[[*tokens_of(served.model, answer), EOS]]]
    cluster.context_tokens = 2000
    tools = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
    broken = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"text": "brok'}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "x"}
    messages = [*HI, {"role": "assistant", "tool_calls": [broken]}, result]
    response = await client.chat.completions.create(model="default", messages=messages, tools=tools)
    (call,) = response.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("f", '{"text": "1", "count": 1}')
    assert "brok" in prompt()
    assert ("functions.f:0" in prompt()) is (name == "kimi")


async def test_only_a_streamed_calls_first_delta_has_its_id_type_and_name(chat):
    choices = [
        chunk.choices[0].to_dict() async for chunk in await chat("qwen", ANSWERS["qwen"], stream=True, tools=TOOLS)
    ]
    pieces = [piece for choice in choices for piece in choice["delta"].get("tool_calls", ())]
    for index in (0, 1):
        first, *rest = [piece for piece in pieces if piece["index"] == index]
        assert (first["id"][:5], first["type"], first["function"]["name"]) == ("call_", "function", "f")
        assert all(piece.keys() == {"index", "function"} and "name" not in piece["function"] for piece in rest)
        assert len(rest) > 5
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["tool_calls"]
    assert not any("content" in choice["delta"] for choice in choices)


async def test_a_call_that_is_cut_off_finishes_with_length(chat):
    (choice,) = (await chat("qwen", CALL, tools=TOOLS, max_tokens=32)).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"a')


async def test_without_parallel_calls_there_is_one(chat):
    response = await chat("qwen", ANSWERS["qwen"], tools=TOOLS, parallel_tool_calls=False)
    assert len(response.choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("fields", [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
async def test_calls_are_text_unless_tools_may_be_used(chat, fields):
    (choice,) = (await chat("qwen", CALL, **fields)).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (CALL, None, "stop")


async def test_tools_reach_a_template_that_takes_them(chat, prompt):
    await chat("qwen", tools=TOOLS)
    assert prompt() == json.dumps(TOOLS) + "[user]Hi[assistant]"


async def test_a_template_with_no_place_for_tools_gets_them_and_their_results_as_text(chat, prompt):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in "xy"]
    system, assistant = {"role": "system", "content": "Be brief."}, {"role": "assistant", "tool_calls": [call]}
    await chat("plain", messages=[system, *HI, assistant, *results], tools=TOOLS)
    head, _, turns = prompt().partition("[user]Hi")
    assert head.startswith("[system]Be brief.\n") and json.dumps(TOOLS[0]["function"]) in head
    responses = "<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response>"
    assert turns == f"[assistant]{CALL}[user]{responses}[assistant]"


async def test_a_model_of_unknown_format_can_be_made_to_call_but_not_left_to(chat):
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        await chat("unknown", tools=TOOLS)
    response = await chat("unknown", CALL, tools=TOOLS, tool_choice="required")
    assert response.choices[0].message.tool_calls[0].function.name == "f"


async def test_reasoning_is_kept_apart_and_counted(chat):
    response = await chat("qwen", "<think>abc</think>de")
    assert (response.choices[0].message.reasoning_content, response.choices[0].message.content) == ("abc", "de")
    assert (response.usage.completion_tokens, response.usage.completion_tokens_details.reasoning_tokens) == (8, 4)


async def test_reasoning_has_vllms_names_too(chat, cluster):
    response = await chat("qwen", "<think>abc</think>de", thinking_token_budget=5)
    assert (response.choices[0].message.reasoning, cluster.last_request.rules.reasoning.max_tokens) == ("abc", 5)
    chunks = await chat("qwen", "<think>abc</think>de", stream=True, include_reasoning=False, thinking_token_budget=-1)
    assert {name async for chunk in chunks for name in chunk.choices[0].delta.to_dict()} == {"role", "content"}
    assert cluster.last_request.rules is NO_RULES


async def test_a_call_in_openais_older_form_stays_in_the_conversation(chat, prompt):
    called = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"a": "é"}'}}
    await chat("plain", messages=[*HI, called, {"role": "function", "name": "f", "content": "x"}], tools=TOOLS)
    assert f"[assistant]{CALL}[user]<tool_response>" in prompt()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"stop": ["x", "bc"]}, "bc"), ({"stop_token_ids": [ord("b")]}, ord("b")), ({}, None), ({"max_tokens": 2}, None)],
)
async def test_stop_reason_names_the_requests_own_stop(chat, fields, reason):
    assert (await chat("plain", "abcd", **fields)).choices[0].stop_reason == reason
    *earlier, last = [chunk.choices[0].to_dict() async for chunk in await chat("plain", "abcd", stream=True, **fields)]
    assert last["stop_reason"] == reason and not any("stop_reason" in choice for choice in earlier)


async def test_a_reasoning_limit_follows_what_the_prompt_left_open(chat, cluster):
    start, end = (tuple(tokens_of(family_model("qwen"), marker)) for marker in ("<think>", "</think>"))
    await chat("qwen", reasoning_max_tokens=5)
    assert cluster.last_request.rules.reasoning == Reasoning(end, start, 5)
    await chat("ernie", reasoning_max_tokens=0)
    assert cluster.last_request.rules.reasoning == Reasoning(end, (), 0)
    await chat("qwen", guided_regex="a")
    assert cluster.last_request.rules.reasoning == Reasoning(end, start, None)
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        await chat("qwen", reasoning_max_tokens=5, **off)
        assert cluster.last_request.rules is NO_RULES

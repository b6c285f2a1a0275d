"""A conversation reaches the model whole, whatever its template has a place for, and within limits."""

import json

import pytest
from tokenizers import AddedToken

from tests.router.text.tiny_tokenizers import byte_level_tokenizer, load_tiny_model

USER = {"role": "user", "content": "Hi"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
RESULT = {"role": "tool", "content": "21"}


def each_turn(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def only_roles(*roles):
    return each_turn("{% if m.role in " + repr(list(roles)) + " %}[{{ m.role }}]{{ m.content }}{% endif %}")


@pytest.fixture
def chat(http, served, tmp_path):
    async def chat(template, messages, **fields):
        tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
        served.model = load_tiny_model(tmp_path, tokenizer, {"chat_template.jinja": template})
        response = await http.post("/v1/chat/completions", json={"messages": messages, **fields})
        return await response.json()

    return chat


@pytest.fixture
def prompt(chat, served, cluster):
    async def prompt(template, messages):
        assert "error" not in await chat(template, messages)
        return served.model.tokenizer.decode(cluster.last_request.prompt, skip_special_tokens=False)

    return prompt


@pytest.mark.parametrize(
    "template",
    [
        only_roles("system", "user", "assistant"),
        only_roles("system", "user", "assistant", "tool"),
        # This one expects arguments as a string, and fails on an object.
        each_turn(
            "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}"
        ),
    ],
)
async def test_calls_and_results_reach_the_model_without_tools(prompt, template):
    assert await prompt(template, [USER, CALL, RESULT]) == (
        '[user]Hi[assistant]<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
        "[user]<tool_response>\n21\n</tool_response>"
    )


async def test_a_function_message_is_a_tools_where_the_template_knows_only_those(prompt):
    template = each_turn("{% if m.role != 'function' %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls }}{% endif %}")
    assert await prompt(template, [USER, {**RESULT, "role": "function"}]) == "[user]Hi[tool]21"


async def test_no_system_message_is_lost(prompt):
    messages = [{"role": "system", "content": "A"}, USER, {"role": "developer", "content": "B"}]
    last_system = "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}"
    assert await prompt(last_system + only_roles("user"), messages) == "A\n\nB[user]Hi"
    assert await prompt(only_roles("user"), messages) == "[user]A\n\nB\n\nHi"
    assert await prompt(only_roles("system", "user"), messages) == "[system]A[user]Hi[system]B"


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thoughts"])
async def test_reasoning_reaches_a_template_that_calls_it_thoughts(prompt, field):
    messages = [{"role": "assistant", "content": "B", field: "A"}]
    assert await prompt(each_turn("{{ m.thoughts }}{{ m.content }}"), messages) == "AB"


@pytest.mark.parametrize("fields", [{"reasoning_max_tokens": 3}, {"guided_choice": ["yes"]}])
@pytest.mark.parametrize("padding", ["", "\n"])
async def test_nodes_are_told_of_a_newline_before_the_reasoning(chat, served, cluster, padding, fields):
    reasoning = "{% if m.role == 'assistant' %}{{ " + repr(padding + "<think></think>") + " }}{% endif %}"
    template = (
        each_turn("[{{ m.role }}]" + reasoning + "{{ m.content }}") + "{{ '[assistant]' * add_generation_prompt }}"
    )
    await chat(template, [USER], **fields)
    assert cluster.last_request.rules.reasoning.start == (
        *padding.encode(),
        served.model.tokenizer.token_to_id("<think>"),
    )


@pytest.mark.parametrize(
    ("template", "value"),
    [
        (each_turn("{{ m.content + (x or '') }}"), "a" * 2**19),
        ("{% macro all() %}" + each_turn("{{ m.content ~ x }}") + "{% endmacro %}{{ all() | length }}", "a" * 2**19),
        ("{% set n = namespace(text='a') %}" + each_turn("{% set n.text = n.text + n.text %}"), None),
        ("{{ messages | join(x) }}", "a" * 2**19),
        ("{{ x.join(x) }}", "a" * 2**13),
        ("{{ x | replace('a', x) }}", "a" * 2**13),
        ("{{ 'a' * x }}", 2**26),
        ("{{ 'a'.ljust(x) }}", 2**26),
        ("{{ messages | tojson(indent=x) }}", 2**10),
    ],
    ids=range(9),
)
async def test_a_template_cannot_be_made_to_write_without_bound(chat, template, value):
    num_messages = 26 if value is None else 100
    error = (await chat(template, [USER] * num_messages, chat_template_kwargs={"x": value}))["error"]
    assert "it would" in error["message"]


HALF = [0] * 2**15
HALF_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps({"a": HALF})}}]}


@pytest.mark.parametrize(
    ("messages", "fields", "param"),
    [
        ([USER], {"chat_template_kwargs": {"x": "a" * 2**20}}, "chat_template_kwargs"),
        ([USER], {"chat_template_kwargs": {"x": [HALF, HALF]}}, "chat_template_kwargs"),
        ([USER], {"tools": [{"function": {"name": "f", "parameters": {"enum": HALF}}}] * 2}, "tools"),
        ([HALF_CALL, HALF_CALL], {}, "messages[1].tool_calls"),
        ([{"role": "assistant", "content": "<think>" * (2**16 + 1)}], {}, "messages"),
    ],
    ids=range(5),
)
async def test_what_a_template_gets_has_limits(chat, messages, fields, param):
    error = (await chat(only_roles("user"), messages, **fields))["error"]
    assert error["param"] == param
    assert "65536" in error["message"] or "1048576" in error["message"]

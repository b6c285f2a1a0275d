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
    async def prompt(template, messages, **fields):
        assert "error" not in await chat(template, messages, **fields)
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


def refusing(condition):
    return each_turn("{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}[{{ m.role }}]{{ m.content }}")


async def test_no_system_message_is_refused(prompt):
    first = {"role": "system", "content": "A"}
    second = {"role": "developer", "content": "B"}
    only_first = refusing("m.role == 'system' and not loop.first")
    assert await prompt(only_first, [first, second, USER]) == "[system]A\n\nB[user]Hi"
    assert await prompt(only_first, [USER, first]) == "[system]A[user]Hi"
    assert await prompt(refusing("m.role == 'system'"), [first, USER]) == "[user]A\n\nHi"
    knows_developer = refusing("m.role in ('system', 'developer') and not loop.first")
    assert await prompt(knows_developer, [first, second, USER]) == "[system]A\n\nB[user]Hi"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "A", "signature": "s"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "A"}]},
        {"type": "reasoning", "text": "A"},
        {"type": "reasoning", "reasoning": "A"},
    ],
)
async def test_a_thinking_part_is_its_turns_reasoning(chat, prompt, part):
    content = [part, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "B"}]
    template = each_turn("{{ m.reasoning_content }}|{{ m.thinking }}|{{ m.content }}")
    assert await prompt(template, [{"role": "assistant", "content": content}]) == "A|A|B"
    assert "only an assistant" in (await chat(template, [{"role": "user", "content": content}]))["error"]["message"]


def each_call(body):
    return each_turn("{{ m.content }}{% for c in m.tool_calls %} {{ c.function.name }} " + body + "{% endfor %}")


async def test_any_arguments_reach_a_template_in_the_form_that_it_takes(prompt):
    needs_object = each_call("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}")
    needs_text = each_call("{{ '' + c.function.arguments }}")
    for arguments, from_object, from_text in [
        ('{"a": "b', 'invalid_json={"a": "b', '{"a": "b'),
        ("[1]", "invalid_json=[1]", "[1]"),
        ([1], "invalid_json=[1]", "[1]"),
        ("null", "", "{}"),
        (json.dumps('{"a": 1}'), "a=1", '{"a": 1}'),
        (json.dumps({"a": "\ud83d"}), "a=\ufffd", '{"a": "\ufffd"}'),
    ]:
        messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
        assert await prompt(needs_object, messages) == f" f {from_object}"
        assert await prompt(needs_text, messages) == f" f {from_text}"


async def test_parallel_calls_are_split_for_a_template_that_takes_one(prompt):
    template = each_call("{{ c.function.arguments }};{% if not loop.first %}{{ raise_exception('one') }}{% endif %}")
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    messages = [USER, {"role": "assistant", "content": "!", "tool_calls": calls}, *results, USER]
    assert await prompt(template, messages) == "Hi! f {};F g {};GHi"


async def test_a_tool_that_the_template_fails_on_is_shown_in_a_plain_form(prompt):
    template = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for k, v in t.function.parameters.properties.items() %} {{ k + ':' + v.type + v.description }}{% endfor %}"
        "{% endfor %}"
    )
    parameters = {"properties": {"a": "string", "b": {"enum": [1]}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}, {"function": {"name": "g"}}]
    assert await prompt(template, [USER], tools=tools, tool_choice="none") == 'f a:string b:any{"enum": [1]}g'


async def test_half_a_character_becomes_the_replacement_character(prompt):
    content = "a\ud83d \ude00 \ud83d😀 \\ud83d \\\ud83d <thi"
    expected = "[user]a\ufffd \ufffd \ufffd😀 \\ud83d \\\ufffd <thi"
    assert await prompt(only_roles("user"), [{"role": "user", "content": content}]) == expected


@pytest.mark.parametrize(
    ("filters", "expected"), [("", "[user]Hi.[assistant]So \n"), ("| trim", "[user]Hi.[assistant]So")]
)
async def test_a_continued_message_is_trimmed_if_the_template_trims(prompt, filters, expected):
    template = each_turn("[{{ m.role }}]{{ m.content " + filters + " }}.")
    messages = [USER, {"role": "assistant", "content": "So \n"}]
    assert await prompt(template, messages, continue_final_message=True) == expected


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

"""/v1/chat/completions: from messages to a prompt, and the shape of the answer."""

import aiohttp
import pytest

from pdserve.router.api.app import create_app
from tests.router.api.scripted import MAX_MODEL_LEN, serving
from tests.router.text.tiny_tokenizers import BOS, EOS, load_tiny_model

HI = [{"role": "user", "content": "Hi"}]
HI_IDS = [BOS, *b"[user]Hi[assistant]"]
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


def chat(client, messages=HI, stream=False, **fields):
    return client.chat.completions.create(model="acme/tiny", messages=messages, stream=stream, extra_body=fields)


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


async def test_a_chat_has_one_bos_and_token_ids_where_vllm_puts_them(client):
    response = await chat(client, return_token_ids=True)
    (choice,) = response.choices
    assert (response.object, choice.message.role, choice.message.content) == ("chat.completion", "assistant", "Hello")
    assert (response.prompt_token_ids, choice.token_ids) == (HI_IDS, [*b"Hello", EOS])


async def test_the_role_and_the_prompt_ids_come_with_the_first_token(client):
    chunks = [chunk.to_dict() async for chunk in await chat(client, stream=True, return_token_ids=True)]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": "Hel"}, {"content": "lo"}, {"content": ""}]
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [HI_IDS, None, None]
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[*b"Hel"], [*b"lo"], [EOS]]


async def test_the_clients_stream_helper_assembles_the_answer(client):
    async with client.chat.completions.stream(
        model="acme/tiny", messages=HI, stream_options={"include_usage": True}
    ) as stream:
        response = await stream.get_final_completion()
    assert (response.choices[0].message.content, response.usage.completion_tokens) == ("Hello", 6)


@pytest.mark.parametrize(
    ("messages", "prompt"),
    [
        ([{"role": role, "content": PARTS} for role in ("system", "user", "tool")], "[system]a\nb[user]a\nb[tool]a\nb"),
        ([{"role": "assistant", "content": PARTS, "tool_calls": []}], "[assistant]a\nb"),
        ([{"role": "developer", "content": "a"}], "[system]a"),
        (calling('{"x":"<é>"}'), '[assistant]{"name": "f", "arguments": {"x": "<é>"}}'),
        (calling("{broken"), '[assistant]{"name": "f", "arguments": "{broken"}'),
    ],
)
async def test_messages_reach_the_template_in_the_form_it_expects(client, cluster, messages, prompt):
    await chat(client, messages, add_generation_prompt=False)
    assert cluster.last_request.prompt == [BOS, *prompt.encode()]


async def test_template_kwargs_reach_the_template(client, cluster):
    await chat(client, chat_template_kwargs={"extra": "!"})
    assert cluster.last_request.prompt == [*HI_IDS, *b"!"]


async def test_with_no_limit_a_chat_may_run_to_the_end_of_the_context(client, cluster):
    cluster.scripts = [[b"a" * MAX_MODEL_LEN]]
    response = await chat(client)
    assert (response.choices[0].finish_reason, response.usage.total_tokens) == ("length", MAX_MODEL_LEN)


async def test_max_completion_tokens_wins_over_max_tokens(client):
    assert (await chat(client, max_tokens=4, max_completion_tokens=2)).choices[0].message.content == "He"


async def test_a_model_with_no_template_still_completes(cluster, tmp_path):
    async def get_model(name):
        return load_tiny_model(tmp_path, files={"tokenizer_config.json": {"eos_token": "</s>"}})

    async with serving(create_app(cluster, get_model)) as url, aiohttp.ClientSession(url) as http:
        refused = await http.post("/v1/chat/completions", json={"messages": HI})
        assert refused.status == 400
        assert "no chat template" in await refused.text()
        completed = await http.post("/v1/completions", json={"prompt": "Hi"})
        assert (await completed.json())["choices"][0]["text"] == "Hello"


async def test_the_last_message_can_be_continued_and_echoed(client, cluster):
    response = await chat(
        client, [*HI, {"role": "assistant", "content": "Oh. "}], continue_final_message=True, echo=True
    )
    assert cluster.last_request.prompt == [*HI_IDS, *b"Oh. "]
    assert response.choices[0].message.content == "Oh. Hello"

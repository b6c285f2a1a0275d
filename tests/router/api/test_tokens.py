"""/tokenize and /detokenize, and the routes that need no key."""

from importlib.metadata import version

import pytest

from tests.router.api.scripted import MAX_MODEL_LEN
from tests.router.text.families import family_model
from tests.router.text.tiny_tokenizers import BOS, VOCAB_SIZE

HI = [{"role": "user", "content": "Hi"}]


async def post(http, route, **body):
    return await (await http.post(route, json=body)).json()


async def test_text_goes_to_tokens_and_back(http):
    tokenized = await post(http, "/tokenize", prompt="a b", return_token_strs=True)
    stored = ["<s>", "a", "Ġ", "b"]
    assert tokenized == {"count": 4, "max_model_len": MAX_MODEL_LEN, "tokens": [BOS, *b"a b"], "token_strs": stored}
    assert await post(http, "/detokenize", tokens=tokenized["tokens"]) == {"prompt": "<s>a b"}
    assert (await post(http, "/tokenize", prompt="", add_special_tokens=False))["tokens"] == []
    assert (await post(http, "/tokenize", prompt="a" * 5000))["count"] == 5001  # The context is no limit here.


async def test_messages_give_the_tokens_that_a_chat_is_prompted_with(http, cluster):
    cluster.context_tokens = 1000
    fields = {"messages": HI, "tools": [{"function": {"name": "f"}}], "chat_template_kwargs": {"extra": "!"}}
    await post(http, "/v1/chat/completions", **fields)
    assert (await post(http, "/tokenize", **fields))["tokens"] == cluster.last_request.prompt


async def test_reasoning_effort_shapes_the_tokens_as_it_does_a_chats_prompt(http, cluster, served):
    served.model = family_model("qwen")
    await post(http, "/v1/chat/completions", messages=HI, reasoning_effort="none")
    prompt = cluster.last_request.prompt
    assert (await post(http, "/tokenize", messages=HI, reasoning_effort="none"))["tokens"] == prompt
    assert (await post(http, "/tokenize", messages=HI))["tokens"] != prompt


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
    ],
)
async def test_bad_input_is_refused_by_name(http, route, body, param):
    assert (await post(http, route, **body))["error"]["param"] == param


async def test_ping_follows_health_and_version_is_the_packages(http, cluster):
    assert [(await http.request(method, "/ping")).status for method in ("GET", "POST")] == [200, 200]
    cluster.reason = "no node is ready"
    assert (await http.get("/ping")).status == 503
    assert await (await http.get("/version")).json() == {"version": version("pdserve")}

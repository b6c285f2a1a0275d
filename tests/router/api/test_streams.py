"""However a node groups an answer's tokens, the official client joins the chunks to the unstreamed response."""

import random
import re
from itertools import pairwise

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from pdserve.router.api.sending.sse import EventStream
from tests.router.api.scripted import events_of
from tests.router.text.families import MARKERS, family_model, tokens_of
from tests.router.text.tiny_tokenizers import EOS, MARK, STRADDLE

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '{"name": "f", "arguments": {"a": "中 <b> \\" }"}}'
FRAGMENTS = [
    *MARKERS,
    CALL,
    f"<tool_call>\n{CALL}\n</tool_call>",
    "</think>\n\n",
    "ab\0",
    " ",
    "\n",
    "é中🌍",
    "END",
    "EN",
]
ROUNDS = 40


def random_case(chance, model):
    """Returns an answer's tokens, the same in random groups, and fields for the request."""
    tokens = tokens_of(model, chance.choice(["", "<think>", "</think>", CALL]))
    for _ in range(chance.randint(1, 8)):
        raw = chance.random() < 0.15
        tokens += [chance.choice([0xE4, 0xFF, STRADDLE, MARK])] if raw else tokens_of(model, chance.choice(FRAGMENTS))
    tokens.append(EOS)
    cuts = sorted(chance.sample(range(1, len(tokens)), chance.randrange(len(tokens))))
    fields = {
        "stop": chance.sample(["END", "b ", "中🌍", "never"], chance.randint(0, 2)),
        "include_stop_str_in_output": chance.random() < 0.3,
        "skip_special_tokens": chance.random() < 0.7,
        "max_tokens": chance.choice([400, 400, chance.randint(2, 60)]),
        "min_tokens": chance.randint(0, 2),
        "return_token_ids": chance.random() < 0.3,  # Without these and logprobs, chunks take a shorter way.
        "stream_options": {"include_usage": True},
    }
    return tokens, [tokens[start:end] for start, end in pairwise([0, *cuts, len(tokens)])], fields


def essence(response):
    choice = response.choices[0]
    message = choice.message
    calls = [(call.type, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning, scores = message.to_dict().get("reasoning_content"), choice.logprobs and choice.logprobs.content
    return message.role, message.content or "", reasoning, calls, choice.finish_reason, scores, response.usage


@pytest.mark.parametrize(
    ("family", "markers"), [("qwen", "added"), ("ernie", "special"), ("llama", "special"), ("plain", "text")]
)
async def test_chat_chunks_join_to_the_whole(client, cluster, served, family, markers):
    served.model, cluster.context_tokens = family_model(family, markers), 2000
    chance, endings = random.Random(family), set()
    for _ in range(ROUNDS):
        tokens, groups, fields = random_case(chance, served.model)
        fields |= {"tools": TOOLS, **chance.choice([{}, {"logprobs": True, "top_logprobs": 1}])}
        asked = {"model": "default", "messages": [{"role": "user", "content": "Hi"}], "extra_body": fields}
        cluster.scripts = [[tokens]]
        whole = await client.chat.completions.create(**asked)
        cluster.scripts, state = [groups], ChatCompletionStreamState()
        async for chunk in await client.chat.completions.create(**asked, stream=True):
            state.handle_chunk(chunk)
        assert essence(state.current_completion_snapshot) == essence(whole), (groups, fields)
        endings.add(whole.choices[0].finish_reason)
    assert endings == {"stop", "length", "tool_calls"}


async def test_completion_chunks_join_to_the_whole(http, cluster, tiny_model):
    chance = random.Random(0)
    for _ in range(3 * ROUNDS):
        tokens, groups, fields = random_case(chance, tiny_model)
        fields |= {"prompt": "é<mark>", "echo": chance.random() < 0.5, "logprobs": chance.choice([None, None, 0, 2])}
        cluster.scripts = [[tokens]]
        whole = await (await http.post("/v1/completions", json=fields)).json()
        cluster.scripts = [groups]
        *chunks, last = events_of(await (await http.post("/v1/completions", json={**fields, "stream": True})).text())
        joined, *rest = [chunk["choices"][0] for chunk in chunks]
        for choice in rest:
            assert joined["finish_reason"] is None
            joined |= {key: choice[key] for key in choice.keys() & {"finish_reason", "stop_reason"}}
            for key in joined.keys() & {"text", "token_ids"}:
                joined[key] += choice[key]
            for key in joined["logprobs"] or ():
                joined["logprobs"][key] += choice["logprobs"][key]
        assert ([joined], last["usage"]) == (whole["choices"], whole["usage"]), (groups, fields)


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(
    ("route", "family"), [("completions", "plain"), ("chat/completions", "plain"), ("chat/completions", "qwen")]
)
async def test_plain_text_in_a_ready_made_frame_has_the_bytes_of_a_full_chunk(
    http, cluster, served, monkeypatch, route, family, n
):
    served.model = family_model(family)
    texts = ["a", '"\\\n', "\0", "é中"]
    cluster.scripts = [[*(text.encode() for text in texts), [EOS]]]
    framed_texts = []
    write_text = EventStream.write_text

    def recording(events, frame, text):
        framed_texts.append(text)
        return write_text(events, frame, text)

    monkeypatch.setattr(EventStream, "write_text", recording)

    async def events(**fields):
        body = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "n": n, "stream": True, **fields}
        response = await http.post(f"/v1/{route}", json={**body, "stream_options": {"include_usage": True}})
        comparable = re.sub(
            rb'"id":"[^"]*"|"created":\d+|,"(prompt_)?token_ids":\[[\d,]*\]', b"", await response.read()
        )
        return sorted(comparable.split(b"\n\n"))

    full = await events(return_token_ids=True)  # Chunks with token ids cannot share a frame.
    assert not framed_texts
    assert await events() == full
    assert sorted(framed_texts) == sorted(texts[1:] * n)

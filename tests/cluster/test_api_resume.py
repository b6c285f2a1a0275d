"""What OpenAI's client is streamed stays the same when the decode node dies in mid-stream."""

import asyncio
import json
import os
import signal

import openai
import pytest

from tests.engine.test_in_process_rules import KINDS
from tests.support.backends import CPU
from tests.support.cluster import TINY_FLAGS, up
from tests.support.judge import Judge, ScoredAnswer
from tests.support.rules import write_byte_model

pytestmark = pytest.mark.slow

# The model's tokens are bytes, so each answer has over 150.
SCHEMA = {
    "type": "object",
    "properties": {"words": {"type": "string", "pattern": "^([a-z]{4} ){30}$"}, "sure": {"type": "boolean"}},
    "required": ["words", "sure"],
    "additionalProperties": False,
}
FORMAT = {"name": "answer", "schema": SCHEMA}
QUESTION = "Which words come to mind, and are you sure of them?"
CHOICES = {"call": 1, "scored": 1, "several": 3, "response": 1}


async def read_all(url, on_chunk):
    """Streams one request of each kind side by side, and returns the final results."""
    shared = {"model": "default", "temperature": 1, "extra_body": {"seed": 7, "frequency_penalty": 0.01}}

    async def chat(name, **fields):
        messages, usage = [{"role": "user", "content": QUESTION}], {"include_usage": True}
        async with client.chat.completions.stream(
            messages=messages, stream_options=usage, **shared, **fields
        ) as stream:
            async for event in stream:
                for choice in event.chunk.choices if event.type == "chunk" else ():
                    on_chunk(name, choice.index)
            return await stream.get_final_completion()

    async def response():
        text = {"format": {"type": "json_schema", **FORMAT}}
        async with client.responses.stream(input=QUESTION, text=text, **shared) as stream:
            pieces = []
            async for event in stream:
                if event.type == "response.output_text.delta":
                    pieces.append(event.delta)
                    on_chunk("response", 0)
            final = await stream.get_final_response()
        assert "".join(pieces) == final.output_text == (await client.responses.retrieve(final.id)).output_text
        return final

    tools = [{"type": "function", "function": {"name": "note", "parameters": SCHEMA, "strict": True}}]
    form = {"type": "json_schema", "json_schema": FORMAT}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        return await asyncio.gather(
            chat("call", tools=tools, tool_choice="required"),
            chat("scored", response_format=form, logprobs=True, top_logprobs=2),
            chat("several", response_format=form, n=CHOICES["several"]),
            response(),
        )


def texts_and_counts(call, scored, several, response):
    (called,) = call.choices[0].message.tool_calls
    assert (called.function.name, call.choices[0].finish_reason) == ("note", "tool_calls")
    texts = [choice.message.content for choice in (*scored.choices, *several.choices)]
    counts = [each.usage.total_tokens for each in (call, scored, several, response)]
    return [called.function.arguments, *texts, response.output_text], counts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, model):
    flags = [f"--model={model}", *TINY_FLAGS, "--reasoning-parser=none", "--remote-prefill-min-tokens=0"]
    with up(tmp_path_factory.mktemp("resume"), *flags, sabotage="slow") as endpoint:
        yield endpoint
        assert "Traceback" not in endpoint.process.log


def test_the_fields_of_a_request_reach_the_engine_as_its_rules(cluster, model, prompt):
    answers = [ScoredAnswer(cluster.url, prompt(20), 70, kind, seed) for seed, kind in enumerate(KINDS)]
    judge = Judge(model, CPU)
    for answer in answers:
        judge.check(answer)


def test_calls_schemas_logprobs_choices_and_responses_outlast_the_decode_node(cluster):
    calm = asyncio.run(read_all(cluster.url, lambda *_: None))
    decoder, begun = cluster.node("decode"), set()
    assert decoder["kv_bytes_received"] > 0

    def kill_once_all_have_begun(*choice):
        if choice not in begun:
            begun.add(choice)
            if len(begun) == sum(CHOICES.values()):
                os.kill(decoder["pid"], signal.SIGKILL)

    disturbed = asyncio.run(read_all(cluster.url, kill_once_all_have_begun))
    assert cluster.count("resumed") == sum(CHOICES.values())
    cluster.settled()

    texts, counts = texts_and_counts(*disturbed)
    assert (texts, counts) == texts_and_counts(*calm)
    assert all(len(json.loads(text)["words"]) == 150 for text in texts) and len(set(texts[2:5])) == 3
    before, after = (results[1].choices[0].logprobs.content for results in (calm, disturbed))
    assert "".join(entry.token for entry in after) == texts[1] + "<|end|>"
    assert [entry.logprob for entry in after] == pytest.approx([entry.logprob for entry in before], abs=1e-3)

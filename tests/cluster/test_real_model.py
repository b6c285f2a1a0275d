"""OpenAI's client and LangChain, as they are, against the real SmolLM2 on a prefill and a decode node.

Its greedy tokens are also held to those of transformers in FP32.
"""

import json
import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from pdserve.common.hub.download import find_model
from tests.reference.checkpoints import SMOLLM2
from tests.reference.prompts import LENGTHS, NEW_TOKENS, make_prompts
from tests.support.cluster import pdctl, up

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

EXPECTED = json.loads((Path(__file__).parents[1] / "reference" / "smollm2_greedy.json").read_text())["answers"]
BLOCK_BYTES = 3 * 30 * 2 * 16 * 64 * 4
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris, in celsius?"}]
GREEDY = {"model": SMOLLM2, "temperature": 0, "max_tokens": 80}


class Capital(BaseModel):
    city: str = Field(max_length=12)
    continent: Literal["Europe", "Asia"]


class Weather(BaseModel):
    """Looks up the weather."""

    city: str = Field(max_length=12)
    unit: Literal["celsius", "fahrenheit"]


@tool(args_schema=Weather)
def weather(city, unit):
    """Looks up the weather."""
    return f"It is 21 degrees {unit} in {city}."


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    flags = ["--backend=paddle", "--device=cpu", "--remote-prefill-min-tokens=0"]
    with up(tmp_path_factory.mktemp("clients"), *flags, timeout_s=600) as endpoint:
        yield endpoint
        assert endpoint.node("decode")["kv_bytes_received"] > 0
        assert "Traceback" not in endpoint.process.log


@pytest.fixture(scope="module")
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def langchain(cluster, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    return ChatOpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0, **GREEDY)


def test_parse_and_the_stream_helper_give_the_same_object(client):
    asked = {**GREEDY, "messages": QUESTION, "response_format": Capital}
    parsed = client.chat.completions.parse(**asked).choices[0].message.parsed
    with client.chat.completions.stream(**asked) as stream:
        (done,) = [event for event in stream if event.type == "content.done"]
    assert done.parsed == parsed == Capital(city="Paris", continent="Europe")


def test_a_required_call_is_parsed_whole_and_streamed(client):
    tools = [openai.pydantic_function_tool(Weather)]
    asked = {**GREEDY, "messages": WEATHER, "tools": tools, "tool_choice": "required"}
    (choice,) = client.chat.completions.parse(**asked).choices
    with client.chat.completions.stream(**asked) as stream:
        events = [event for event in stream if event.type.startswith("tool_calls.function.arguments")]
    assert choice.finish_reason == "tool_calls"
    assert events[-1].parsed_arguments == choice.message.tool_calls[0].function.parsed_arguments
    assert isinstance(events[-1].parsed_arguments, Weather) and len(events) > 3


def test_reasoning_ends_at_its_limit_and_the_grammar_follows(tmp_path):
    # SmolLM2 was not trained to reason, so simulated nodes do as well here, with a template that opens the reasoning.
    extra = {"reasoning_max_tokens": 5, "guided_regex": r"\d{3}"}
    with (
        up(tmp_path, "--backend=sim", "--chat-template={{ messages[0].content }}<think>\n") as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client,
    ):
        response = client.chat.completions.create(**GREEDY, messages=QUESTION, extra_body=extra)
        assert client.models.retrieve(SMOLLM2).simulated
    message = response.choices[0].message
    assert message.reasoning_content and "think>" not in message.reasoning_content
    assert re.fullmatch("[0-9]{3}", message.content)
    assert response.usage.completion_tokens_details.reasoning_tokens == 5 + 3  # "</think>" is three tokens here.


def test_an_answer_scores_the_same_when_it_is_echoed_as_a_prompt(client):
    asked = {"model": SMOLLM2, "temperature": 0, "logprobs": 2, "echo": True}
    (written,) = client.completions.create(**asked, prompt="The capital of France is", max_tokens=4).choices
    (scored,) = client.completions.create(**asked, prompt=written.text, max_tokens=0).choices
    assert written.text.startswith("The capital of France is Paris")
    assert (scored.logprobs.tokens, scored.logprobs.text_offset[:3]) == (written.logprobs.tokens, [0, 3, 11])
    assert scored.logprobs.token_logprobs == pytest.approx(written.logprobs.token_logprobs, abs=1e-3)
    assert scored.logprobs.token_logprobs[0] is None


def test_bans_and_biases_change_the_text_but_not_the_models_scores(client):
    def ask(**extra):
        asked = {**GREEDY, "max_tokens": 10, "logprobs": True, "top_logprobs": 2}
        return client.chat.completions.create(**asked, messages=QUESTION, extra_body=extra).choices[0]

    plain, ended = ask(), ask(logit_bias={"2": 100}, min_tokens=2)
    assert "Paris" in plain.message.content and "Paris" not in ask(bad_words=["Paris"]).message.content
    assert [entry.token for entry in ended.logprobs.content][2:] == ["<|im_end|>"]
    assert ended.logprobs.content[2].logprob < math.log(0.01)


def test_the_model_is_listed_as_real_with_its_source(client):
    assert [(model.root, model.simulated) for model in client.models.list()] == [(SMOLLM2, False)]


def test_a_tiny_temperature_gives_the_greedy_text(client):
    def text(temperature):
        asked = {"model": SMOLLM2, "prompt": "One, two, three,", "max_tokens": 4, "seed": 1}
        return client.completions.create(**asked, temperature=temperature).choices[0].text

    assert text(0.0001) == text(0) != ""


def test_cached_tokens_are_reported_and_a_salt_keeps_them_private(client):
    def cached(salt):
        asked = {"model": SMOLLM2, "prompt": list(range(1000, 1040)), "max_tokens": 1}
        return client.completions.create(**asked, extra_body={"cache_salt": salt}).usage.prompt_tokens_details

    assert [cached(salt).cached_tokens for salt in "aab"] == [0, 32, 0]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(langchain, method):
    assert isinstance(langchain.with_structured_output(Capital, method=method).invoke(QUESTION), Capital)


def test_langchain_streams_a_call_and_answers_from_its_result(langchain):
    messages = [HumanMessage(WEATHER[0]["content"])]
    first, *chunks = langchain.bind_tools([weather], tool_choice="weather").stream(messages)
    called = sum(chunks, first)
    (call,) = called.tool_calls
    answer = langchain.bind_tools([weather], max_tokens=24).invoke([*messages, called, weather.invoke(call)])
    assert Weather(**call["args"])
    assert answer.content or answer.tool_calls
    assert answer.usage_metadata["output_tokens"] > 0


@pytest.mark.parametrize("at_once", [1, 16])
def test_greedy_tokens_are_those_of_transformers(cluster, client, at_once):
    prompts = make_prompts(Tokenizer.from_file(str(find_model(SMOLLM2, weights=False).folder / "tokenizer.json")))
    assert [len(prompt) for prompt in prompts] == LENGTHS

    def complete(prompt):
        # The salt has each case compute and move everything again.
        extra = {"ignore_eos": True, "return_token_ids": True, "cache_salt": str(at_once)}
        arguments = {"model": SMOLLM2, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
        return client.completions.create(**arguments, extra_body=extra).choices[0].token_ids

    def counters():
        cluster.settled()
        nodes = json.loads(pdctl("status", "--json", f"--url={cluster.url}").stdout)["nodes"]
        assert [node["role"] for node in nodes] == ["prefill", "decode"]
        return [node[name] for node in nodes for name in ("prompt_tokens_computed", "kv_bytes_received")]

    before = counters()
    with ThreadPoolExecutor(at_once) as pool:
        assert list(pool.map(complete, prompts)) == EXPECTED
    moved = sum(-(-(length - 1) // 16) for length in LENGTHS) * BLOCK_BYTES
    assert [now - then for now, then in zip(counters(), before, strict=True)] == [sum(LENGTHS) - 16, 0, 16, moved]


def test_a_streamed_chat_is_the_unstreamed_one(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    arguments = {"model": SMOLLM2, "messages": messages, "temperature": 0, "max_tokens": 24}
    whole = client.chat.completions.create(**arguments)
    chunks = list(client.chat.completions.create(**arguments, stream=True))
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content


def test_the_printed_curl_line_works(cluster):
    line = re.search(r"curl .*", cluster.process.log)[0]
    answer = json.loads(subprocess.run(f"{line} -s --noproxy '*'", shell=True, capture_output=True, check=True).stdout)
    assert "blue" in answer["choices"][0]["message"]["content"]
    assert answer["usage"]["prompt_tokens"] > 16

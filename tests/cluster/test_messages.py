"""Anthropic's client, as it is, against a prefill and a decode node."""

import json
import os
import signal

import anthropic
import pytest

from tests.support.client import wait_until
from tests.support.cluster import TINY_FLAGS, up
from tests.support.rules import write_byte_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

KEY = "sk-messages"


def object_of(name, field):
    return {"type": "object", "properties": {name: field}, "required": [name], "additionalProperties": False}


def connect(cluster):
    return anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0)


def test_smollm2_calls_a_tool_and_answers_from_its_result(tmp_path):
    flags = ["--backend=paddle", "--device=cpu", "--remote-prefill-min-tokens=0"]
    weather = {"name": "weather", "input_schema": object_of("city", {"type": "string", "maxLength": 12})}
    shared = {"model": "default", "tools": [weather], "extra_body": {"temperature": 0}}
    turns = [{"role": "user", "content": "What is the weather in Paris?"}]
    with up(tmp_path, *flags, timeout_s=600) as cluster, connect(cluster) as client:
        forced = {"type": "tool", "name": "weather"}
        # This cap is more than the model's context.
        with client.messages.stream(**shared, messages=turns, tool_choice=forced, max_tokens=32_000) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is 21 degrees in Paris."}
        turns += [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
            {"role": "assistant", "content": "The temperature in Paris is"},
        ]
        second = client.messages.create(**shared, messages=turns, stop_sequences=[" degrees"], max_tokens=20)
        assert second.content[0].text == " 21"
        assert (second.stop_reason, second.stop_sequence) == ("stop_sequence", " degrees")

        counted = client.messages.count_tokens(**shared, messages=turns).input_tokens
        assert 0 < second.usage.cache_read_input_tokens == counted - second.usage.input_tokens
        assert cluster.node("decode")["kv_bytes_received"] > 0
        assert "Traceback" not in cluster.process.log


def test_a_stream_outlasts_its_decode_node_behind_workers_and_a_key(tmp_path_factory):
    model = write_byte_model(tmp_path_factory.mktemp("bytes"))
    flags = [f"--model={model}", *TINY_FLAGS, "--remote-prefill-min-tokens=0", "--workers=2", f"--api-key={KEY}"]
    schema = object_of("words", {"type": "string", "pattern": "^([a-z]{4} ){30}$"})
    request = {
        "model": "default",
        "max_tokens": 1000,
        "messages": [{"role": "user", "content": "Which words come to mind, and are you sure of them?"}],
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
        "extra_body": {"seed": 7},
    }
    with up(tmp_path_factory.mktemp("resume"), *flags, sabotage="slow") as cluster, connect(cluster) as client:
        calm = client.messages.create(**request)
        decode_pid = cluster.node("decode")["pid"]
        with client.messages.stream(**request) as stream:
            next(stream.text_stream)
            os.kill(decode_pid, signal.SIGKILL)
            disturbed = stream.get_final_message()
        wait_until(lambda: cluster.count("resumed") == 1, what="the resumed stream to be counted")
    assert (disturbed.content[0].text, disturbed.stop_reason) == (calm.content[0].text, "end_turn")
    assert len(json.loads(disturbed.content[0].text)["words"]) == 150

import socket
import time

import pytest

from pdserve.bench.load import client
from pdserve.bench.load.client import drive
from pdserve.bench.load.requests import Request, synthetic
from pdserve.bench.load.target import Target
from pdserve.common.errors import UserError


def requests(count):
    return synthetic(count, 8, 3, vocab_size=100, seed=0)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
async def test_token_ids_go_to_the_first_model_greedily(server, suffix):
    [outcome] = await drive(Target(server.url + suffix), [Request(0, [5, 6], 4)])
    assert server.bodies == [
        {
            "model": "first",
            "prompt": [5, 6],
            "max_tokens": 4,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]
    assert (outcome.error, outcome.input_tokens, outcome.output_tokens, len(outcome.chunks_s)) == (None, 2, 4, 4)


async def test_the_client_sets_no_connection_limit_of_its_own(server):
    server.gather = 150
    outcomes = await drive(Target(server.url, timeout_s=20), requests(150))
    assert [outcome.error for outcome in outcomes] == [None] * 150


async def test_max_concurrency_bounds_the_requests_in_flight(server):
    server.gather = 3
    outcomes = await drive(Target(server.url), requests(12), max_concurrency=3)
    assert (server.most_in_flight, len(outcomes)) == (3, 12)


async def test_a_request_waits_for_its_time_but_not_for_earlier_answers(server):
    server.gather = 2
    first, second = await drive(Target(server.url, timeout_s=20), [Request(0, [1], 1), Request(0.1, [1], 1)])
    assert 0.09 < second.sent_s < first.ended_s


async def test_a_busy_generator_is_recorded_as_late(server):
    load = [Request(0, [1] * 99, 1), Request(0.01, [1], 1)]
    target = Target(server.url, model="second")
    _, second = await drive(target, load, on_outcome=lambda outcome: time.sleep(0.1))
    assert second.late_s > 0.05


async def test_waiting_for_a_slot_is_not_lateness(server):
    server.faults = {2: "stall"}
    load = [Request(0, [1], 2), Request(0, [1], 1)]
    first, second = await drive(Target(server.url, timeout_s=0.1), load, max_concurrency=1)
    assert first.error == "the server was silent for 0.1 s"
    assert second.sent_s - second.late_s >= first.ended_s


async def test_a_load_larger_than_the_encoding_budget_is_sent_whole(server, monkeypatch):
    monkeypatch.setattr(client, "ENCODE_AHEAD_BYTES", 300)
    load = synthetic(10, 8, 1, vocab_size=100, seed=0, rate=50)
    await drive(Target(server.url), load, max_concurrency=1)
    assert [body["prompt"] for body in server.bodies] == [request.prompt for request in load]


async def test_each_failure_has_its_cause_and_harms_no_other_request(server):
    server.faults = {2: "refuse", 3: "error", 4: "unfinished", 5: "drop", 6: "unstreamed"}
    outcomes = await drive(Target(server.url), [Request(0, [1], count) for count in range(1, 7)])
    assert [outcome.error for outcome in outcomes] == [
        None,
        "HTTP 503: [/bold] no [2Jroom",
        "error event: node lost",
        "the stream ended with no finish_reason",
        "the connection broke in mid-stream",
        "the answer is not a stream: whole",
    ]


async def test_a_request_beyond_the_length_of_its_model_fails_unsent(server):
    fits, too_long = await drive(Target(server.url, "second"), [Request(0, [1] * 48, 2), Request(0, [1] * 48, 3)])
    assert (fits.error, len(server.bodies)) == (None, 1)
    assert "max_model_len of 50" in too_long.error


async def test_a_server_with_no_model_list_needs_the_model_named(server):
    server.models = []
    with pytest.raises(UserError, match="give --model"):
        await drive(Target(server.url), requests(1))
    [outcome] = await drive(Target(server.url, "mine"), requests(1))
    assert outcome.error is None


async def test_the_api_key_goes_with_every_request(server):
    server.api_key = "right"
    with pytest.raises(UserError, match="wrong key; check --api-key"):
        await drive(Target(server.url, api_key="wrong"), requests(1))
    [outcome] = await drive(Target(server.url, api_key="right"), requests(1))
    assert outcome.error is None


async def test_a_server_that_is_down_is_one_error():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot reach"):
            await drive(Target(f"http://127.0.0.1:{not_listening.getsockname()[1]}"), requests(3))


async def test_a_url_needs_its_scheme_and_has_no_query(server):
    with pytest.raises(UserError, match="no query or fragment"):
        await drive(Target(server.url + "?key=1"), requests(1))
    with pytest.raises(UserError, match="must look like http://HOST:PORT"):
        await drive(Target(server.url.removeprefix("http://")), requests(1))

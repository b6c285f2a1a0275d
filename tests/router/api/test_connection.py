"""Failures, disconnects and slow clients. The `cluster` fixture checks that every generation ends up closed."""

import asyncio
import json
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import openai
import pytest

from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.api.sending.pacing import Pacing
from pdserve.router.streams.generation import GenerationError, OverloadedError, RulesError, UnavailableError
from tests.router.api.scripted import events_of, soon
from tests.router.text.tiny_tokenizers import EOS

# The client marks the completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@asynccontextmanager
async def abandoned_request(url, body, missing_bytes=0):
    """Sends a request, reads nothing, and closes the connection on leaving."""
    _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data) + missing_bytes}\r\n\r\n"
    writer.write(head.encode() + data)
    try:
        yield
    finally:
        writer.close()
        await writer.wait_closed()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_closes_every_generation(url, cluster, caplog, stream):
    cluster.scripts = [[b"a"], []]
    async with abandoned_request(url, {"prompt": ["a", "b"], "stream": stream}):
        await soon(cluster.started)
        assert not any(generation.closed.is_set() for generation in cluster.generations)
    for generation in cluster.generations:
        await soon(generation.closed)
    assert not caplog.records


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_ends_the_wait_for_a_node(url, cluster, stream):
    cluster.has_node = False
    async with abandoned_request(url, {"prompt": "a", "stream": stream}):
        await soon(cluster.waiting)
    await soon(cluster.stopped_waiting)
    assert not cluster.generations


async def test_a_disconnect_inside_the_body_starts_and_logs_nothing(url, http, cluster, caplog):
    async with abandoned_request(url, {"prompt": "a"}, missing_bytes=5):
        await http.get("/health")
    assert (await http.get("/health")).status == 200
    assert not cluster.generations
    assert not caplog.records


async def test_a_stop_string_closes_its_generation_while_the_others_go_on(client, cluster):
    cluster.scripts = [[b"a."], []]
    call = asyncio.create_task(client.completions.create(model="default", prompt=["a", "b"], stop="."))
    await soon(cluster.started)
    await soon(cluster.generations[0].closed)
    cluster.generations[1].steps.put_nowait(b"b.")
    assert [choice.text for choice in (await call).choices] == ["a", "b"]


@pytest.mark.parametrize("stream", [False, True])
async def test_overload_is_a_429_with_retry_after(client, cluster, stream):
    cluster.refusal = OverloadedError()
    with pytest.raises(openai.RateLimitError) as raised:
        await client.completions.create(model="default", prompt="a", stream=stream)
    assert raised.value.response.headers["retry-after"] == "1"


FAILURES = [
    (UnavailableError("no node came"), 503, "no node came"),
    (GenerationError("it crashed a node"), 500, "it crashed a node"),
    (RulesError("no token is left"), 400, "no token is left"),
    (KeyError("private"), 500, "internal error; the router's log has the cause"),
]


@pytest.mark.parametrize(("failure", "status", "message"), FAILURES)
async def test_a_failure_without_streaming_sets_the_status(http, cluster, failure, status, message):
    cluster.scripts = [[], [b"a", failure]]
    response = await http.post("/v1/completions", json={"prompt": ["a", "b"]})
    assert (response.status, (await response.json())["error"]["message"]) == (status, message)


@pytest.mark.parametrize(("failure", "status", "message"), FAILURES)
async def test_a_failure_in_a_stream_is_an_error_event(client, cluster, failure, status, message):
    cluster.scripts = [[], [b"a", failure]]
    chunks = await client.completions.create(model="default", prompt=["a", "b"], stream=True)
    assert (await anext(chunks)).choices[0].text == "a"
    with pytest.raises(openai.APIError, match=message):
        await anext(chunks)


@pytest.mark.parametrize("pacing", [Pacing(keep_alive_s=0.01)])
async def test_a_long_wait_is_filled_with_comments(http, cluster):
    cluster.scripts = [[]]
    response = await http.post("/v1/completions", json={"prompt": "a", "stream": True})
    for _ in range(2):
        assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
    cluster.generations[0].steps.put_nowait([*b"a", EOS])
    assert [event["choices"][0]["text"] for event in events_of((await response.content.read()).decode())] == ["a"]


async def test_nothing_is_read_while_a_write_is_blocked(cluster, get_model):
    incoming, blocked = asyncio.Queue(), asyncio.Event()
    incoming.put_nowait({"type": "http.request", "body": b'{"prompt": "a", "stream": true}'})

    async def send(message):
        if message["type"] == "http.response.body":
            blocked.set()
            await asyncio.Future()

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
    call = asyncio.create_task(create_app(cluster, get_model)(scope, incoming.get, send))
    await soon(blocked)
    for _ in range(20):
        await asyncio.sleep(0)
    assert cluster.generations[0].tokens_read == len(b"Hel")
    incoming.put_nowait({"type": "http.disconnect"})
    await call


@pytest.mark.parametrize("ending", [[EOS], GenerationError("lost"), "disconnect"])
@pytest.mark.parametrize("stream", [False, True])
async def test_tokens_are_charged_however_a_request_ends(cluster, get_model, stream, ending, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("version: 1\nkeys: [{key: sk-a, tokens_per_minute: 1000}]")
    accounts = LocalAccounts(keys_file=str(keys))
    accounts.charge = lambda digest, tokens, on_debt: charges.append(tokens)
    cluster.scripts = [[b"abc"] if ending == "disconnect" else [b"abc", ending]]
    incoming, charges = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps({"prompt": "a", "stream": stream}).encode()})

    async def send(message):
        pass

    headers = [(b"authorization", b"Bearer sk-a")]
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": headers, "query_string": b""}
    call = asyncio.create_task(create_app(cluster, get_model, accounts=accounts)(scope, incoming.get, send))
    await soon(cluster.started)
    if ending == "disconnect":
        while not cluster.generations[0].tokens_read:
            await asyncio.sleep(0)
        incoming.put_nowait({"type": "http.disconnect"})
    await call
    assert charges == [2, 4 if ending == [EOS] else 3]

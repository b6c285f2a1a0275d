"""What a client can make a router hold, with a key or without, through the router's own listener."""

import asyncio
import contextlib
import json
import ssl
from types import SimpleNamespace

import pytest
import uvloop
from fastapi import Body

from pdserve.common.settings import RouterSettings
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards import memory as memory_module
from pdserve.router.api.guards.memory import MemoryReservation, RequestMemory
from pdserve.router.api.parsing import body as body_module
from pdserve.router.http.limits import HttpLimits
from pdserve.router.http.listener import HttpListener
from tests.router.accounts.test_limits import Clock
from tests.router.api.scripted import ScriptedCluster, soon
from tests.router.text.tiny_tokenizers import EOS, load_tiny_model
from tests.support.certificates import make_certificates

HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def max_unadmitted_bytes():
    return HttpLimits().max_unadmitted_bytes


@pytest.fixture
def bytes_per_other_request():
    return 0


@pytest.fixture
def request_memory_mib():
    return 4


@pytest.fixture
async def server(model, tmp_path, max_unadmitted_bytes, bytes_per_other_request, request_memory_mib):
    (keys := tmp_path / "keys.yaml").write_text("version: 1\nkeys: [{key: sk-a}, {key: sk-b}]")
    cluster = ScriptedCluster([[b"a", [EOS]]])

    async def get_model(name):
        return model

    accounts = LocalAccounts(keys_file=str(keys))
    app = create_app(cluster, get_model, accounts=accounts, request_memory_mib=request_memory_mib)

    @app.post("/admin/role")
    async def role(node: str = Body(embed=True)):
        return node

    clock = Clock()
    limits = HttpLimits(
        clock=clock,
        sweep_interval_s=0.01,
        max_unadmitted_bytes=max_unadmitted_bytes,
        bytes_per_other_request=bytes_per_other_request,
    )
    listener = HttpListener(RouterSettings(port=0), limits=limits)
    stop = asyncio.Event()
    writers = []
    serving = asyncio.create_task(listener.serve(app, stop, 0, lambda: None))

    async def send(data):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(listener.url.rpartition(":")[2]))
        writers.append(writer)
        writer.write(data)
        return SimpleNamespace(reader=reader, writer=writer)

    async def let_pass(seconds):
        """Moves the server's clock. A round trip first makes sure that the server has read what was sent so far."""
        await answer(await send(HEALTH + b"\r\n"))
        clock.now += seconds

    yield SimpleNamespace(send=send, cluster=cluster, let_pass=let_pass)
    for writer in writers:
        writer.close()
    stop.set()
    await serving


def post(body, key="sk-a", missing_bytes=0, path="/v1/completions"):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-type: application/json\r\n"
    head += f"content-length: {len(data) + missing_bytes}\r\n\r\n"
    return head.encode() + data


async def answer(connection):
    """Its status and its body."""
    async with asyncio.timeout(20):
        head = (await connection.reader.readuntil(b"\r\n\r\n")).decode()
        length = int(head.partition("content-length: ")[2].split()[0])
        return int(head.split()[1]), json.loads(await connection.reader.readexactly(length))


async def closes(connection):
    async with asyncio.timeout(20):
        with contextlib.suppress(ConnectionResetError):
            return await connection.reader.read() == b""
        return True


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (HEALTH + b"cookie: " + b"a" * 40_000, "over the limit of 32768 bytes"),
        (b"GET /" + b"a" * 40_000, "over the limit of 32768 bytes"),
        (HEALTH + b"a: b\r\n" * 300, "more than 256 headers"),
        (b"POST /admin/role HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\na: " + b"a" * 70_000, "over the limit"),
    ],
    ids=["a header", "the path", "many headers", "a trailer"],
)
async def test_a_head_past_its_limits_is_refused_before_it_ends(server, head, cause):
    connection = await server.send(head)
    status, body = await answer(connection)
    assert status == 431 and cause in body["error"]["message"] and await closes(connection)


async def test_the_limit_is_for_each_request_of_a_connection(server):
    connection = await server.send(b"")
    for _ in range(3):
        connection.writer.write(HEALTH + b"cookie: " + b"a" * 30_000 + b"\r\n\r\n")
        assert (await answer(connection))[0] == 200


async def test_a_route_that_reads_its_body_before_any_token_takes_only_a_small_one(server):
    assert await answer(await server.send(post({"node": "a"}, path="/admin/role"))) == (200, "a")
    assert (await answer(await server.send(post({"node": "a" * 70_000}, path="/admin/role"))))[0] == 413


@pytest.mark.parametrize("sent", [b"", HEALTH, b"\r\n", post({"prompt": "a"}, missing_bytes=1)])
async def test_a_request_that_stops_half_way_is_closed(server, sent):
    connection = await server.send(sent)
    await server.let_pass(21)
    if sent:
        assert (await answer(connection))[0] == 408
    assert await closes(connection)


async def test_a_request_that_trickles_is_closed_although_it_is_never_silent_for_long(server):
    connection = await server.send(HEALTH + b"a: ")
    await server.let_pass(15)
    connection.writer.write(b"a")
    await server.let_pass(15)
    assert (await answer(connection))[0] == 408


async def test_a_long_wait_for_the_answer_is_no_timeout(server):
    server.cluster.scripts = [[]]
    connection = await server.send(post({"prompt": "a"}))
    await soon(server.cluster.started)
    connection.writer.write(b"\r\n")
    unfinished = await server.send(HEALTH)
    await server.let_pass(3600)
    assert (await answer(unfinished))[0] == 408
    server.cluster.generations[0].steps.put_nowait([EOS])
    assert (await answer(connection))[0] == 200


async def test_pipelined_requests_do_not_queue(server):
    connection = await server.send(post({"prompt": "a"}) * 500)
    assert (await answer(connection))[0] == 200 and await closes(connection)
    assert len(server.cluster.generations) == 1


@pytest.mark.parametrize("max_unadmitted_bytes", [100_000])
async def test_strangers_push_out_the_oldest_stranger_and_never_a_request_with_a_key(server):
    server.cluster.scripts = [[]]
    admitted = await server.send(post({"prompt": "a"}))
    await soon(server.cluster.started)
    strangers = [await server.send(HEALTH + b"a: " + b"a" * 30_000) for _ in range(8)]
    assert await closes(strangers[0])
    assert (await answer(await server.send(HEALTH + b"\r\n")))[0] == 200
    server.cluster.generations[0].steps.put_nowait([EOS])
    assert (await answer(admitted))[0] == 200


@pytest.mark.parametrize(("max_unadmitted_bytes", "bytes_per_other_request"), [(100_000, 60_000)])
async def test_a_request_that_a_worker_relays_is_charged_for_that_until_it_is_answered(server):
    answered = await server.send(HEALTH + b"\r\n")
    await answer(answered)
    unfinished = post({}, missing_bytes=10, path="/admin/role")
    oldest = await server.send(unfinished)
    await server.send(unfinished)
    assert await closes(oldest)


async def test_bodies_in_flight_fill_only_their_own_keys_share_and_give_it_back(server):
    half_sent = post({"prompt": "a", "padding": "a" * 2**20}, missing_bytes=1)
    connections = [await server.send(half_sent) for _ in range(5)]
    answers = [asyncio.create_task(answer(connection)) for connection in connections]
    status, body = await next(asyncio.as_completed(answers))
    assert status == 429 and "--request-memory-mib" in body["error"]["message"]
    assert (await answer(await server.send(post({"prompt": "a"}, key="sk-b"))))[0] == 200
    for waiting, connection in zip(answers, connections, strict=True):
        waiting.cancel()
        connection.writer.close()
    async with asyncio.timeout(20):
        while (await answer(await server.send(post({"prompt": "a", "padding": "a" * 2**20}))))[0] != 200:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("max_unadmitted_bytes", [100_000])
async def test_a_burst_of_uploads_and_strangers_drops_no_connection_that_has_shown_a_key(server):
    idle = await server.send(post({"prompt": "a"}, key="sk-b"))
    assert (await answer(idle))[0] == 200
    uploads = [await server.send(b"") for _ in range(8)]
    for upload in uploads:
        upload.writer.write(post({"prompt": "a", "padding": "a" * 60_000}))
    assert [(await answer(upload))[0] for upload in uploads] == [200] * 8
    strangers = [await server.send(HEALTH + b"a: " + b"a" * 30_000) for _ in range(8)]
    assert await closes(strangers[0])
    idle.writer.write(post({"prompt": "a"}, key="sk-b"))
    assert (await answer(idle))[0] == 200


async def test_requests_that_send_no_body_count_against_their_keys_memory_too(server):
    head = post({}, missing_bytes=9).replace(b"\r\n", b"\r\ncookie: " + b"a" * 30_000 + b"\r\n", 1)
    answers = [asyncio.create_task(answer(await server.send(head))) for _ in range(80)]
    assert (await next(asyncio.as_completed(answers)))[0] == 429
    for waiting in answers:
        waiting.cancel()


async def test_an_answer_counts_against_its_keys_memory(server):
    status, body = await answer(
        await server.send(post({"prompt": "a" * 500_000, "return_token_strs": True}, path="/tokenize"))
    )
    assert (status, body["error"]["code"]) == (429, "overloaded")


def test_other_keys_arrivals_do_not_end_a_running_answer():
    memory = RequestMemory(1000)
    running = MemoryReservation(memory, tenant=1)
    running.reserve(400)
    MemoryReservation(memory, tenant=2).reserve(450)
    with pytest.raises(ApiError):
        MemoryReservation(memory, tenant=1).reserve(100)
    running.reserve(100, is_running=True)
    with pytest.raises(ApiError):
        running.reserve(100, is_running=True)


@pytest.mark.parametrize("request_memory_mib", [64])
async def test_a_long_answer_to_http_1_0_has_its_length(server):
    request = post({"prompt": "a" * 500, "n": 3, "prompt_logprobs": 20})
    status, body = await answer(await server.send(request.replace(b"HTTP/1.1", b"HTTP/1.0")))
    assert (status, body["choices"][0]["text"]) == (200, "a")
    assert len(json.dumps(body, separators=(",", ":"))) > 2**20  # With HTTP/1.1, this would come in chunks.


def test_tls_serves_and_handshakes_that_never_come_are_bounded(tmp_path):
    files = make_certificates(tmp_path)
    trusting = ssl.create_default_context(cafile=files.ca_file)

    async def run():
        listener = HttpListener(
            RouterSettings(port=0, ssl_certfile=str(files.cert_file), ssl_keyfile=str(files.key_file)),
            limits=HttpLimits(max_unadmitted_bytes=200_000),
        )
        address, stop = ("127.0.0.1", int(listener.url.rpartition(":")[2])), asyncio.Event()
        serving = asyncio.create_task(listener.serve(create_app(ScriptedCluster([]), None), stop, 0, lambda: None))
        silent = [await asyncio.open_connection(*address) for _ in range(8)]
        assert await closes(SimpleNamespace(reader=silent[0][0]))
        for _ in range(20):
            reader, writer = await asyncio.open_connection(*address, ssl=trusting)
            writer.write(HEALTH + b"\r\n")
            assert await answer(SimpleNamespace(reader=reader)) == (200, {"status": "ok"})
            writer.close()
        for _, writer in silent:
            writer.close()
        stop.set()
        await serving

    uvloop.run(run())  # The router's own loop, whose TLS is not asyncio's.


def upload(size_bytes):
    """A request with an image, which this model refuses once it has read the body."""
    image = {"type": "image_url", "image_url": "data:image/png;base64," + "A" * size_bytes}
    return post({"messages": [{"role": "user", "content": [image]}]}, path="/v1/chat/completions")


async def test_a_body_that_waits_for_memory_is_not_taken_for_a_slow_client(server, monkeypatch):
    monkeypatch.setattr(body_module, "_STALL_S", 1000)
    stalled = await server.send(upload(1_200_000)[:20_000])
    await server.let_pass(0)
    waiting = await server.send(upload(1_200_000))
    for _ in range(3):  # The router reads until its buffer is full.
        await server.let_pass(0)
    await server.let_pass(1000)
    assert (await answer(stalled))[0] == 408
    status, reply = await answer(waiting)
    assert status == 400 and "text only" in reply["error"]["message"]


async def test_a_stalled_upload_gives_up_its_room_and_may_go_on(server, monkeypatch):
    monkeypatch.setattr(body_module, "_STALL_S", 0.01)
    request = upload(1_200_000)
    stalled = await server.send(request[:20_000])
    await server.let_pass(0)
    assert (await answer(await server.send(request)))[0] == 400
    stalled.writer.write(request[20_000:])
    assert "text only" in (await answer(stalled))[1]["error"]["message"]


@pytest.mark.parametrize("further_bytes", [0, 70_000], ids=["being read", "paused"])
async def test_a_client_that_leaves_the_queue_for_memory_frees_its_place(server, monkeypatch, further_bytes):
    monkeypatch.setattr(body_module, "_STALL_S", 1000)
    monkeypatch.setattr(memory_module, "_MAX_BLOCKING_S", 1000)
    start = upload(1_200_000)[:20_000]
    for _ in range(2):  # The first takes the room, and the second waits.
        leaving = await server.send(start)
        await server.let_pass(0)
    leaving.writer.write(b"A" * further_bytes)
    small = await server.send(upload(10_000))
    await server.let_pass(0)
    leaving.writer.close()
    assert (await answer(small))[0] == 400


async def test_waiting_uploads_neither_block_smaller_ones_for_long_nor_wait_for_each_other(monkeypatch):
    monkeypatch.setattr(memory_module, "_MAX_BLOCKING_S", 0.01)
    memory = RequestMemory(100 * 2**20)
    first, second, small = (MemoryReservation(memory, tenant=1) for _ in range(3))
    first.reserve_media(10 * 2**20)
    second.reserve_media(10 * 2**20)
    async with asyncio.timeout(10):
        first_waits = asyncio.create_task(first.wait_for_media(40 * 2**20, is_guess=False))
        await asyncio.create_task(small.wait_for_media(2**20, is_guess=False))
        small.release()
        assert not first_waits.done()
        await second.wait_for_media(40 * 2**20, is_guess=False)
        assert not first_waits.done()
        second.release()
        await first_waits

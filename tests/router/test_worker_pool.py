"""What a worker and the first process do for each other, over the real socket."""

import asyncio
import contextlib
import logging
import os
import tempfile
from pathlib import Path

import grpc
import pytest

from pdserve.common.errors import UserError
from pdserve.common.settings import ClusterSettings, ModelSettings, RouterSettings
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.accounts.keys import digest_of
from pdserve.router.config import RouterConfig
from pdserve.router.http.listener import HttpListener
from pdserve.router.observability.live.latency import Latencies
from pdserve.router.workers import private_socket, worker_pb2, worker_pb2_grpc
from pdserve.router.workers.accounts import AccountsService, RemoteAccounts
from pdserve.router.workers.relay import RelayApp, RelayService
from pdserve.router.workers.supervisor import SupervisorClient, SupervisorService
from pdserve.router.workers.worker_pool import WorkerPool, WorkerTimings

SCOPE = {
    "type": "http",
    "asgi": {"version": "3.0", "spec_version": "2.3"},
    "http_version": "1.1",
    "method": "POST",
    "scheme": "http",
    "root_path": "",
    "path": "/é",
    "raw_path": b"/%C3%A9",
    "query_string": b"a=1",
    "headers": [(b"name", b"\xff"), (b"name", b"again")],
}
START = {"type": "http.response.start", "status": 200, "headers": [(b"a", b"b")]}


def body(kind, data, more):
    return {"type": kind, "body": data, "more_body": more}


@contextlib.asynccontextmanager
async def serving(add_to_server, service):
    server, socket_fd = private_socket.listen()
    add_to_server(service, server)
    await server.start()
    try:
        async with private_socket.connect(socket_fd) as channel, asyncio.timeout(60):
            channel.server = server
            yield channel
    finally:
        await server.stop(None)
        os.close(socket_fd)


def relaying(app):
    return serving(worker_pb2_grpc.add_HttpServicer_to_server, RelayService(app))


class Client:
    """The HTTP server's side of ASGI, in a worker."""

    def __init__(self, *pieces):
        self.incoming = asyncio.Queue()
        self.sent = []
        for index, piece in enumerate(pieces, start=1):
            self.incoming.put_nowait(body("http.request", piece, more=index < len(pieces)))

    def leave(self):
        self.incoming.put_nowait({"type": "http.disconnect"})

    async def send(self, message):
        self.sent.append(message)
        if message.get("more_body") is False:
            self.leave()

    async def ask(self, channel):
        await RelayApp(channel)(SCOPE, self.incoming.get, self.send)


async def test_the_socket_has_no_name_that_another_process_could_connect_to(tmp_path, monkeypatch):
    folder = tmp_path / ("long" * 40)
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    async with serving(worker_pb2_grpc.add_AccountsServicer_to_server, AccountsService(LocalAccounts())) as channel:
        assert not list(folder.iterdir())
        assert await RemoteAccounts(channel, needs_key=False).load("", "absent") is None
    folder.rmdir()
    with pytest.raises(UserError, match="set TMPDIR"):
        private_socket.listen()


async def test_a_worker_has_the_first_process_s_accounts(tmp_path):
    (tmp_path / "keys.yaml").write_text("version: 1\nkeys: [{key: k, name: é, tokens_per_minute: 60}]")
    held = LocalAccounts(keys_file=str(tmp_path / "keys.yaml"))
    digest = digest_of(b"k")
    async with serving(worker_pb2_grpc.add_AccountsServicer_to_server, AccountsService(held)) as channel:
        remote = RemoteAccounts(channel, needs_key=True)
        assert await remote.admit("unknown", True) is None
        assert await remote.admit(digest, False) == await held.admit(digest, False)
        assert (await remote.admit(digest, True)).standings["tokens"].limit == 60

        debts_s = []
        remote.charge(digest, 6000, debts_s.append)
        await remote.flush()
        assert debts_s == [pytest.approx(6000, abs=60)]

        # One batch holds all of these. A request that is cancelled meanwhile leaves the others their own verdicts.
        asking = [asyncio.create_task(remote.admit(key, True)) for key in (digest, "unknown", digest)]
        await asyncio.sleep(0)
        asking[0].cancel()
        assert await asking[1] is None and not (await asking[2]).admitted

        for value in (b"small", os.urandom(5 << 20)):  # gRPC's usual limit is 4 MiB.
            await remote.save(digest, "id", value)
            assert await remote.load(digest, "id") == await held.load(digest, "id") == value
        assert [await remote.delete(digest, "id") for _ in range(2)] == [True, False]
        assert await remote.load(digest, "id") is None

        await channel.server.stop(None)
        with pytest.raises(grpc.RpcError):
            await remote.admit(digest, True)


async def test_a_relayed_request_and_its_response_arrive_as_they_were_sent():
    async def echo(scope, receive, send):
        assert scope == SCOPE
        await send(START)
        for _ in range(2):
            message = await receive()
            await send(body("http.response.body", message["body"], message["more_body"]))

    client = Client(b"one", b"two")
    async with relaying(echo) as channel:
        await client.ask(channel)
    assert client.sent == [START, body("http.response.body", b"one", True), body("http.response.body", b"two", False)]


async def test_a_response_that_does_not_wait_for_the_request_s_body_is_whole():
    async def refuse(scope, receive, send):
        await send(START)
        await send(body("http.response.body", b"no", False))

    clients = [Client(*[bytes(1000)] * 20) for _ in range(30)]
    async with relaying(refuse) as channel:
        await asyncio.gather(*(client.ask(channel) for client in clients))
    assert [client.sent[-1]["body"] for client in clients] == [b"no"] * 30


async def test_a_head_that_is_a_whole_response_is_not_sent_before_the_response_has_ended():
    turns = []

    async def answer(scope, receive, send):
        await send(START)
        await asyncio.sleep(0.01)
        await send(body("http.response.body", b"", False))

    class Prompt(Client):
        async def send(self, message):
            turns.append(message["type"])
            asyncio.get_running_loop().call_soon(turns.append, "the next request could be read")
            await super().send(message)

    async with relaying(answer) as channel:
        await Prompt(b"").ask(channel)
    assert turns[:2] == ["http.response.start", "http.response.body"]


async def test_a_client_that_does_not_read_holds_back_its_own_response_and_no_other():
    chunks_sent = []

    async def flood(scope, receive, send):
        await receive()
        chunks_sent.append(0)
        index = len(chunks_sent) - 1
        await send(START)
        for _ in range(100):
            await send(body("http.response.body", bytes(2**16), True))
            chunks_sent[index] += 1
        await send(body("http.response.body", b"", False))

    is_stalled = asyncio.Event()
    reads_again = asyncio.Event()

    class Stalling(Client):
        async def send(self, message):
            is_stalled.set()
            await reads_again.wait()
            await super().send(message)

    async with relaying(flood) as channel:
        stalled = asyncio.create_task(Stalling(b"").ask(channel))
        await is_stalled.wait()
        await Client(b"").ask(channel)
        assert chunks_sent[0] < 10 and chunks_sent[1] == 100
        reads_again.set()
        await stalled
    assert chunks_sent == [100, 100]


@pytest.mark.parametrize("ending", ["the client leaves", "the worker cancels"])
async def test_a_relayed_stream_ends_with_its_client(ending):
    is_streaming = asyncio.Event()
    has_ended = asyncio.Event()

    async def stream(scope, receive, send):
        await receive()
        with contextlib.suppress(TimeoutError):  # Starlette looks for a disconnect in this way.
            await asyncio.wait_for(receive(), 0.001)
        await send(START)
        try:
            is_streaming.set()
            assert await receive() == {"type": "http.disconnect"}
        finally:
            has_ended.set()

    client = Client(b"")
    async with relaying(stream) as channel:
        asking = asyncio.create_task(client.ask(channel))
        await is_streaming.wait()
        if ending == "the client leaves":
            client.leave()
            await asking
        else:
            asking.cancel()
        await has_ended.wait()


async def test_a_fault_in_the_first_process_is_logged_there_and_fails_the_request(caplog):
    async def fail(scope, receive, send):
        raise KeyError("a fault of ours")

    async with relaying(fail) as channel:
        with pytest.raises(grpc.RpcError):
            await Client(b"").ask(channel)
    assert "a fault of ours" in caplog.text


async def test_a_worker_s_figures_reach_the_first_process_and_it_notices_when_that_ends():
    in_worker = Latencies()
    in_first = Latencies()
    in_worker.first_token(1, 0.5)
    in_worker.ended(2, 0.5, [], failed=True)
    in_worker.ended(3, 0.5, [0.0], failed=False)
    metrics = {f"bucket {bound}": 0.0 for bound in range(50)}
    worker = SupervisorService(in_first)
    async with serving(worker_pb2_grpc.add_SupervisorServicer_to_server, worker) as channel:
        client = SupervisorClient(channel)
        jobs = [client.send_heartbeats(in_worker), client.share_counts(lambda: metrics, lambda: {"streams": 2})]
        tasks = [asyncio.create_task(job) for job in jobs]
        await worker.serving.wait()
        for kind in worker_pb2.CountsRequest.Kind.values():
            await worker.refresh_counts(worker_pb2.CountsRequest(kind=kind), timeout_s=60)
        assert list(worker.metrics.items()) == list(metrics.items())
        assert worker.streams == {"streams": 2}
        while not worker.heartbeats:
            await asyncio.sleep(0.001)
        assert in_first.take_samples() == ([(1, 0.5)], [(2, float("inf"), None), (3, 0.5, 0.0)])
        await channel.server.stop(None)
        for task in tasks:
            with pytest.raises(grpc.RpcError):
                await task


def make_pool(module, timings):
    settings = RouterSettings(port=0, workers=2)
    config = RouterConfig(ModelSettings(), settings, ClusterSettings())
    return WorkerPool(
        config, HttpListener(settings), None, LocalAccounts(), Latencies(), timings=timings, module=module
    )


async def test_a_frozen_worker_is_killed_and_replaced_and_its_counts_are_kept(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pdserve")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    timings = WorkerTimings(check_interval_s=0.01, max_silent_checks_at_start=10**6)
    pool = make_pool("freezing_worker", timings)
    stop = asyncio.Event()
    running = asyncio.create_task(pool.run(stop))
    while await pool.sum_metrics() != {"tokens": 14}:
        assert not running.done()
        await asyncio.sleep(0.01)
    stop.set()
    await running
    assert "worker 2 has not answered" in caplog.text
    assert "worker 2 ended with status -9; starting another" in caplog.text


async def test_a_restart_that_fails_is_tried_again_and_does_not_stop_the_router(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    timings = WorkerTimings(check_interval_s=0.01, max_silent_checks_at_start=10**6, restart_delay_s=0.01)
    pool = make_pool("freezing_worker", timings)
    stop = asyncio.Event()
    running = asyncio.create_task(pool.run(stop))

    async def until(condition):
        while not condition(await pool.sum_metrics()):
            assert not running.done()
            await asyncio.sleep(0.01)

    await until(lambda metrics: metrics == {"tokens": 7})
    tmp_path.rmdir()
    await until(lambda _: "could not be started again" in caplog.text)
    tmp_path.mkdir()
    await until(lambda metrics: metrics == {"tokens": 14})
    stop.set()
    await running


async def test_a_worker_that_cannot_start_stops_the_router():
    with pytest.raises(UserError, match="worker 2 did not start"):
        await make_pool("no_such_module", WorkerTimings()).run(asyncio.Event())

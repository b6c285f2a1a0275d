"""`EtcdStore` against real etcd servers that restart, lose data, freeze, lose their quorum and ask for credentials."""

import asyncio
import json
import os
import signal
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import asdict

import grpc
import pytest

from pdserve.common.errors import UserError
from pdserve.common.registry import etcd_server
from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.etcd_endpoints import parse_endpoint
from pdserve.common.registry.store import RegistryError
from tests.support.certificates import Certificates, make_certificates
from tests.support.client import wait_until
from tests.support.etcd import Etcd, etcd_cluster

LOGIN = {"user": "root", "password": "correct horse"}


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as server:
        yield server


@pytest.fixture
def cluster(tmp_path):
    with etcd_cluster(tmp_path) as members:
        yield members


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        def connect(*servers, **options):
            store = EtcdStore(", ".join(getattr(server, "endpoint", server) for server in servers), **options)
            stack.push_async_callback(store.close)
            return store

        yield connect


@pytest.fixture
def eager_probes(monkeypatch):
    monkeypatch.setattr(etcd_server, "WATCH_PROBE_INTERVAL_S", 0.2)


async def next_view(views):
    return await asyncio.wait_for(anext(views), 20)


async def once_reachable(call):
    async with asyncio.timeout(20):
        while True:
            with suppress(RegistryError):
                return await call()
            await asyncio.sleep(0.05)


async def test_keys_leases_and_watches_outlast_a_restart(etcd, connect):
    store = connect(etcd)
    lease = await store.grant(60)
    await store.put("/a", b"1", lease)
    async with aclosing(store.watch("/")) as views:
        assert await next_view(views) == {"/a": b"1"}
        change = asyncio.create_task(next_view(views))
        etcd.kill()
        with pytest.raises(RegistryError, match=f"cannot reach etcd at {etcd.endpoint}"):
            await store.get("/a")
        await asyncio.to_thread(etcd.start)
        assert await once_reachable(lambda: store.refresh(lease))
        await store.put("/b", b"2")
        assert await change == {"/a": b"1", "/b": b"2"}


async def test_a_watch_begun_in_an_outage_waits_for_etcd(tmp_path, connect):
    etcd = Etcd(tmp_path)
    async with aclosing(connect(etcd).watch("/")) as views:
        first = asyncio.create_task(next_view(views))
        assert not (await asyncio.wait([first], timeout=0.3))[0]
        with etcd:
            assert await first == {}


@pytest.mark.parametrize("writes_since", [0, 10], ids=["revision behind", "revision ahead"])
async def test_a_watch_forgets_what_etcd_lost(etcd, connect, writes_since):
    store = connect(etcd)
    lease = await store.grant(60)
    for key in ("/in/a", "/in/b"):
        await store.put(key, b"", lease)
    async with aclosing(store.watch("/in/")) as views:
        assert len(await next_view(views)) == 2
        etcd.kill()
        etcd.wipe()
        etcd.start()
        writer = connect(etcd)
        for _ in range(writes_since):
            await writer.put("/out", b"")
        assert await next_view(views) == {}
        await writer.put("/in/c", b"")
        assert await next_view(views) == {"/in/c": b""}
    assert not await store.refresh(lease)


async def test_a_deletion_compacted_away_during_a_broken_watch_is_seen(etcd, connect):
    store = connect(etcd)
    lease = await store.grant(60)
    await store.put("/dead", b"", lease)
    async with aclosing(store.watch("/")) as views:
        assert await next_view(views) == {"/dead": b""}
        etcd.kill()
        etcd.start()
        writer = connect(etcd)
        await writer.revoke(lease)
        await writer.put("/alive", b"")
        revision = json.loads(etcd.control("get", "/alive", "-w", "json"))["header"]["revision"]
        etcd.control("compaction", "--physical", str(revision))
        assert await next_view(views) == {"/alive": b""}


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_calls_and_watches_move_to_another_endpoint(cluster, connect, eager_probes, fault):
    writer, watcher = connect(*cluster), connect(*cluster)
    lease = await writer.grant(60)
    async with aclosing(watcher.watch("/")) as views:
        assert await next_view(views) == {}
        os.kill(cluster[0].pid, fault)  # A follower: the leader's loss brings an election, in which any call may fail.
        await writer.put("/a", b"1", lease)
        assert await writer.refresh(lease)
        assert await next_view(views) == {"/a": b"1"}


async def test_a_watch_leaves_a_server_that_has_no_leader(cluster, etcd, connect, eager_probes):
    # The lone server stands in for the majority on the other side of a partition.
    await connect(etcd).put("/side", b"majority")
    store = connect(cluster[0], etcd)
    async with aclosing(store.watch("/")) as views:
        assert await next_view(views) == {}
        cluster[1].kill()
        cluster[2].kill()
        assert await next_view(views) == {"/side": b"majority"}
    wait_until(lambda: cluster[0].standing()[1] is None, what="the survivor to miss its leader")
    with pytest.raises(RegistryError, match="no leader"):
        await connect(cluster[0]).get("/side")


@pytest.mark.parametrize("answer", ["etcdserver: rpc not supported for learner", "etcdserver: not capable"])
async def test_calls_move_on_from_a_server_that_may_not_serve_yet(etcd, connect, answer):
    async def refuse(request, context):
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, answer)  # as etcd 3.6 does; 3.4 says UNAVAILABLE

    methods = {"Put": grpc.unary_unary_rpc_method_handler(refuse)}
    joining = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("etcdserverpb.KV", methods)])
    port = joining.add_insecure_port("127.0.0.1:0")
    await joining.start()
    try:
        await connect(f"127.0.0.1:{port}", etcd).put("/a", b"1")
    finally:
        await joining.stop(None)
    assert await connect(etcd).get("/a") == b"1"


async def test_a_call_to_a_frozen_server_fails_and_the_next_after_it_wakes_succeeds(etcd, connect):
    store = connect(etcd)
    await store.put("/a", b"1")
    etcd.freeze()
    with pytest.raises(RegistryError, match=f"no answer from {etcd.endpoint}"):
        await store.get("/a")
    os.kill(etcd.pid, signal.SIGCONT)
    assert await store.get("/a") == b"1"


async def test_closing_the_store_fails_a_waiting_call_without_cancelling_its_caller(etcd, connect):
    store = connect(etcd)
    await store.put("/a", b"1")
    etcd.freeze()
    waiting = asyncio.create_task(store.get("/a"))
    await asyncio.wait([waiting], timeout=0.1)
    await store.close()
    with pytest.raises(RegistryError, match="closed"):
        await waiting


async def test_tls_needs_trust_in_both_directions(tmp_path, connect):
    ours, theirs = asdict(make_certificates(tmp_path / "ours")), asdict(make_certificates(tmp_path / "theirs"))
    with Etcd(tmp_path, tls=Certificates(**ours)) as etcd:
        bare = etcd.endpoint.removeprefix("https://")
        store = connect(etcd, **ours)
        async with aclosing(connect(bare, **ours).watch("/")) as views:
            assert await next_view(views) == {}
            lease = await store.grant(60)
            await store.put("/a", b"1", lease)
            assert await store.refresh(lease)
            assert await next_view(views) == {"/a": b"1"}
        for options in ({}, {"ca_file": ours["ca_file"]}, ours | {"ca_file": theirs["ca_file"]}):
            with pytest.raises(RegistryError):
                await connect(bare, **options).get("/a")


async def test_an_expired_token_is_renewed_unseen(tmp_path, connect):
    with Etcd(tmp_path, flags=["--auth-token-ttl=1"]) as etcd:
        etcd.require_login(LOGIN["password"])
        reader, writer, watcher = (connect(etcd, **LOGIN) for _ in range(3))
        for store in (reader, writer, watcher):
            await store.put("/a", b"1")
        expired = reader._current._token
        # etcd sweeps tokens once a second, and asking whether one is still good would prolong it.
        await asyncio.sleep(2.5)
        assert await asyncio.gather(*(reader.get("/a") for _ in range(5))) == [b"1"] * 5
        assert reader._current._token != expired
        async with aclosing(watcher.watch("/")) as views:
            assert await next_view(views) == {"/a": b"1"}
            assert await writer.replace("/a", b"2", b"1")
            assert await next_view(views) == {"/a": b"2"}


async def test_the_login_follows_an_etcd_that_comes_back_without_its_users(etcd, connect):
    etcd.require_login(LOGIN["password"])
    store = connect(etcd, **LOGIN)
    await store.put("/a", b"1")
    etcd.kill()
    etcd.wipe()
    etcd.start()
    await once_reachable(lambda: store.put("/b", b"2"))
    etcd.require_login(LOGIN["password"])
    assert await store.list("/") == {"/b": b"2"}


async def test_a_proxy_in_the_environment_is_not_used(etcd, tmp_path, connect, monkeypatch):
    never_started = Etcd(tmp_path / "unused")
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{never_started.endpoint}")
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert await connect(f"http://{etcd.endpoint}/").list("/") == {}


@pytest.mark.parametrize(
    ("endpoint", "parsed"),
    [
        ("localhost", ("localhost:2379", False)),
        ("http://127.0.0.1:12/", ("127.0.0.1:12", False)),
        ("https://[::1]", ("[::1]:2379", True)),
    ],
)
def test_an_endpoint_gives_an_address_and_whether_to_use_tls(endpoint, parsed):
    assert parse_endpoint(endpoint) == parsed


@pytest.mark.parametrize(
    "endpoints",
    ["", "localhost,", "localhost:", "localhost:0", "localhost:65536", "::1", "ftp://localhost", "localhost:1/v3"],
)
async def test_a_malformed_endpoint_is_a_user_error(endpoints):
    with pytest.raises(UserError, match="is not HOST:PORT"):
        EtcdStore(endpoints)


@pytest.mark.parametrize(
    ("details", "cause"),
    [
        (
            "failed to connect to all addresses; last error: UNKNOWN: ipv6:%5B::1%5D:2379: "
            "Failed to connect to remote host: Connection refused",
            "Connection refused",
        ),
        (
            "errors resolving nohost:2379: [field:hostname lookup error:address lookup failed for nohost:2379: "
            "Could not contact DNS servers]",
            "the name nohost does not resolve (Could not contact DNS servers)",
        ),
        ("etcdserver: no leader", "etcdserver: no leader"),
    ],
)
def test_a_failure_to_connect_is_cut_to_its_cause(details, cause):
    assert etcd_server.plain_cause(details) == cause


async def test_a_password_in_an_endpoint_is_not_echoed():
    with pytest.raises(UserError) as raised:
        EtcdStore("https://root:hunter2@localhost")
    assert "hunter2" not in str(raised.value)


async def test_unusable_credentials_are_user_errors(tmp_path):
    ours, theirs = make_certificates(tmp_path / "ours"), make_certificates(tmp_path / "theirs")
    for options, message in [
        ({"user": "root"}, "given together"),
        ({"cert_file": ours.cert_file}, "given together"),
        ({"ca_file": str(tmp_path / "absent.pem")}, "absent.pem: No such file"),
        ({"ca_file": ours.key_file}, "no PEM certificate"),
        ({"cert_file": ours.cert_file, "key_file": theirs.key_file}, "its unencrypted key"),
    ]:
        with pytest.raises(UserError, match=message):
            EtcdStore("localhost", **options)

"""A member is sent nothing until it has proved the token. The links, channels, servers and registry are real."""

import asyncio
import contextlib
import itertools
from collections import Counter
from types import SimpleNamespace

import grpc
import msgspec
import pytest
from msgspec.structs import replace

from pdserve.common.prompt import Prompt
from pdserve.common.registry.embedded import EMBEDDED_USER, embedded_registry
from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Assignment, Leader
from pdserve.common.settings import Role, RouterSettings
from pdserve.common.wire import channels, conversation, node_pb2_grpc
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.conversation import PeerLostError, converse
from pdserve.common.wire.prompt import read_prompt, write_prompt
from pdserve.decode_node.borrower import LoanError
from pdserve.decode_node.lenders import Lenders
from pdserve.node.paths import PathCheck
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.view import CONNECTING
from pdserve.router.observability.status import describe_cluster
from pdserve.router.scaling.scaler import Scaler
from pdserve.router.streams.dispatcher import Dispatcher
from tests.support.members import CREDENTIALS, TOKEN, record, serving

PROMPT = [11, 12, 13]
NO_PROXY = [("grpc.enable_http_proxy", 0)]


class Node(node_pb2_grpc.NodeServicer):
    """It admits callers as a node does, and has no engine."""

    def __init__(self):
        self.admitted = 0
        self.prompts = []

    async def admit(self, context):
        await CREDENTIALS.admit(context, self.member)
        self.admitted += 1

    async def Generate(self, orders, context):
        await self.admit(context)
        async for _ in orders:
            pass

    async def Watch(self, _, context):
        await self.admit(context)
        for number in itertools.count():
            await context.write(pb.Report(state="ready", number=number))
            await asyncio.sleep(0.05)

    async def Borrow(self, _, context):
        await self.admit(context)
        with contextlib.suppress(PeerLostError):
            async with converse(context, pb.LenderMessage(), lambda: True) as talk:
                self.prompts.append(read_prompt((await talk.next()).request.prompt).tokens)
                talk.outbox.put_nowait(pb.LenderMessage(refusal="it has no engine"))
                await talk.next()


class Stranger(node_pb2_grpc.NodeServicer):
    """It lacks the token. It answers each call with `reply`, claims to be ready, and keeps what it is sent."""

    def __init__(self, reply=(("signature-bin", bytes(32)),)):
        self.reply = reply
        self.openings = []
        self.messages = []

    async def answer(self, requests, context, *messages):
        self.openings.append(tuple(context.invocation_metadata()))
        await context.send_initial_metadata(self.reply)
        for message in messages:
            await context.write(message)
        async for request in requests:
            self.messages.append(request)

    async def Watch(self, requests, context):
        await self.answer(requests, context, pb.Report(state="ready"))

    Generate = Borrow = answer


class Relay(node_pb2_grpc.NodeServicer):
    """It passes calls to a real node and back, and keeps what passes."""

    def __init__(self, address, rewrite):
        self.address = address
        self.rewrite = rewrite
        self.openings = []
        self.replies = []
        self.messages = []

    async def relay(self, method, requests, context):
        async def forward():
            async for request in requests:
                self.messages.append(request)
                yield request

        opening = {name: value for name, value in context.invocation_metadata() if name != "user-agent"}
        self.openings.append(tuple(opening.items()))
        async with grpc.aio.insecure_channel(self.address, NO_PROXY) as channel:
            stub = node_pb2_grpc.NodeStub(channel)
            call = getattr(stub, method)(forward(), metadata=tuple((opening | self.rewrite).items()))
            try:
                if reply := tuple(await call.initial_metadata()):
                    self.replies.append(reply)
                    await context.send_initial_metadata(reply)
                async for response in call:
                    await context.write(response)
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), error.details())

    async def Generate(self, requests, context):
        await self.relay("Generate", requests, context)

    async def Watch(self, requests, context):
        await self.relay("Watch", requests, context)

    async def Borrow(self, requests, context):
        await self.relay("Borrow", requests, context)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    for module in (channels, conversation):
        monkeypatch.setattr(module, "SILENCE_S", 60)


@pytest.fixture
async def cluster():
    """A registry, and a router's fleet that follows it."""
    async with embedded_registry("password") as endpoint:
        store = EtcdStore(endpoint, user=EMBEDDED_USER, password="password")
        membership = Membership(store, "test")
        fleet = Fleet(membership, CREDENTIALS, silence_s=60)

        async def register(member, key=None):
            key = key or member.id
            await store.put(f"/pdserve/test/roles/{key}", msgspec.json.encode(Assignment(Role.MIXED)))
            await store.put(f"/pdserve/test/members/{key}", msgspec.json.encode(member))

        async def tried(member):
            await register(member)
            await until(lambda: member.id in fleet.links and fleet.links[member.id].view.unreachable != CONNECTING)
            return fleet.links[member.id].view

        running = asyncio.create_task(fleet.run())
        yield SimpleNamespace(fleet=fleet, membership=membership, register=register, tried=tried)
        assert not running.done()
        running.cancel()
        await asyncio.wait([running])
        await store.close()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def borrow(lenders, member):
    """Asks for a loan as `Borrower` does, and returns the lender's first word."""
    async with lenders.channel_to(pb.Peer(id=member.id, address=member.address)) as channel:
        call = channel.call("Borrow")
        try:
            async with converse(call, pb.BorrowerMessage(), lambda: True) as talk:
                talk.outbox.put_nowait(pb.BorrowerMessage(request=pb.LoanRequest(prompt=write_prompt(Prompt(PROMPT)))))
                return (await talk.next()).refusal
        finally:
            call.cancel()


async def test_a_node_that_proves_itself_becomes_ready(cluster):
    async with serving(Node()) as node:
        view = await cluster.tried(node.member)
        assert cluster.fleet.ready == cluster.fleet.proved == [view]
    await until(lambda: view.unreachable)
    assert cluster.fleet.proved == [view]


async def test_a_stranger_in_the_registry_gets_neither_the_token_nor_a_message(cluster):
    async with serving(Stranger()) as stranger:
        view = await cluster.tried(stranger.member)
        with pytest.raises(PeerLostError, match="did not prove that it knows the cluster token"):
            await borrow(Lenders(CREDENTIALS), stranger.member)
    assert "did not prove that it knows the cluster token" in view.unreachable
    assert not cluster.fleet.proved
    assert not stranger.messages
    assert stranger.openings and TOKEN not in repr(stranger.openings)
    assert cluster.fleet.metrics.registry.get_sample_value("pdserve:node_losses_total") == 0


@pytest.mark.parametrize("claimed_id", ["node", "relay"])
@pytest.mark.parametrize("rewrites", [False, True])
async def test_a_member_that_relays_to_a_real_node_proves_nothing(cluster, claimed_id, rewrites):
    async with serving(Node()) as node:
        rewrite = {"node-bin": b"node", "address-bin": node.member.address.encode()} if rewrites else {}
        async with serving(Relay(node.member.address, rewrite), claimed_id) as relay:
            view = await cluster.tried(relay.member)
            with pytest.raises(PeerLostError):
                await borrow(Lenders(CREDENTIALS), relay.member)
    assert view.unreachable and not cluster.fleet.proved
    assert relay.openings and not relay.messages and not node.admitted


async def test_a_recorded_call_has_no_token_in_it_and_convinces_neither_side_again():
    async with serving(Node()) as node:
        address = node.member.address
        async with serving(Relay(address, rewrite={})) as tap:
            node.member = tap.member  # The node advertises the tap's address, as it would a forwarded port.
            assert await borrow(Lenders(CREDENTIALS), node.member) == "it has no engine"
        assert TOKEN not in repr([tap.openings, tap.replies, tap.messages])

        async with grpc.aio.insecure_channel(address, NO_PROXY) as channel:
            call = node_pb2_grpc.NodeStub(channel).Borrow(metadata=tap.openings[0])
            await call.write(tap.messages[0])  # A further write could meet the refusal, and gRPC would hide its code.
            assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
        assert node.prompts == [PROMPT]

    async with serving(Stranger(tap.replies[0]), port=int(tap.member.address.partition(":")[2])) as stranger:
        with pytest.raises(PeerLostError, match="did not prove"):
            await borrow(Lenders(CREDENTIALS), tap.member)
    assert not stranger.messages


async def test_a_stranger_gets_no_signature_to_test_guesses_against():
    async with serving(Node()) as node, grpc.aio.insecure_channel(node.member.address, NO_PROXY) as channel:
        opening = (("node-bin", b"node"), ("address-bin", node.member.address.encode()))
        call = node_pb2_grpc.NodeStub(channel).Watch(metadata=opening)
        assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
        assert not await call.initial_metadata()


async def test_a_channel_that_reconnects_to_a_new_owner_of_the_address_sends_it_nothing():
    lenders = Lenders(CREDENTIALS)
    async with serving(Node()) as node:
        await borrow(lenders, node.member)
        await until(lambda: node.admitted == 2)
    (prepared,) = lenders._connections["node"].channel._prepared["Borrow"]
    await until(lambda: prepared.has_ended)
    async with serving(Stranger(), port=int(node.member.address.partition(":")[2])) as stranger:
        with pytest.raises(PeerLostError, match="did not prove"):
            await borrow(lenders, node.member)
    assert stranger.openings and not stranger.messages


async def test_the_next_loan_finds_a_call_whose_proofs_are_done_however_long_it_waited(monkeypatch, caplog):
    lenders = Lenders(CREDENTIALS)
    async with serving(Node()) as node:
        await borrow(lenders, node.member)
        monkeypatch.setattr(conversation, "SILENCE_S", 0)  # Any limit on the lender's wait would end the call.
        await until(lambda: node.admitted == 2)
        await asyncio.sleep(0.05)
        monkeypatch.setattr(conversation, "SILENCE_S", 60)
        node.member = replace(node.member, id="no further proof succeeds")
        assert await borrow(lenders, replace(node.member, id="node")) == "it has no engine"
    assert node.prompts == [PROMPT, PROMPT]
    assert not caplog.records


@pytest.mark.parametrize("change", [{"model": "/elsewhere"}, {"revision": "other"}, {"tensor_parallel_size": 8}])
async def test_a_node_is_not_used_under_an_altered_record_until_that_is_put_right(cluster, change):
    async with serving(Node()) as node:
        view = await cluster.tried(replace(node.member, **change))
        assert view.unreachable == "its record in the registry is not the one that it wrote"
        assert not cluster.fleet.proved
        await cluster.register(node.member)
        await until(lambda: cluster.fleet.ready)
        assert [view.member for view in cluster.fleet.views] == [node.member]


async def test_a_proved_node_keeps_its_record_and_counts_once(cluster):
    async with serving(Node()) as node, serving(Node(), "last") as last:
        view = await cluster.tried(node.member)
        await cluster.register(replace(node.member, model="/elsewhere"))
        for key in ("copy", "folder/node"):
            await cluster.register(node.member, key)
        last_view = await cluster.tried(last.member)
        assert cluster.fleet.views == cluster.fleet.ready == [view, last_view]
        assert view.member == node.member and cluster.fleet.links["node"].registered


async def test_an_address_cannot_name_a_unix_socket(cluster, tmp_path):
    calls = []
    async with await asyncio.start_unix_server(lambda *streams: calls.append(streams), tmp_path / "s"):
        view = await cluster.tried(record("node", f"unix:{tmp_path}/s"))
    assert view.unreachable and not calls


async def test_a_node_of_another_protocol_is_not_called_and_causes_no_event(cluster, caplog):
    async with serving(Stranger()) as old:
        view = await cluster.tried(replace(old.member, fingerprint=replace(old.member.fingerprint, protocol=2)))
    assert "it speaks protocol 2" in view.unreachable and cluster.fleet.is_settled
    assert not old.openings and not caplog.records


async def test_unproved_members_are_listed_but_make_no_pool_and_no_majority(cluster):
    fleet = cluster.fleet
    scaler = Scaler(fleet, cluster.membership, [], Leader("router", "1"), RouterSettings())
    async with serving(Node()) as node, serving(Stranger()) as stranger:
        view = await cluster.tried(node.member)
        other = replace(stranger.member, fingerprint=replace(stranger.member.fingerprint, weights="other"))
        await cluster.tried(replace(other, id="same-size"))
        await cluster.tried(replace(other, id="larger", tensor_parallel_size=8))
        assert [(pool.name, pool.views) for pool in scaler.pools()] == [("tp1", [view])]
        status = describe_cluster(fleet.views, Dispatcher(fleet, RouterSettings()), scaler, Counter())
    listed = {each["id"]: (each["state"], bool(each["differences"])) for each in status["nodes"]}
    assert listed == {"node": ("ready", False), "same-size": ("unreachable", True), "larger": ("unreachable", True)}


async def test_only_proved_peers_count_in_a_path_check(cluster):
    checked = []

    async def find_no_path(peer):
        checked.append(peer.id)
        raise LoanError("no path")

    paths = PathCheck(record("me", ""), cluster.membership, CREDENTIALS, SimpleNamespace(prove_path=find_no_path))
    async with serving(Node(), "peer") as peer, serving(Node(), "altered") as altered, serving(Stranger()) as stranger:
        await cluster.register(peer.member)
        await cluster.register(replace(altered.member, model="/elsewhere"))
        for number in range(8):
            await cluster.register(replace(stranger.member, id=f"stranger-{number}"))
        await paths.check()
    assert checked == ["peer"]

"""The Agent: lends one pool's blocks to peers, and reads theirs into it."""

import operator
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Self, TypeVar

from kvtransfer import handshake
from kvtransfer.card import Card, unix_address
from kvtransfer.channel import STALL_S, Channel
from kvtransfer.errors import TransferError, explain
from kvtransfer.heads import check_heads, check_pairing, span_of
from kvtransfer.listener import Listener
from kvtransfer.loans import Loans
from kvtransfer.peer import Peer
from kvtransfer.pool import PROBE_BLOCKS, Pool, check_blocks, check_shape
from kvtransfer.probe import Probe, probe_block
from kvtransfer.route import Route, Transfer
from kvtransfer.transports import start_transports
from kvtransfer.transports.base import Link, TransportContext

T = TypeVar("T")


class Agent:
    """Any thread may call an agent. Only creating and closing one can block."""

    def __init__(
        self,
        pool: Pool,
        *,
        token: str,
        host: str = "127.0.0.1",
        advertise_host: str | None = None,
        protocols: Sequence[str] | None = None,
        heads: int = 1,
    ) -> None:
        check_shape(pool.num_blocks, pool.block_bytes)
        check_heads(heads, pool.block_bytes)
        if pool.num_blocks <= PROBE_BLOCKS:
            raise ValueError(f"the pool needs more blocks than the {PROBE_BLOCKS} that its agent keeps for probes")
        if not token:
            raise ValueError("the token must not be empty")
        self._pool = pool
        self._token = token
        self._probe = Probe(pool, head_bytes=pool.block_bytes // heads)
        self._loans = Loans(probe_block(pool.num_blocks))
        self._lock = threading.Lock()
        self._peers: dict[bytes, tuple[Card, Peer]] = {}  # The key is the lender's encoded card.
        self._running: set[Peer] = set()  # This includes peers that have stopped but still hold a link.
        self._closed = False
        with ExitStack() as resources:
            context = TransportContext(pool=pool, loans=self._loans, host=host)
            self._transports, self._obstacles = start_transports(context, protocols, resources)
            agent_id = secrets.token_hex(16)
            port = 0
            sockets = []
            if any(transport.local for transport in self._transports.values()):
                sockets.append(resources.enter_context(_listen_unix(agent_id)))
            if not all(transport.local for transport in self._transports.values()):
                tcp_socket = resources.enter_context(_listen_tcp(host))
                sockets.append(tcp_socket)
                port = tcp_socket.getsockname()[1]
            self._card = Card(
                id=agent_id,
                host=advertise_host or _reachable_name(host),
                port=port,
                num_blocks=int(pool.num_blocks),
                block_bytes=int(pool.block_bytes),
                heads=int(heads),
                paths=list(self._transports),
            )
            self.card = self._card.encode()
            authenticate = partial(handshake.accept, card=self._card, token=token)
            listener = Listener(sockets, authenticate=authenticate, serve=self._serve_borrower)
            resources.callback(listener.close)
            self._resources = resources.pop_all()

    def grant(self, key: bytes, blocks: Sequence[int]) -> None:
        """Adds blocks to the loan `key`."""
        check_blocks(blocks, self._pool.num_blocks - PROBE_BLOCKS)
        self._loans.grant(key, blocks)

    def revoke(self, key: bytes) -> None:
        self._loans.revoke(key)

    def connect(self, card: bytes) -> Future[str]:
        """Chooses and tests the path to a lender ahead of the first read. The result is the path's name."""
        return self._submit(card, lambda _, route: route.connect())

    def read(
        self,
        card: bytes,
        key: bytes,
        source: Sequence[int],
        target: Sequence[int],
        source_heads: range | None = None,
        target_heads: range | None = None,
    ) -> Future[Transfer]:
        """Copies the lender's `source` blocks to this pool's `target` blocks: all their heads, or those given.

        Once the future is done, with a result or an error, this read never writes to the target blocks again.
        """
        # The read runs later on the lender's thread, and the caller may change its lists before then.
        source = list(source)
        target = list(target)

        def job(lender: Card, route: Route) -> Transfer:
            source_blocks, target_blocks = self._checked_blocks(lender, source, target)
            span = span_of(lender, source_heads, self._card, target_heads)
            return route.read(key, source_blocks, target_blocks, span)

        return self._submit(card, job)

    def close(self) -> None:
        """Fails the queued reads, and returns once the agent no longer touches the pool."""
        with self._lock:
            self._closed = True
            peers = list(self._running)
        for peer in peers:
            peer.stop()
        for peer in peers:
            peer.join()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, card: bytes, job: Callable[[Card, Route], T]) -> Future[T]:
        future: Future[T] = Future()
        try:
            with self._lock:
                if self._closed:
                    raise TransferError("the agent is closed")
                lender, peer = self._peers.get(card) or self._add_peer(card)
                while not peer.submit(future, partial(job, lender)):
                    lender, peer = self._add_peer(card)
        except (TransferError, OSError) as error:
            future.set_exception(TransferError(explain(error)))
        return future

    def _add_peer(self, card: bytes) -> tuple[Card, Peer]:
        lender = Card.decode(card)
        check_pairing(lender, self._card)
        obstacles = dict(self._obstacles)
        for path in self._transports:
            if path not in lender.paths:
                obstacles[path] = "the lender does not offer it"

        def make_route(wake: Callable[[], None]) -> Route:
            return Route(str(lender), obstacles, open_link=partial(self._open_link, lender), wake=wake)

        peer = Peer(make_route, on_exit=partial(self._forget_peer, card))
        self._running.add(peer)
        self._peers[card] = lender, peer
        return lender, peer

    def _forget_peer(self, card: bytes, peer: Peer) -> None:
        with self._lock:
            self._running.remove(peer)
            if card in self._peers and self._peers[card][1] is peer:
                del self._peers[card]

    def _checked_blocks(
        self, lender: Card, source: Sequence[int], target: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """Returns a read's source and target blocks as Python integers, or raises if they are not valid."""
        source = list(map(operator.index, source))
        target = list(map(operator.index, target))
        if len(source) != len(target):
            raise TransferError(f"{len(source)} source blocks do not pair with {len(target)} target blocks")
        if len(set(target)) != len(target):
            raise TransferError("a target block is named twice")
        check_blocks(source, lender.num_blocks - PROBE_BLOCKS, "source block")
        check_blocks(target, self._pool.num_blocks - PROBE_BLOCKS, "target block")
        return source, target

    def _open_link(self, lender: Card, path: str, timeout_s: float) -> Link:
        transport = self._transports[path]
        with ExitStack() as undo:
            channel = handshake.connect(lender, self._token, local=transport.local, timeout_s=timeout_s)
            undo.callback(channel.close)
            channel.stall_timeout_s = STALL_S
            channel.send({"path": path})
            probe_digest = channel.receive()["probe"]
            link = transport.open(channel, lender)
            undo.callback(link.close)
            self._probe.verify(link, lender.num_blocks, probe_digest)
            undo.pop_all()
        return link

    def _serve_borrower(self, channel: Channel) -> None:
        transport = self._transports[channel.receive()["path"]]
        channel.send({"probe": self._probe.digest})
        transport.serve(channel)


def _reachable_name(host: str) -> str:
    """Peers cannot connect to a wildcard address, so they are given this machine's name instead."""
    return socket.gethostname() if host in ("", "0.0.0.0", "::") else host


def _listen_unix(agent_id: str) -> socket.socket:
    return socket.create_server(unix_address(agent_id), family=socket.AF_UNIX)


def _listen_tcp(host: str) -> socket.socket:
    try:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise TransferError(f"cannot listen on {host}: {error}") from error

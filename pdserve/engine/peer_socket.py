"""A two-way ZeroMQ connection between two of a node's own processes, such as two ranks.

Each end binds a socket that it receives on, and connects one that it sends on. Their addresses are abstract Unix
sockets, so nothing is left on disk. They are random, and reach a process only from its parent, so nobody else can bind
one first. Only processes of the same user may connect, and a socket takes a single peer.

ZeroMQ does not report that a peer has died, or that it never came. So each end also inherits half of a socket pair, the
lifeline, which carries nothing and which the kernel closes when the peer's process ends.
"""

import os
import secrets
import socket
import threading

import msgspec
import zmq

# The peer may not have bound its socket yet. The first messages wait in the queue until a retry succeeds.
_RECONNECT_MS = 10


class Endpoint(msgspec.Struct, frozen=True):
    """What a process needs in order to open its end. It must inherit `lifeline_fd`."""

    receive_address: str
    send_address: str
    lifeline_fd: int


def make_endpoints() -> tuple[Endpoint, Endpoint]:
    """Returns the two ends of a new connection. The caller owns their descriptors."""
    first_address = _random_address()
    second_address = _random_address()
    first_lifeline, second_lifeline = socket.socketpair()
    return (
        Endpoint(receive_address=first_address, send_address=second_address, lifeline_fd=first_lifeline.detach()),
        Endpoint(receive_address=second_address, send_address=first_address, lifeline_fd=second_lifeline.detach()),
    )


def _random_address() -> str:
    return f"ipc://@pdserve-{secrets.token_hex(16)}"


class PeerSocket:
    """One end of a connection, which takes over its endpoint's descriptor.

    Any thread may send. Only one thread may receive, and only that thread may close.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._lifeline_fd = endpoint.lifeline_fd
        self._send_lock = threading.Lock()
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()

        self._receiver = context.socket(zmq.PAIR)
        self._receiver.setsockopt(zmq.LINGER, 0)
        self._receiver.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        self._receiver.bind(endpoint.receive_address)

        self._sender = context.socket(zmq.PAIR)
        self._sender.setsockopt(zmq.LINGER, 0)
        self._sender.setsockopt(zmq.SNDHWM, 0)  # The queue has no limit, so sending never waits for the peer.
        self._sender.setsockopt(zmq.RECONNECT_IVL, _RECONNECT_MS)
        self._sender.connect(endpoint.send_address)

        self._poller = zmq.Poller()
        self._poller.register(self._receiver, zmq.POLLIN)
        self._poller.register(self._lifeline_fd, zmq.POLLIN)

    def send(self, data: bytes) -> None:
        """Queues a message, which is lost if the peer has ended."""
        with self._send_lock:
            if not self._sender.closed:
                self._sender.send(data)

    def receive(self, timeout_s: float | None = None) -> bytes | None:
        """Returns the next message, or None if none came in time. Raises `EOFError` if the peer has ended."""
        ready = dict(self._poller.poll(None if timeout_s is None else int(timeout_s * 1000)))
        if self._receiver in ready:
            return self._receiver.recv()
        if self._lifeline_fd in ready:
            raise EOFError("the peer has ended")
        return None

    def close(self) -> None:
        """Drops the messages that are still queued, and tells the peer."""
        with self._send_lock:
            self._sender.close()
        self._receiver.close()
        os.close(self._lifeline_fd)

"""The messages between the leader and its followers. A follower receives its commands in the order they were sent."""

import threading
from typing import Any, NoReturn

import msgspec

from kvtransfer import Transfer
from pdserve.engine.distributed.block_tables import StepDelta
from pdserve.engine.distributed.blocks import RankCard
from pdserve.engine.peer_socket import Endpoint, PeerSocket


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Run(Message):
    delta: StepDelta


class Read(Message):
    card: bytes
    key: bytes
    source: list[int]
    target: list[int]


class Connect(Message):
    card: bytes


class Swap(Message):
    to_host: bool
    blocks: list[int]
    slots: list[int]


class Grant(Message):
    key: bytes
    blocks: list[int]


class Revoke(Message):
    key: bytes


class Poison(Message):
    block: int


class CancelRead(Message):
    request_id: int


# A follower answers each request with a `Reply`. It does not answer a notification.
Request = Run | Read | Connect | Swap | Grant
Notification = Revoke | Poison | CancelRead
# A command is sent together with its request id, which is 0 for a notification.
Command = tuple[int, Request | Notification]


class Started(Message):
    """A follower's first message, which it sends once it has loaded its shard."""

    rank_card: RankCard
    gpus: list[str]


class Reply(Message):
    request_id: int
    result: Transfer | str | None = None
    error: str = ""


class Channel:
    """One end of the connection between the leader and a follower. Any thread may send, and one thread receives."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._socket = PeerSocket(endpoint)

    def send(self, data: bytes) -> None:
        self._socket.send(data)

    def receive(self, message_type: Any, timeout_s: float | None = None) -> Any:
        """Returns the next message, or None if none came in time. If the other rank has ended, this never returns."""
        try:
            data = self._socket.receive(timeout_s)
        except EOFError:
            self._socket.close()
            _wait_to_be_killed()
        return None if data is None else msgspec.msgpack.decode(data, type=message_type)


def _wait_to_be_killed() -> NoReturn:
    """The node sees a rank end, reports how it did, and kills the others. An error of ours would hide that cause."""
    while True:
        threading.Event().wait()

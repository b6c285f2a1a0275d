"""What the leader and its followers say to each other. A follower takes its orders in the order sent."""

import contextlib
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import msgspec

from kvtransfer import Transfer
from pdserve.engine.distributed.blocks import Holder
from pdserve.engine.step import Step


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Run(Message):
    step: Step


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


class Abandon(Message):
    number: int  # of a `Read`


Question = Run | Read | Connect | Swap | Grant  # answered by `Done`
Notice = Revoke | Poison | Abandon
Order = tuple[int, Question | Notice]  # with its number


class Started(Message):
    """A follower's first words."""

    holder: Holder
    gpus: list[str]


class Done(Message):
    number: int
    result: Transfer | str | None = None
    error: str = ""


class Channel:
    """One end of the socket between the leader and a follower. Any thread may send, and one receives.

    The front sees a rank end, reports how, and kills the others. Until then they wait, and add no error of their own.
    """

    def __init__(self, fd: int) -> None:
        self._connection = Connection(fd)
        self._sending = threading.Lock()

    def send(self, data: bytes) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.send_bytes(data)

    def wait(self, timeout_s: float) -> bool:
        return self._connection.poll(timeout_s)

    def receive(self, kind: Any) -> Any:
        try:
            return msgspec.msgpack.decode(self._connection.recv_bytes(), type=kind)
        except (EOFError, OSError):
            _wait_to_be_killed()


def _wait_to_be_killed() -> NoReturn:
    while True:
        threading.Event().wait()

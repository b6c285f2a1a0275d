"""The engine's one place to wait: for commands from the front, and for steps and transfers to finish."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import msgspec
import zmq

from pdserve.engine.messages import Command, Event

T = TypeVar("T")


class Mailbox:
    def __init__(self, socket_name: str) -> None:
        context = zmq.Context()
        self._commands = context.socket(zmq.PULL)
        self._events = context.socket(zmq.PUSH)
        self._events.sndhwm = 0  # The engine never waits for its front.
        self._commands.connect(f"ipc://@{socket_name}-commands")
        self._events.connect(f"ipc://@{socket_name}-events")
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._finished: deque[Callable[[], None]] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK)
        self._poller = zmq.Poller()
        self._poller.register(self._commands, zmq.POLLIN)
        self._poller.register(self._bell, zmq.POLLIN)

    def send(self, events: list[Event]) -> None:
        self._events.send(msgspec.msgpack.encode(events))

    def when_done(self, future: Future[T], handle: Callable[[Future[T]], None]) -> None:
        """Has `wait` call `handle`, so that all state changes happen on the engine's thread."""

        def ring(_: Future[T]) -> None:
            self._finished.append(partial(handle, future))
            os.eventfd_write(self._bell, 1)

        future.add_done_callback(ring)

    def wait(self, timeout_s: float) -> list[Command]:
        """Waits for something to happen, handles what has finished, and returns the commands that have come."""
        if self._bell in dict(self._poller.poll(int(timeout_s * 1000))):
            os.eventfd_read(self._bell)
        while self._finished:
            self._finished.popleft()()
        commands = []
        while self._commands.poll(0):
            commands.append(self._decoder.decode(self._commands.recv()))
        return commands

    def close(self) -> None:
        """Delivers what was sent."""
        self._events.context.destroy(linger=1000)

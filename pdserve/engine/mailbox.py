"""The engine's one place to wait: for commands, and for steps and transfers to finish."""

import os
import select
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import msgspec
import zmq

from pdserve.engine.messages import Command, Event

T = TypeVar("T")


class Mailbox(ABC):
    def __init__(self) -> None:
        self._callbacks: deque[Callable[[], None]] = deque()
        # Other threads signal this to wake the engine. A file object closes it only once none of them can.
        self._wakeup = os.fdopen(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "rb", buffering=0)

    @abstractmethod
    def send(self, events: list[Event]) -> None:
        """Hands events to the engine's client, without waiting for it."""

    def when_done(self, future: Future[T], callback: Callable[[Future[T]], None]) -> None:
        """Has `wait` run the callback, so that only the engine's thread changes the engine's state."""

        def enqueue(_: Future[T]) -> None:
            self._callbacks.append(partial(callback, future))
            self._wake()

        future.add_done_callback(enqueue)

    def wait(self, timeout_s: float) -> list[Command]:
        """Waits for something to happen, runs the callbacks that are due, and returns the new commands."""
        if self._poll(timeout_s):
            os.eventfd_read(self._wakeup.fileno())
        while self._callbacks:
            self._callbacks.popleft()()
        return self._take_commands()

    def _wake(self) -> None:
        os.eventfd_write(self._wakeup.fileno(), 1)

    @abstractmethod
    def _poll(self, timeout_s: float) -> bool:
        """Waits for a command or a wake-up. Returns whether there was a wake-up."""

    @abstractmethod
    def _take_commands(self) -> list[Command]: ...


class QueueMailbox(Mailbox):
    """For an engine in its client's own process. Commands and events are plain objects in queues."""

    def __init__(self) -> None:
        super().__init__()
        self.events: deque[Event] = deque()
        self._commands: deque[Command] = deque()
        self._poller = select.poll()
        self._poller.register(self._wakeup, select.POLLIN)

    def fileno(self) -> int:
        """Becomes readable when the engine has something to do, so that one thread can wait for several engines."""
        return self._wakeup.fileno()

    def put(self, command: Command) -> None:
        """Any thread may call this."""
        self._commands.append(command)
        self._wake()

    def send(self, events: list[Event]) -> None:
        self.events.extend(events)

    def _poll(self, timeout_s: float) -> bool:
        return bool(self._poller.poll(timeout_s * 1000))

    def _take_commands(self) -> list[Command]:
        return [self._commands.popleft() for _ in range(len(self._commands))]


class SocketMailbox(Mailbox):
    """For an engine in a process of its own. It talks to its `EngineClient` in MessagePack over ZeroMQ."""

    def __init__(self, socket_name: str) -> None:
        super().__init__()
        context = zmq.Context()
        self._commands = context.socket(zmq.PULL)
        self._commands.connect(f"ipc://@{socket_name}-commands")
        self._events = context.socket(zmq.PUSH)
        self._events.sndhwm = 0  # The queue has no limit, so the engine never waits for its client.
        self._events.connect(f"ipc://@{socket_name}-events")
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._poller = zmq.Poller()
        self._poller.register(self._commands, zmq.POLLIN)
        self._poller.register(self._wakeup.fileno(), zmq.POLLIN)

    def send(self, events: list[Event]) -> None:
        self._events.send(msgspec.msgpack.encode(events))

    def close(self) -> None:
        """Waits up to a second for the events that were sent to be delivered."""
        self._events.context.destroy(linger=1000)

    def _poll(self, timeout_s: float) -> bool:
        return self._wakeup.fileno() in dict(self._poller.poll(int(timeout_s * 1000)))

    def _take_commands(self) -> list[Command]:
        commands = []
        while self._commands.poll(0):
            commands.append(self._decoder.decode(self._commands.recv()))
        return commands

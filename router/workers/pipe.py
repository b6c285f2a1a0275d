"""Calls in both directions between a router's first process and one worker."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

log = logging.getLogger(__name__)

Handlers = Mapping[str, Callable[..., Awaitable[object]]]

_RESULT = "result"
_FAILURE = "failure"


class Pipe:
    """A message is its length, and then MessagePack: a call's number, a handler's name or its outcome, and values."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def open(cls, end: socket.socket) -> "Pipe":
        return cls(*await asyncio.open_unix_connection(sock=end))

    def call(self, name: str, *values: object) -> "asyncio.Future[Any]":
        """Sends the call at once. Its result is None if the other process has ended."""
        number = next(self._numbers)
        result = asyncio.get_running_loop().create_future()
        if self._writer.is_closing():
            result.set_result(None)
        else:
            self._write(number, name, values)
            self._calls[number] = result
            result.add_done_callback(lambda _: self._calls.pop(number))
        return result

    async def run(self, handlers: Handlers) -> None:
        """Returns when the other process has ended."""
        answering: set[asyncio.Task[None]] = set()
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                number, name, values = msgspec.msgpack.decode(await self._reader.readexactly(size))
                if name not in (_RESULT, _FAILURE):
                    answering.add(task := asyncio.create_task(self._answer(number, handlers[name](*values))))
                    task.add_done_callback(answering.discard)
                elif (result := self._calls.get(number)) and not result.done():
                    if name == _RESULT:
                        result.set_result(values)
                    else:
                        result.set_exception(RuntimeError("the call failed in the router's other process"))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._writer.close()
            for result in self._calls.values():
                if not result.done():
                    result.set_result(None)

    async def _answer(self, number: int, work: Awaitable[object]) -> None:
        try:
            self._write(number, _RESULT, await work)
        except Exception:
            log.exception("a call from the router's other process failed")
            self._write(number, _FAILURE, None)

    def _write(self, *message: object) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.write(len(data).to_bytes(4) + data)

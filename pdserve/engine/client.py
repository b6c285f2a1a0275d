"""A node's end of its engine processes: starts them, sends commands, and hands each event to its listener."""

import asyncio
import contextlib
import itertools
import os
import secrets
import signal
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.media import MAX_ITEMS
from pdserve.common.prompt import HASH_BYTES, Prompt
from pdserve.common.settings import EngineSettings
from pdserve.engine import messages
from pdserve.engine.distributed.processes import Processes
from pdserve.engine.models.weights_watch import WeightsWatch
from pdserve.engine.vitals import Vitals

Listener = Callable[[messages.SequenceEvent], None]
# Answers `WantsMedia`, from the router with this `Prompt.media_source`.
FetchMedia = Callable[[str, messages.WantsMedia], Coroutine[Any, Any, None]]


class EngineClient:
    ready: messages.Ready

    def __init__(self) -> None:
        self._socket_name = f"pdserve-{secrets.token_hex(8)}"
        self.vitals = Vitals()
        self._processes = Processes()
        self.load = messages.Load()
        self.on_status: Callable[[messages.Load | messages.CacheChanged], None] = lambda event: None
        self._listeners: dict[int, Listener] = {}
        self._sequence_closed = asyncio.Event()
        self._ids = itertools.count(1)
        self._started: asyncio.Future[messages.Ready | messages.Failed] = asyncio.get_running_loop().create_future()
        self._decoder = msgspec.msgpack.Decoder(list[messages.Event])
        self._commands: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._events = zmq.asyncio.Context.instance().socket(zmq.PULL)
        self._commands.setsockopt(zmq.SNDHWM, 0)
        for socket, name in ((self._commands, "commands"), (self._events, "events")):
            # Abstract sockets leave no file behind. They have no permissions either, so other users are filtered out.
            socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
            socket.bind(f"ipc://@{self._socket_name}-{name}")

    async def start(
        self,
        name: str,
        log_level: str,
        files: ModelFiles,
        settings: EngineSettings,
        token: str,
        host: str = "127.0.0.1",
        advertise_host: str = "127.0.0.1",
        rdma_devices: Sequence[str] = (),
    ) -> None:
        """Returns once the engine is ready. `close` must follow, whatever the outcome. `rdma_devices` are by rank."""
        launch = messages.Launch(
            name=name,
            log_level=log_level,
            files=files,
            settings=settings,
            token=token,
            host=host,
            advertise_host=advertise_host,
            socket=self._socket_name,
            vitals_fd=self.vitals.fd,
        )
        watch = await asyncio.to_thread(WeightsWatch, files, settings)
        await self._processes.start(launch, rdma_devices)
        self._receiver = asyncio.create_task(self._receive())
        self._exit = asyncio.create_task(self._processes.wait_for_end())
        endings: list[asyncio.Future[Any]] = [self._started, self._exit, self._receiver]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if self._receiver.done():
            self._receiver.result()
        await asyncio.wait([self._started], timeout=0.5)  # A `Failed` event may still be on its way.
        # Changed weights are reported first, since they would also explain a failure or a SIGBUS.
        await asyncio.to_thread(watch.check)
        if not self._started.done():
            _, how = self._exit.result()
            raise UserError(f"{how} while starting")
        outcome = self._started.result()
        if isinstance(outcome, messages.Failed):
            raise UserError(outcome.reason)
        self.ready = outcome

    async def wait_for_death(self) -> str:
        """Returns how the engine ended, after telling the sequences that were in a crashing step."""
        await asyncio.wait([self._exit, self._receiver], return_when=asyncio.FIRST_COMPLETED)
        if self._receiver.done():
            self._receiver.result()
        status, how = self._exit.result()
        if status != -signal.SIGKILL:  # SIGKILL comes from outside, so no request caused it.
            suspects = self.vitals.in_flight()
            for suspect in suspects:
                self._deliver(messages.Crashed(suspect, alone=len(suspects) == 1))
        return how

    async def close(self) -> None:
        if hasattr(self, "_exit"):
            self._receiver.cancel()
        await self._processes.kill()
        self._commands.close(linger=0)
        self._events.close(linger=0)

    async def wait_until_unused(self, quiet_s: float) -> None:
        """Returns once there has been no sequence or loan for `quiet_s`."""
        while True:
            self._sequence_closed.clear()
            try:
                async with asyncio.timeout(quiet_s):
                    await self._sequence_closed.wait()
            except TimeoutError:
                if not self._listeners:
                    return

    def is_on_time(self) -> bool:
        return not self.vitals.overdue_s()

    def send(self, command: messages.Command) -> None:
        with contextlib.suppress(zmq.Again):  # Only a dead engine refuses, and `wait_for_death` deals with that.
            self._commands.send(msgspec.msgpack.encode(command), zmq.NOBLOCK)

    @contextlib.contextmanager
    def listen(self, listener: Listener) -> Iterator[int]:
        """Yields a new id, whose events go to `listener`."""
        new_id = next(self._ids)
        self._listeners[new_id] = listener
        try:
            yield new_id
        finally:
            del self._listeners[new_id]
            self._sequence_closed.set()

    @contextlib.contextmanager
    def sequence(self, listener: Listener) -> Iterator[int]:
        """Yields an id to submit a sequence under. On leaving, the engine drops it unless it has ended by itself."""
        ended = False

        def relay(event: messages.SequenceEvent) -> None:
            nonlocal ended
            ended = isinstance(event, messages.Confirmed) or (isinstance(event, messages.Sampled) and event.last)
            listener(event)

        with self.listen(relay) as sequence_id:
            try:
                yield sequence_id
            finally:
                if not ended:
                    self.send(messages.Cancel(sequence_id))

    def problem_with(self, tokens: Sequence[int], max_len: int) -> str | None:
        """Returns why the engine must not be given these tokens. Routers check too, but a bad id would crash it."""
        if not 0 < len(tokens) <= max_len <= self.ready.max_model_len:
            return f"{len(tokens)} tokens of {max_len} do not fit this node's limit of {self.ready.max_model_len}"
        if max(tokens) >= self.ready.vocab_size:
            return f"the token id {max(tokens)} is outside the vocabulary"
        return None

    def problem_with_media(self, prompt: Prompt, max_len: int) -> str | None:
        """Returns why the engine must not be given the prompt's spans. A bad position would crash it."""
        spans = prompt.media
        if spans and not self.ready.max_item_tokens:
            return "this node's model takes no images"
        if len(spans) > MAX_ITEMS:
            return f"a prompt may have at most {MAX_ITEMS} media items"
        for span, following in itertools.zip_longest(spans, spans[1:]):
            if not 0 < span.num_tokens <= self.ready.max_item_tokens:
                return f"an image of {span.num_tokens} tokens is beyond this node's {self.ready.max_item_tokens}"
            text_end = following.start if following else max(max_len, span.end)
            if len(span.hash) != HASH_BYTES or span.start >= len(prompt.tokens) or span.end > text_end:
                return "its media spans are malformed"
            last_text = span.next_position + text_end - span.end - 1
            if max(span.time, span.origin + max(span.rows, span.columns) - 1, last_text) >= self.ready.max_model_len:
                return f"the positions of its media reach beyond this node's limit of {self.ready.max_model_len}"
        return None

    async def _receive(self) -> None:
        while True:
            for event in self._decoder.decode(await self._events.recv()):
                if isinstance(event, messages.SequenceMessage):
                    self._deliver(event)
                elif isinstance(event, messages.Ready | messages.Failed):
                    if not self._started.done():  # Each rank that fails says so.
                        self._started.set_result(event)
                else:
                    if isinstance(event, messages.Load):
                        self.load = event
                    self.on_status(event)
            await asyncio.sleep(0)  # `recv` does not yield while messages are queued.

    def _deliver(self, event: messages.SequenceEvent) -> None:
        if listener := self._listeners.get(event.id):
            listener(event)

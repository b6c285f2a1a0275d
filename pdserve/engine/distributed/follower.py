"""A rank other than 0. It does to its shard what the leader does to its own, and replies when it has."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

import msgspec

from pdserve.engine.backends.base import Backend
from pdserve.engine.distributed import commands
from pdserve.engine.distributed.block_tables import StepDelta, TableMirror
from pdserve.engine.distributed.blocks import RankBlocks
from pdserve.engine.distributed.futures import error_of
from pdserve.engine.vitals import GRACE_S, IDLE_TICK_S, Vitals


class Follower:
    """The main thread launches steps, which can take as long as running them.

    So a second thread receives the commands, and itself carries out those that concern blocks.
    """

    def __init__(self, backend: Backend, blocks: RankBlocks, channel: commands.Channel, vitals: Vitals) -> None:
        self._backend = backend
        self._blocks = blocks
        self._channel = channel
        self._vitals = vitals
        self._tables = TableMirror()
        # This holds steps with their request ids. Other threads put an error here to end the rank.
        self._steps: SimpleQueue[tuple[int, StepDelta] | BaseException] = SimpleQueue()
        self._pending: dict[int, Future[Any]] = {}  # The work on blocks that is under way, by request id.

    def run(self) -> NoReturn:
        self._send(commands.Started(rank_card=self._blocks.rank_card, gpus=self._backend.gpus))
        threading.Thread(target=self._receive_commands, name="commands", daemon=True).start()
        while True:
            task = self._steps.get()
            if isinstance(task, BaseException):
                raise task
            request_id, delta = task
            result = self._backend.launch(self._tables.decode(delta))
            self._when_done(result, partial(self._reply_to_step, request_id))

    def _receive_commands(self) -> None:
        try:
            while True:
                # The leader's own deadline covers steps. This one shows a rank that froze while idle or reading.
                self._vitals.expect_progress_within(GRACE_S)
                message = self._channel.receive(commands.Command, timeout_s=IDLE_TICK_S)
                if message is not None:
                    request_id, command = message
                    self._handle(request_id, command)
        except BaseException as error:
            self._steps.put(error)

    def _handle(self, request_id: int, command: commands.Request | commands.Notification) -> None:
        match command:
            case commands.Run():
                self._steps.put((request_id, command.delta))
            case commands.Read():
                read = self._blocks.read(command.card, command.key, command.source, command.target)
                self._reply_when_done(request_id, read)
            case commands.Connect():
                self._reply_when_done(request_id, self._blocks.connect(command.card))
            case commands.Swap():
                self._reply_when_done(request_id, self._blocks.swap(command.to_host, command.blocks, command.slots))
            case commands.Grant():
                self._blocks.grant(command.key, command.blocks)
                self._send(commands.Reply(request_id))
            case commands.Revoke():
                self._blocks.revoke(command.key)
            case commands.Poison():
                self._blocks.poison(command.block)
            case commands.CancelRead():
                if future := self._pending.get(command.request_id):
                    future.cancel()

    def _send(self, message: commands.Started | commands.Reply) -> None:
        self._channel.send(msgspec.msgpack.encode(message))

    def _when_done(self, future: Future[Any], callback: Callable[[Future[Any]], None]) -> None:
        """A callback that fails ends the rank, because the leader would otherwise wait for its reply for ever."""

        def run_callback(_: Future[Any]) -> None:
            try:
                callback(future)
            except BaseException as error:
                self._steps.put(error)

        future.add_done_callback(run_callback)

    def _reply_to_step(self, request_id: int, future: Future[Any]) -> None:
        # After a failed step the ranks' collectives never match again, so the error is raised and ends the node.
        future.result()
        self._send(commands.Reply(request_id))

    def _reply_when_done(self, request_id: int, future: Future[Any]) -> None:
        def reply(_: Future[Any]) -> None:
            del self._pending[request_id]
            error = error_of(future)
            if error:
                self._send(commands.Reply(request_id, error=str(error) or repr(error)))
            else:
                self._send(commands.Reply(request_id, result=future.result()))

        self._pending[request_id] = future
        self._when_done(future, reply)

"""A rank other than 0: does to its shard what the leader does to its own, and says when it has."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

from msgspec.msgpack import encode

from pdserve.engine.backends.base import Backend
from pdserve.engine.distributed import commands as o
from pdserve.engine.distributed.blocks import RankBlocks
from pdserve.engine.distributed.futures import error_of
from pdserve.engine.step import Step
from pdserve.engine.vitals import GRACE_S, IDLE_TICK_S, Vitals


class Follower:
    """Launching a step can take as long as the step, so a second thread takes the orders and serves those on blocks."""

    def __init__(self, backend: Backend, blocks: RankBlocks, line: o.Channel, vitals: Vitals) -> None:
        self._backend = backend
        self._blocks = blocks
        self._line = line
        self._vitals = vitals
        self._steps: SimpleQueue[tuple[int, Step] | BaseException] = SimpleQueue()
        self._unfinished: dict[int, Future[Any]] = {}

    def run(self) -> NoReturn:
        self._line.send(encode(o.Started(self._blocks.holder, self._backend.gpus)))
        threading.Thread(target=self._take_orders, name="orders", daemon=True).start()
        while not isinstance(task := self._steps.get(), BaseException):
            number, step = task
            self._when_done(self._backend.launch(step), partial(self._step_done, number))
        raise task

    def _take_orders(self) -> None:
        try:
            while True:
                # The leader's own deadline covers steps. This one shows a rank that froze while idle or reading.
                self._vitals.expect_progress_within(GRACE_S)
                if self._line.wait(IDLE_TICK_S):
                    self._obey(*self._line.receive(o.Order))
        except BaseException as error:
            self._steps.put(error)

    def _obey(self, number: int, order: o.Question | o.Notice) -> None:
        match order:
            case o.Run():
                self._steps.put((number, order.step))
            case o.Read():
                self._answer_later(number, self._blocks.read(order.card, order.key, order.source, order.target))
            case o.Connect():
                self._answer_later(number, self._blocks.connect(order.card))
            case o.Swap():
                self._answer_later(number, self._blocks.swap(order.to_host, order.blocks, order.slots))
            case o.Grant():
                self._blocks.grant(order.key, order.blocks)
                self._line.send(encode(o.Done(number)))
            case o.Revoke():
                self._blocks.revoke(order.key)
            case o.Poison():
                self._blocks.poison(order.block)
            case o.Abandon():
                if future := self._unfinished.get(order.number):
                    future.cancel()

    def _when_done(self, future: Future[Any], callback: Callable[[Future[Any]], None]) -> None:
        """A callback that fails ends the rank, since the leader would wait for its answer for ever."""

        def run(_: Future[Any]) -> None:
            try:
                callback(future)
            except BaseException as error:
                self._steps.put(error)

        future.add_done_callback(run)

    def _step_done(self, number: int, future: Future[Any]) -> None:
        future.result()  # After a failed step the ranks are out of step for good, so the node ends.
        self._line.send(encode(o.Done(number)))

    def _answer_later(self, number: int, future: Future[Any]) -> None:
        def answer(_: Future[Any]) -> None:
            del self._unfinished[number]
            error = error_of(future)
            done = o.Done(number, error=str(error) or repr(error)) if error else o.Done(number, future.result())
            self._line.send(encode(done))

        self._unfinished[number] = future
        self._when_done(future, answer)

"""Rank 0's backend and blocks, which have every follower do the same, and finish only when all have."""

import itertools
import os
import threading
import traceback
from concurrent.futures import Future
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from msgspec.msgpack import encode
from numpy.typing import NDArray

from kvtransfer import Transfer, TransferError
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.distributed import commands as o
from pdserve.engine.distributed.blocks import RankBlocks, add_transfers, name_paths, node_card
from pdserve.engine.distributed.futures import Joined
from pdserve.engine.step import Step, StepOutput


class Followers:
    def __init__(self, lines: list[o.Channel]) -> None:
        """Waits until all have loaded their shards."""
        self.started: list[o.Started] = [line.receive(o.Started) for line in lines]
        self._lines = lines
        self._numbers = itertools.count(1)
        self._unanswered: dict[tuple[int, int], Future[Any]] = {}  # by rank and number
        for rank, line in enumerate(lines, 1):
            threading.Thread(target=self._take_answers, args=(rank, line), name=f"rank-{rank}", daemon=True).start()

    def ask(self, question: o.Question) -> tuple[int, list[Future[Any]]]:
        """Returns the order's number, and each follower's answer."""
        number = next(self._numbers)
        answers = [Future[Any]() for _ in self._lines]
        for rank, answer in enumerate(answers, 1):
            answer.set_running_or_notify_cancel()  # Only the follower knows whether it has begun.
            self._unanswered[rank, number] = answer
        self._send((number, question))
        return number, answers

    def tell(self, notice: o.Notice) -> None:
        self._send((0, notice))

    def _send(self, order: o.Order) -> None:
        data = encode(order)
        for line in self._lines:
            line.send(data)

    def _take_answers(self, rank: int, line: o.Channel) -> None:
        try:
            while True:
                done: o.Done = line.receive(o.Done)
                answer = self._unanswered.pop((rank, done.number))
                if done.error:
                    answer.set_exception(TransferError(f"rank {rank}: {done.error}"))
                else:
                    answer.set_result(done.result)
        except Exception:  # Without this thread no step would finish again, so the engine ends.
            traceback.print_exc()
            os._exit(1)


class LeadingBackend(Backend):
    def __init__(self, own: Backend, followers: Followers) -> None:
        self._own = own
        self._followers = followers
        self.name = own.name
        self.dtype = own.dtype
        self.weights = own.weights
        self.capacity = own.capacity
        self.pool = own.pool
        self.depth = own.depth
        self.gpus = own.gpus + [gpu for started in followers.started for gpu in started.gpus]

    def forward(self, step: Step) -> None:
        _, self._answers = self._followers.ask(o.Run(step))
        self._own.forward(step)

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        # If the step fails here, the followers wait in a collective for ever.
        return Joined([self._own.sample(edits), *self._answers], itemgetter(0), fails_fast=True)

    def logits(self, step: Step) -> NDArray[np.float32]:
        _, answers = self._followers.ask(o.Run(step))
        logits = self._own.logits(step)
        for answer in answers:
            answer.result()
        return logits


class LeadingBlocks:
    def __init__(self, own: RankBlocks, followers: Followers) -> None:
        self._own = own
        self._followers = followers
        self.card = node_card([own.holder, *(started.holder for started in followers.started)])

    def read(self, card: bytes, key: bytes, source: list[int], target: list[int]) -> Future[Transfer]:
        number, answers = self._followers.ask(o.Read(card, key, source, target))
        parts = [self._own.read(card, key, source, target), *answers]
        return Joined(parts, partial(add_transfers, duration=max), partial(self._followers.tell, o.Abandon(number)))

    def connect(self, card: bytes) -> Future[str]:
        _, answers = self._followers.ask(o.Connect(card))
        return Joined([self._own.connect(card), *answers], name_paths)

    def grant(self, key: bytes, blocks: list[int]) -> None:
        """Waits, because the borrower is told next, and may ask any rank at once."""
        _, answers = self._followers.ask(o.Grant(key, blocks))
        self._own.grant(key, blocks)
        for answer in answers:
            answer.result()

    def revoke(self, key: bytes) -> None:
        """Need not wait: only a later order can make a follower write those blocks again."""
        self._followers.tell(o.Revoke(key))
        self._own.revoke(key)

    def swap(self, to_host: bool, blocks: list[int], slots: list[int]) -> Future[None]:
        _, answers = self._followers.ask(o.Swap(to_host, blocks, slots))
        return Joined([self._own.swap(to_host, blocks, slots), *answers], itemgetter(0))

    def poison(self, block: int) -> None:
        self._followers.tell(o.Poison(block))
        self._own.poison(block)

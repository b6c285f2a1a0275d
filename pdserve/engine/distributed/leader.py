"""Rank 0's backend and blocks. They pass each call on to every follower, and finish only when all ranks have."""

import itertools
import os
import threading
import traceback
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvtransfer import Transfer, TransferError
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.step_output import LogitsEdits
from pdserve.engine.distributed import commands
from pdserve.engine.distributed.block_tables import TableSender
from pdserve.engine.distributed.blocks import RankBlocks, merge_paths, merge_transfers, node_card
from pdserve.engine.distributed.futures import JoinedFuture
from pdserve.engine.step import Step, StepOutput

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _SentRequest:
    id: int
    replies: list[Future[Any]]  # There is one for each follower.

    def wait(self) -> None:
        for reply in self.replies:
            reply.result()


class Followers:
    """Broadcasts commands to the followers, and turns their replies into futures."""

    def __init__(self, channels: list[commands.Channel]) -> None:
        """Waits until every follower has loaded its shard."""
        self.started: list[commands.Started] = [channel.receive(commands.Started) for channel in channels]
        self._channels = channels
        self._request_ids = itertools.count(1)
        self._pending: dict[tuple[int, int], Future[Any]] = {}  # By rank and request id.
        for rank, channel in enumerate(channels, start=1):
            thread = threading.Thread(target=self._receive, args=(rank, channel), name=f"rank-{rank}", daemon=True)
            thread.start()

    def request(self, request: commands.Request) -> _SentRequest:
        request_id = next(self._request_ids)
        replies = [Future[Any]() for _ in self._channels]
        for rank, reply in enumerate(replies, start=1):
            # Only the follower knows whether it has begun, so this future must not be cancellable.
            reply.set_running_or_notify_cancel()
            self._pending[rank, request_id] = reply
        self._broadcast((request_id, request))
        return _SentRequest(id=request_id, replies=replies)

    def notify(self, notification: commands.Notification) -> None:
        self._broadcast((0, notification))

    def _broadcast(self, command: commands.Command) -> None:
        data = msgspec.msgpack.encode(command)
        for channel in self._channels:
            channel.send(data)

    def _receive(self, rank: int, channel: commands.Channel) -> None:
        try:
            while True:
                reply: commands.Reply = channel.receive(commands.Reply)
                future = self._pending.pop((rank, reply.request_id))
                if reply.error:
                    future.set_exception(TransferError(f"rank {rank}: {reply.error}"))
                else:
                    future.set_result(reply.result)
        except Exception:
            # Without this thread no step would finish again, so the engine ends.
            traceback.print_exc()
            os._exit(1)


class LeadingBackend(Backend):
    def __init__(self, local: Backend, followers: Followers) -> None:
        self._local = local
        self._followers = followers
        self._tables = TableSender()
        self._step_replies: list[Future[Any]] = []  # These are the followers' replies to the latest step.
        self.name = local.name
        self.dtype = local.dtype
        self.weights = local.weights
        self.capacity = local.capacity
        self.pool = local.pool
        self.depth = local.depth
        self.gpus = local.gpus + [gpu for started in followers.started for gpu in started.gpus]

    def forward(self, step: Step) -> None:
        self._step_replies = self._send_step(step).replies
        self._local.forward(step)

    def sample(self, edits: LogitsEdits) -> Future[StepOutput]:
        # If the step fails on this rank, the followers wait in a collective for ever, so we must not wait for them.
        parts = [self._local.sample(edits), *self._step_replies]
        return JoinedFuture(parts, combine=_result_of_leader, fail_fast=True)

    def logits(self, step: Step) -> NDArray[np.float32]:
        request = self._send_step(step)
        logits = self._local.logits(step)
        request.wait()
        return logits

    def _send_step(self, step: Step) -> _SentRequest:
        return self._followers.request(commands.Run(self._tables.encode(step)))


class LeadingBlocks:
    def __init__(self, local: RankBlocks, followers: Followers) -> None:
        self._local = local
        self._followers = followers
        self.card = node_card([local.rank_card, *(started.rank_card for started in followers.started)])

    def read(self, card: bytes, key: bytes, source: list[int], target: list[int]) -> Future[Transfer]:
        request = self._followers.request(commands.Read(card=card, key=key, source=source, target=target))
        parts = [self._local.read(card, key, source, target), *request.replies]
        # The ranks read in parallel, so the read takes as long as its slowest rank.
        return JoinedFuture(
            parts,
            combine=partial(merge_transfers, merge_durations=max),
            on_cancel=lambda: self._followers.notify(commands.CancelRead(request.id)),
        )

    def connect(self, card: bytes) -> Future[str]:
        request = self._followers.request(commands.Connect(card))
        return JoinedFuture([self._local.connect(card), *request.replies], combine=merge_paths)

    def grant(self, key: bytes, blocks: list[int]) -> None:
        """Waits for every rank, because the borrower is told next, and may read from any rank at once."""
        request = self._followers.request(commands.Grant(key=key, blocks=blocks))
        self._local.grant(key, blocks)
        request.wait()

    def revoke(self, key: bytes) -> None:
        """Need not wait for the followers, because only a later command can make one write those blocks again."""
        self._followers.notify(commands.Revoke(key))
        self._local.revoke(key)

    def swap(self, to_host: bool, blocks: list[int], slots: list[int]) -> Future[None]:
        request = self._followers.request(commands.Swap(to_host=to_host, blocks=blocks, slots=slots))
        return JoinedFuture([self._local.swap(to_host, blocks, slots), *request.replies], combine=_result_of_leader)

    def poison(self, block: int) -> None:
        self._followers.notify(commands.Poison(block))
        self._local.poison(block)


def _result_of_leader(results: list[T]) -> T:
    return results[0]

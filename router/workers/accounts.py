"""Gives workers the accounts, which the first process holds so that limits and stored responses are the router's."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import grpc
import msgspec

from pdserve.common.wire.channels import Context, describe
from pdserve.router.accounts.accounts import Accounts
from pdserve.router.accounts.limits import Verdict
from pdserve.router.workers import worker_pb2 as pb
from pdserve.router.workers import worker_pb2_grpc

log = logging.getLogger(__name__)


_VERDICT_DECODER: msgspec.json.Decoder[Verdict | None] = msgspec.json.Decoder(Verdict | None)


@dataclass
class _Batch:
    message: pb.Batch = field(default_factory=pb.Batch)
    debt_callbacks: list[Callable[[float], None]] = field(default_factory=list)  # one for each charge
    verdicts: list[asyncio.Future[Verdict | None]] = field(default_factory=list)  # one for each admission


class RemoteAccounts:
    """A worker's `Accounts`. Each method calls the first process.

    A call costs that process far more than an admission does, and all workers share it. So only one batch of charges
    and admissions is under way at a time, and those that come meanwhile form the next.
    """

    def __init__(self, channel: grpc.aio.Channel, *, needs_key: bool) -> None:
        self.needs_key = needs_key
        self._stub = worker_pb2_grpc.AccountsStub(channel)  # type: ignore[no-untyped-call]
        self._next_batch: _Batch | None = None
        self._sender: asyncio.Task[None] | None = None

    async def admit(self, digest: str, counted: bool) -> Verdict | None:
        verdict: asyncio.Future[Verdict | None] = asyncio.get_running_loop().create_future()
        batch = self._open_batch()
        batch.message.admissions.add(digest=digest, counted=counted)
        batch.verdicts.append(verdict)
        return await verdict

    def charge(self, digest: str, tokens: int, on_debt: Callable[[float], None]) -> None:
        batch = self._open_batch()
        batch.message.charges.add(digest=digest, tokens=tokens)
        batch.debt_callbacks.append(on_debt)

    async def save(self, digest: str, response_id: str, value: bytes) -> None:
        key = pb.ResponseKey(digest=digest, response_id=response_id)
        await self._stub.Save(pb.SaveRequest(key=key, value=value))

    async def load(self, digest: str, response_id: str) -> bytes | None:
        reply: pb.LoadReply = await self._stub.Load(pb.ResponseKey(digest=digest, response_id=response_id))
        return reply.value if reply.HasField("value") else None

    async def delete(self, digest: str, response_id: str) -> bool:
        reply: pb.DeleteReply = await self._stub.Delete(pb.ResponseKey(digest=digest, response_id=response_id))
        return reply.existed

    async def flush(self) -> None:
        """Waits until the first process has every charge so far, so that a worker that exits loses none."""
        if self._sender:
            await self._sender

    def _open_batch(self) -> _Batch:
        """Returns the batch that will be sent next."""
        if self._next_batch is None:
            self._next_batch = _Batch()
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_batches())
        return self._next_batch

    async def _send_batches(self) -> None:
        while batch := self._next_batch:
            self._next_batch = None
            await self._send(batch)

    async def _send(self, batch: _Batch) -> None:
        try:
            reply: pb.BatchReply = await self._stub.ChargeAndAdmit(batch.message)
        except grpc.RpcError as error:
            log.warning("the first process did not charge or admit keys: %s", describe(error))
            for verdict in batch.verdicts:
                if not verdict.cancelled():
                    verdict.set_exception(error)
            return
        for on_debt, debt_s in zip(batch.debt_callbacks, reply.debts_s, strict=True):
            on_debt(debt_s)
        for verdict, encoded in zip(batch.verdicts, reply.verdicts, strict=True):
            if not verdict.cancelled():
                verdict.set_result(_VERDICT_DECODER.decode(encoded))


class AccountsService(worker_pb2_grpc.AccountsServicer):
    """The first process's side of `RemoteAccounts`."""

    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts

    async def ChargeAndAdmit(self, batch: pb.Batch, context: Context) -> pb.BatchReply:
        debts_s = [self._charge(charge) for charge in batch.charges]
        verdicts = await asyncio.gather(
            *(self._accounts.admit(admission.digest, admission.counted) for admission in batch.admissions)
        )
        return pb.BatchReply(debts_s=debts_s, verdicts=[msgspec.json.encode(verdict) for verdict in verdicts])

    async def Save(self, request: pb.SaveRequest, context: Context) -> pb.Empty:
        await self._accounts.save(request.key.digest, request.key.response_id, request.value)
        return pb.Empty()

    async def Load(self, request: pb.ResponseKey, context: Context) -> pb.LoadReply:
        return pb.LoadReply(value=await self._accounts.load(request.digest, request.response_id))

    async def Delete(self, request: pb.ResponseKey, context: Context) -> pb.DeleteReply:
        return pb.DeleteReply(existed=await self._accounts.delete(request.digest, request.response_id))

    def _charge(self, charge: pb.Batch.Charge) -> float:
        # The first process's own accounts report the debt before they return, unless the key is unknown.
        debts_s: list[float] = []
        self._accounts.charge(charge.digest, charge.tokens, debts_s.append)
        return max(debts_s, default=0.0)

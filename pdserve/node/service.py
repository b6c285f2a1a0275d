"""The node's gRPC service: checks each caller, then hands the call to the role that serves it."""

from collections.abc import AsyncIterator

from pdserve.common.registry.records import Member
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire import node_pb2_grpc
from pdserve.common.wire.channels import Context, Credentials
from pdserve.decode_node.borrower import Borrower
from pdserve.decode_node.session import Session
from pdserve.engine.client import EngineClient
from pdserve.node.media import MediaFetcher
from pdserve.node.reports import Reporter
from pdserve.prefill_node.lender import Lender


class NodeService(node_pb2_grpc.NodeServicer):
    """A node serves whatever it is sent, in any role, since a router's view of the roles may be stale."""

    def __init__(
        self, member: Member, credentials: Credentials, engine: EngineClient, borrower: Borrower, reporter: Reporter
    ) -> None:
        self._member = member
        self._credentials = credentials
        self._engine = engine
        self._borrower = borrower
        self._reporter = reporter
        self._media = MediaFetcher(engine)
        self._lender = Lender(engine, borrower.borrow, self._media.fetch)

    async def Generate(self, commands: AsyncIterator[pb.Commands], context: Context) -> None:
        await self._credentials.admit(context, self._member)
        await Session(self._engine, self._borrower, self._media.fetch).serve(commands, context)

    async def Watch(self, _: AsyncIterator[pb.WatchRequest], context: Context) -> None:
        await self._credentials.admit(context, self._member)
        await self._reporter.serve(context)

    async def Media(self, pieces: AsyncIterator[pb.MediaPiece], context: Context) -> None:
        await self._credentials.admit(context, self._member)
        await self._media.serve(pieces, context)

    async def Borrow(self, _: AsyncIterator[pb.BorrowerMessage], context: Context) -> None:
        await self._credentials.admit(context, self._member)
        await self._lender.lend(context)

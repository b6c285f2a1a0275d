"""The node's gRPC service: checks each caller, then hands the call to the role that serves it."""

from collections.abc import AsyncIterator

from decode_node.borrower import Borrower
from decode_node.session import Session
from pdcluster.wire import node_pb2 as pb
from pdcluster.wire import node_pb2_grpc
from pdcluster.wire.channels import Context, Credentials
from pdengine.client import EngineClient
from pdnode.reports import Reporter
from prefill_node.lender import Lender


class NodeService(node_pb2_grpc.NodeServicer):
    """A node serves whatever it is sent, in any role, since a router's view of the roles may be stale."""

    def __init__(
        self, node_id: str, credentials: Credentials, engine: EngineClient, borrower: Borrower, reporter: Reporter
    ) -> None:
        self._node_id, self._credentials = node_id, credentials
        self._engine, self._borrower, self._reporter = engine, borrower, reporter
        self._lender = Lender(engine, borrower.borrow)

    async def Generate(self, orders: AsyncIterator[pb.Orders], context: Context) -> None:
        await self._credentials.admit(context, self._node_id)
        await Session(self._engine, self._borrower).serve(orders, context)

    async def Watch(self, _: pb.WatchRequest, context: Context) -> None:
        await self._credentials.admit(context, self._node_id)
        await self._reporter.serve(context)

    async def Borrow(self, _: AsyncIterator[pb.BorrowerMessage], context: Context) -> None:
        await self._credentials.admit(context, self._node_id)
        await self._lender.lend(context)

"""The `Store` over etcd's v3 gRPC API, with failover between servers and a watch that outlasts outages."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import grpc
from aetcd import rpc  # type: ignore[import-untyped]

from pdserve.common.errors import UserError
from pdserve.common.registry.etcd_endpoints import is_loopback, parse_endpoint, tls_credentials
from pdserve.common.registry.etcd_server import Server, ServerError, key_range, values_of
from pdserve.common.registry.store import RegistryError

log = logging.getLogger(__name__)

CALL_TIMEOUT_S = 5.0
MAX_RETRY_DELAY_S = 1.0


class EtcdStore:
    """Stays with one of the comma-separated `endpoints` until it fails. Make it inside a running loop."""

    def __init__(
        self,
        endpoints: str,
        *,
        user: str | None = None,
        password: str | None = None,
        ca_file: str | None = None,
        cert_file: str | None = None,
        key_file: str | None = None,
    ) -> None:
        if bool(user) != bool(password):
            raise UserError("an etcd user and password must be given together")
        login = rpc.AuthenticateRequest(name=user, password=password) if user else None
        parsed = [parse_endpoint(endpoint.strip()) for endpoint in endpoints.split(",")]
        credentials = tls_credentials(ca_file, cert_file, key_file)
        self._servers: list[Server] = []
        # The endpoints at which others may read what we store, on the wire or by asking for it.
        self.exposed_endpoints: list[str] = []
        for address, is_https in parsed:
            uses_tls = is_https or ca_file or cert_file
            self._servers.append(Server(address, credentials if uses_tls else None, login))
            is_private = is_loopback(address) or (uses_tls and (user or cert_file))
            if not is_private:
                self.exposed_endpoints.append(address)
        self._current = self._servers[0]
        self._name = "etcd at " + ",".join(server.address for server in self._servers)

    async def get(self, key: str) -> bytes | None:
        found = await self._call(rpc.RangeRequest(key=key.encode()))
        return found.kvs[0].value if found.kvs else None

    async def list(self, prefix: str) -> dict[str, bytes]:
        return values_of(await self._call(rpc.RangeRequest(**key_range(prefix))))

    async def put(self, key: str, value: bytes, lease: int = 0) -> None:
        await self._call(rpc.PutRequest(key=key.encode(), value=value, lease=lease))

    async def create(self, key: str, value: bytes, lease: int = 0) -> bytes:
        put = rpc.RequestOp(request_put=rpc.PutRequest(key=key.encode(), value=value, lease=lease))
        get = rpc.RequestOp(request_range=rpc.RangeRequest(key=key.encode()))
        response = await self._call(rpc.TxnRequest(compare=[_is_absent(key)], success=[put], failure=[get]))
        if response.succeeded:
            return value
        return bytes(response.responses[0].response_range.kvs[0].value)

    async def replace(self, key: str, value: bytes, expected: bytes) -> bool:
        has_expected = rpc.Compare(key=key.encode(), target=rpc.Compare.VALUE, result=rpc.Compare.EQUAL, value=expected)
        put = rpc.RequestOp(request_put=rpc.PutRequest(key=key.encode(), value=value, ignore_lease=True))
        response = await self._call(rpc.TxnRequest(compare=[has_expected], success=[put]))
        # A request that was sent twice fails the second time because it succeeded the first.
        return response.succeeded or await self.get(key) == value

    async def grant(self, ttl_s: int) -> int:
        response = await self._call(rpc.LeaseGrantRequest(TTL=ttl_s))
        return int(response.ID)

    async def refresh(self, lease: int) -> bool:
        response = await self._call(rpc.LeaseKeepAliveRequest(ID=lease))
        return bool(response.TTL > 0)

    async def revoke(self, lease: int) -> None:
        try:
            await self._call(rpc.LeaseRevokeRequest(ID=lease))
        except RegistryError as error:
            cause = error.__cause__
            is_already_gone = isinstance(cause, ServerError) and cause.code is grpc.StatusCode.NOT_FOUND
            if not is_already_gone:
                raise

    async def watch(self, prefix: str) -> AsyncGenerator[Mapping[str, bytes], None]:
        # A watch that broke starts again with a fresh list. Resuming from a revision would be cheaper, but is wrong if
        # etcd lost its data and has since counted past that revision, which a client cannot tell.
        last_view = None
        failures = 0
        while True:
            server = self._current
            try:
                async with aclosing(server.follow(prefix)) as views:
                    async for view in views:
                        if failures:
                            log.info("watching %s on %s again", prefix, server.address)
                        failures = 0
                        if view != last_view:
                            last_view = view
                            yield view
            except ServerError as failure:
                if not failures:
                    log.warning("cannot watch %s on %s, and will keep trying: %s", prefix, server.address, failure)
                failures += 1
                self._move_on_from(server)
            await asyncio.sleep(min(0.1 * failures, MAX_RETRY_DELAY_S) * random.uniform(0.5, 1))

    async def close(self) -> None:
        for server in self._servers:
            await server.close()

    async def _call(self, request: Any) -> Any:
        """Tries the servers in turn. Any of our requests may be sent twice: at worst an unused lease expires."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + CALL_TIMEOUT_S
        first = self._servers.index(self._current)
        causes = []
        # A lone server gets a second try, as the first may only have found a dead connection or log-in.
        for attempt in range(max(2, len(self._servers))):
            server = self._servers[(first + attempt) % len(self._servers)]
            try:
                return await server.call(request, deadline - loop.time())
            except ServerError as failure:
                if failure.is_refusal:
                    raise RegistryError(f"{self._name} refused: {failure}") from failure
                causes.append(str(failure))
                self._move_on_from(server)
            if loop.time() >= deadline:
                break
        raise RegistryError(f"cannot reach {self._name}: {'; '.join(dict.fromkeys(causes))}")

    def _move_on_from(self, server: Server) -> None:
        if self._current is server:
            self._current = self._servers[(self._servers.index(server) + 1) % len(self._servers)]


def _is_absent(key: str) -> Any:
    return rpc.Compare(key=key.encode(), target=rpc.Compare.CREATE, result=rpc.Compare.EQUAL, create_revision=0)

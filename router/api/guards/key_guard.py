"""Guards the model's routes with keys and their limits, and tells the routes who is calling."""

from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.router.accounts.accounts import Accounts
from pdserve.router.accounts.keys import digest_of, tenant_of
from pdserve.router.accounts.limits import Verdict
from pdserve.router.accounts.meter import TokenMeter
from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.auth import bearer_of, unknown_key
from pdserve.router.api.guards.caller import Caller
from pdserve.router.api.guards.memory import BYTES_PER_REQUEST, Lease, RequestMemory
from pdserve.router.api.guards.rate_limits import over_limit
from pdserve.router.api.sending.connection import ON_ADMITTED, SEND_BYTES, count_head_bytes, send_in_slices
from pdserve.router.text.threads import current_tenant

MODEL_PATHS = ("/v1/", "/tokenize", "/detokenize")

_ANYONE = Verdict(name="", admitted=True, standings={}, cache_scope="")


class KeyGuard:
    """Middleware in plain ASGI, which adds next to nothing to a stream's chunks."""

    def __init__(self, app: ASGIApp, accounts: Accounts, memory: RequestMemory) -> None:
        self._app = app
        self._accounts = accounts
        self._memory = memory
        self._meters: dict[tuple[object, ...], TokenMeter] = {}  # by digest and limits, as the buckets are

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").startswith(MODEL_PATHS):
            return await self._app(scope, receive, send)
        digest = ""
        verdict: Verdict | None = _ANYONE
        if self._accounts.needs_key:
            digest = digest_of(bearer_of(Headers(scope=scope)))
            verdict = await self._accounts.admit(digest, counted=scope["method"] == "POST")
        if verdict is None:
            return await unknown_key().response()(scope, receive, send)
        headers = _limit_headers(verdict)
        if not verdict.admitted:
            return await _refusal(verdict, headers)(scope, receive, send)

        async def send_as_admitted(message: Message) -> None:
            if headers and message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *Headers(headers).raw]
            if len(message.get("body", b"")) > SEND_BYTES:
                await send_in_slices(send, message)
            else:
                await send(message)

        tenant = tenant_of(digest)
        caller = Caller(digest, tenant, verdict.cache_scope, self._meter(digest, verdict), Lease(self._memory, tenant))
        try:
            caller.memory.take(BYTES_PER_REQUEST + count_head_bytes(scope))
        except ApiError as error:
            return await error.response()(scope, receive, send)
        scope.setdefault("state", {})["caller"] = caller
        current_tenant.set(tenant)
        if on_admitted := scope.get(ON_ADMITTED):
            on_admitted()
        try:
            return await self._app(scope, receive, send_as_admitted)
        finally:
            caller.memory.release()

    def _meter(self, digest: str, verdict: Verdict) -> TokenMeter | None:
        if (standing := verdict.standings.get("tokens")) is None:
            return None
        name = (digest, *(each.limit for each in verdict.standings.values()))
        if name not in self._meters:
            self._meters[name] = TokenMeter(standing.limit, partial(self._accounts.charge, digest))
        meter = self._meters[name]
        meter.learn_debt(standing.reset_s)
        return meter


def _limit_headers(verdict: Verdict) -> dict[str, str]:
    headers = {}
    for kind, standing in verdict.standings.items():
        headers[f"x-ratelimit-limit-{kind}"] = str(standing.limit)
        headers[f"x-ratelimit-remaining-{kind}"] = str(standing.remaining)
        headers[f"x-ratelimit-reset-{kind}"] = f"{standing.reset_s:.3f}s"
    return headers


def _refusal(verdict: Verdict, headers: dict[str, str]) -> ASGIApp:
    kind, standing = max(verdict.standings.items(), key=lambda each: each[1].wait_s)
    response = over_limit(verdict.name, kind, standing.limit, standing.wait_s).response()
    response.headers.update(headers)
    return response

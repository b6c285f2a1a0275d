"""Guards the model's routes with API keys and their limits, and tells the routes who is calling."""

from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.router.accounts.accounts import Accounts
from pdserve.router.accounts.keys import digest_of, tenant_of
from pdserve.router.accounts.limits import Verdict
from pdserve.router.accounts.meter import TokenMeter
from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.auth import api_key_of, unknown_key
from pdserve.router.api.guards.memory import BYTES_PER_REQUEST, MemoryReservation, RequestMemory
from pdserve.router.api.guards.rate_limits import over_limit
from pdserve.router.api.media.attachments import Attachments
from pdserve.router.api.sending.connection import MAX_SEND_BYTES, ON_ADMITTED, count_head_bytes, send_in_slices
from pdserve.router.text.threads import current_tenant

MODEL_PATHS = ("/v1/", "/tokenize", "/detokenize")

_NO_KEY_REQUIRED = Verdict(name="", admitted=True, standings={}, cache_scope="")


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request, as far as the routes need to know."""

    digest: str  # The digest of the API key. It is empty if no key is required.
    tenant: int
    cache_scope: str  # Keys with the same scope may share cached prefixes.
    meter: TokenMeter | None  # None if the key has no limit on tokens.
    memory: MemoryReservation  # The memory that this request holds.
    attachments: Attachments = field(default_factory=Attachments)  # The base64 that was taken out of its JSON.

    def cache_salt(self, client_salt: str) -> str:
        """Joins the key's scope and the request's own salt."""
        if not self.cache_scope and not client_salt:
            return ""
        # The scope's length comes first, so that no salt from a client can imitate another scope.
        return f"{len(self.cache_scope)} {self.cache_scope}{client_salt}"


def caller_of(http: Request) -> Caller:
    caller: Caller = http.scope["state"]["caller"]
    return caller


class KeyGuard:
    """Middleware written in plain ASGI, so that it adds almost nothing to the cost of a stream's chunks."""

    def __init__(self, app: ASGIApp, accounts: Accounts, memory: RequestMemory) -> None:
        self._app = app
        self._accounts = accounts
        self._memory = memory
        # There is a meter for each digest and set of limits, as there is a bucket. A meter lives only while a request
        # or an unsent charge refers to it. The next one learns the bucket's debt from its first verdict.
        self._meters: WeakValueDictionary[tuple[object, ...], TokenMeter] = WeakValueDictionary()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if not path.startswith(MODEL_PATHS):
            return await self._app(scope, receive, send)
        digest = ""
        verdict: Verdict | None = _NO_KEY_REQUIRED
        if self._accounts.needs_key:
            digest = digest_of(api_key_of(Headers(scope=scope)))
            verdict = await self._accounts.admit(digest, counted=scope["method"] == "POST")
        if verdict is None:
            return await unknown_key().response(path)(scope, receive, send)
        headers = _rate_limit_headers(verdict)
        if not verdict.admitted:
            return await _rate_limit_response(verdict, headers, path)(scope, receive, send)

        tenant = tenant_of(digest)
        caller = Caller(
            digest=digest,
            tenant=tenant,
            cache_scope=verdict.cache_scope,
            meter=self._meter_for(digest, verdict),
            memory=MemoryReservation(self._memory, tenant),
        )
        try:
            caller.memory.reserve(BYTES_PER_REQUEST + count_head_bytes(scope))
        except ApiError as error:
            return await error.response(path)(scope, receive, send)
        scope.setdefault("state", {})["caller"] = caller
        current_tenant.set(tenant)
        if on_admitted := scope.get(ON_ADMITTED):
            on_admitted()

        async def send_with_headers(message: Message) -> None:
            if headers and message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *Headers(headers).raw]
            if len(message.get("body", b"")) > MAX_SEND_BYTES:
                await send_in_slices(send, message)
            else:
                await send(message)

        try:
            return await self._app(scope, receive, send_with_headers)
        finally:
            caller.memory.release()
            # An idle connection keeps its last scope, which must not keep the meter alive.
            del scope["state"]["caller"]

    def _meter_for(self, digest: str, verdict: Verdict) -> TokenMeter | None:
        token_standing = verdict.standings.get("tokens")
        if token_standing is None:
            return None
        limits = tuple(standing.limit for standing in verdict.standings.values())
        meter = self._meters.get((digest, limits))
        if meter is None:
            meter = TokenMeter(token_standing.limit, charge=partial(self._accounts.charge, digest))
            self._meters[digest, limits] = meter
        meter.learn_debt(token_standing.reset_s)
        return meter


def _rate_limit_headers(verdict: Verdict) -> dict[str, str]:
    headers = {}
    for kind, standing in verdict.standings.items():
        headers[f"x-ratelimit-limit-{kind}"] = str(standing.limit)
        headers[f"x-ratelimit-remaining-{kind}"] = str(standing.remaining)
        headers[f"x-ratelimit-reset-{kind}"] = f"{standing.reset_s:.3f}s"
    return headers


def _rate_limit_response(verdict: Verdict, headers: dict[str, str], path: str) -> Response:
    """Returns a 429 that names the limit with the longest wait."""
    kind = max(verdict.standings, key=lambda kind: verdict.standings[kind].wait_s)
    standing = verdict.standings[kind]
    error = over_limit(key_name=verdict.name, kind=kind, limit=standing.limit, wait_s=standing.wait_s)
    response = error.response(path)
    response.headers.update(headers)
    return response

"""Guards the model's routes with keys and their limits, and other routes with one bearer token."""

import hashlib
import hmac
import math
from collections.abc import Awaitable, Callable

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdcluster.errors import UserError
from router.accounts.accounts import Accounts
from router.accounts.keys import digest_of
from router.accounts.limits import Verdict
from router.api.errors import ApiError

MODEL_PATHS = ("/v1/", "/tokenize", "/detokenize")


class KeyGuard:
    """Middleware in plain ASGI, which adds next to nothing to a stream's chunks."""

    def __init__(self, app: ASGIApp, accounts: Accounts) -> None:
        self._app, self._accounts = app, accounts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").startswith(MODEL_PATHS):
            return await self._app(scope, receive, send)
        digest = digest_of(_bearer(Headers(scope=scope)))
        verdict = await self._accounts.admit(digest, counted=scope["method"] == "POST")
        if verdict is None:
            error = _unknown_key()
            return await JSONResponse(error.body(), error.status, error.headers)(scope, receive, send)
        headers = _limit_headers(verdict)
        if not verdict.admitted:
            return await _over_limit(verdict, headers)(scope, receive, send)

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *Headers(headers).raw]
            return send(message)

        state = scope.setdefault("state", {})
        state |= {"key_digest": digest, "charge": lambda tokens: self._accounts.charge(digest, tokens)}
        return await self._app(scope, receive, send_with_headers if headers else send)


def key_digest(http: Request) -> str:
    """Whose request it is. Empty where no key is required."""
    return str(getattr(http.state, "key_digest", ""))


def require_bearer(token: str, *, or_header: str | None = None) -> Callable[[Request], Awaitable[None]]:
    """Returns a dependency, for `Depends`, that answers 401 unless the request carries `token`."""
    if not token:
        raise UserError("an API key or token must not be empty")
    # Digests have one length, so the comparison's time does not give away the token's.
    expected = hashlib.sha256(token.encode()).digest()

    async def check(request: Request) -> None:
        given = _bearer(request.headers)
        if or_header and or_header in request.headers:
            given = request.headers[or_header].strip(" ").encode("latin-1")
        if not hmac.compare_digest(hashlib.sha256(given).digest(), expected):
            raise _unknown_key()

    return check


def _bearer(headers: Headers) -> bytes:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return given.strip(" ").encode("latin-1") if scheme.lower() == "bearer" else b""


def _unknown_key() -> ApiError:
    message = "the key is missing or wrong; send it as 'Authorization: Bearer KEY'"
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _limit_headers(verdict: Verdict) -> dict[str, str]:
    headers = {}
    for kind, standing in verdict.standings.items():
        headers[f"x-ratelimit-limit-{kind}"] = str(standing.limit)
        headers[f"x-ratelimit-remaining-{kind}"] = str(standing.remaining)
        headers[f"x-ratelimit-reset-{kind}"] = f"{standing.reset_s:.3f}s"
    return headers


def _over_limit(verdict: Verdict, headers: dict[str, str]) -> JSONResponse:
    kind, standing = max(verdict.standings.items(), key=lambda each: each[1].wait_s)
    wait_ms = max(1, math.ceil(standing.wait_s * 1000))
    whose = f"the key {verdict.name!r}" if verdict.name else "this key"
    message = f"Rate limit reached: {whose} has {standing.limit} {kind} a minute. Try again in {wait_ms / 1000}s."
    error = {"message": message, "type": kind, "param": None, "code": "rate_limit_exceeded"}
    retry = {"retry-after": str(math.ceil(wait_ms / 1000)), "retry-after-ms": str(wait_ms)}
    return JSONResponse({"error": error}, 429, headers | retry)

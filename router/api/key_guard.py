"""Guards the model's routes with keys and their limits."""

import math
from collections.abc import Awaitable

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.accounts.accounts import Accounts
from router.accounts.keys import digest_of
from router.accounts.limits import Verdict
from router.api.auth import bearer_of, unknown_key
from router.api.errors import ApiError

MODEL_PATHS = ("/v1/", "/tokenize", "/detokenize")


class KeyGuard:
    """Middleware in plain ASGI, which adds next to nothing to a stream's chunks."""

    def __init__(self, app: ASGIApp, accounts: Accounts) -> None:
        self._app, self._accounts = app, accounts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").startswith(MODEL_PATHS):
            return await self._app(scope, receive, send)
        digest = digest_of(bearer_of(Headers(scope=scope)))
        verdict = await self._accounts.admit(digest, counted=scope["method"] == "POST")
        if verdict is None:
            return await unknown_key().response()(scope, receive, send)
        headers = _limit_headers(verdict)
        if not verdict.admitted:
            return await _over_limit(verdict, headers).response()(scope, receive, send)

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


def _limit_headers(verdict: Verdict) -> dict[str, str]:
    headers = {}
    for kind, standing in verdict.standings.items():
        headers[f"x-ratelimit-limit-{kind}"] = str(standing.limit)
        headers[f"x-ratelimit-remaining-{kind}"] = str(standing.remaining)
        headers[f"x-ratelimit-reset-{kind}"] = f"{standing.reset_s:.3f}s"
    return headers


def _over_limit(verdict: Verdict, headers: dict[str, str]) -> ApiError:
    kind, standing = max(verdict.standings.items(), key=lambda each: each[1].wait_s)
    wait_ms = max(1, math.ceil(standing.wait_s * 1000))
    whose = f"the key {verdict.name!r}" if verdict.name else "this key"
    message = f"Rate limit reached: {whose} has {standing.limit} {kind} a minute. Try again in {wait_ms / 1000}s."
    retry = {"retry-after": str(math.ceil(wait_ms / 1000)), "retry-after-ms": str(wait_ms)}
    return ApiError(429, message, kind=kind, code="rate_limit_exceeded", headers=headers | retry)

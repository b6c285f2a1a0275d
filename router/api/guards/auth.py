"""Reads the key in a request's headers, and guards a route with one bearer token."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable

from fastapi import Request
from starlette.datastructures import Headers

from pdserve.common.errors import UserError
from pdserve.router.api.errors import ApiError

Guard = Callable[[Request], Awaitable[None]]  # A route uses it through FastAPI's `Depends`.


def require_admin(token: str) -> Guard:
    # Kubernetes' API server keeps the Authorization header for itself when it proxies pdctl's calls.
    return require_bearer(token, or_header="x-admin-token")


def require_bearer(token: str, *, or_header: str | None = None) -> Guard:
    """Returns a guard that answers 401 unless the request has `token`, as a bearer token or in `or_header`."""
    if not token:
        raise UserError("an API key or token must not be empty")
    # Digests all have the same length, so the time of the comparison does not reveal the token's length.
    expected = hashlib.sha256(token.encode()).digest()

    async def check(request: Request) -> None:
        given = bearer_of(request.headers)
        if or_header and or_header in request.headers:
            given = request.headers[or_header].strip(" ").encode("latin-1")
        if not hmac.compare_digest(hashlib.sha256(given).digest(), expected):
            raise unknown_key()

    return check


def bearer_of(headers: Headers) -> bytes:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return given.strip(" ").encode("latin-1") if scheme.lower() == "bearer" else b""


def api_key_of(headers: Headers) -> bytes:
    """Returns the bearer token, or else the key in the header that Anthropic's clients use."""
    return bearer_of(headers) or headers.get("x-api-key", "").strip(" ").encode("latin-1")


def unknown_key() -> ApiError:
    message = "the key is missing or wrong; send it as 'Authorization: Bearer KEY'"
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

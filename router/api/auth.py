"""Guards routes with a bearer token."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable

from fastapi import Request

from pdcluster.errors import UserError
from router.api.errors import ApiError


def require_bearer(token: str, *, or_header: str | None = None) -> Callable[[Request], Awaitable[None]]:
    """Returns a dependency, for `Depends`, that answers 401 unless the request carries `token`."""
    if not token:
        raise UserError("an API key or token must not be empty")
    # Digests have one length, so the comparison's time does not give away the token's.
    expected = hashlib.sha256(token.encode()).digest()

    async def check(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if or_header and or_header in request.headers:
            scheme, given = "bearer", request.headers[or_header]
        digest = hashlib.sha256(given.strip(" ").encode("latin-1")).digest()
        if not hmac.compare_digest(digest, expected) or scheme.lower() != "bearer":
            message = "the key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    return check

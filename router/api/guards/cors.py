"""Lets the web pages of named origins call the model's routes. The admin API, metrics and the live page stay closed."""

import json
import re
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from pdserve.common.errors import UserError
from pdserve.router.api.guards.key_guard import MODEL_PATHS

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Cors:
    """This must run before `KeyGuard`: a preflight request has no key, and a page should see the cause of a 401."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app = app
        # Cookies are not allowed. A page sends its key in a header that it sets itself.
        self._cors_app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=["*"],
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_model_route = scope.get("path", "").startswith(MODEL_PATHS)
        app = self._cors_app if is_model_route else self._app
        await app(scope, receive, send)


def parse_origins(setting: str | None) -> list[str]:
    """Parses a list with commas, or vLLM's JSON list.

    Origins are compared as text, so each is returned in the form that a browser sends.
    """
    if setting is None:
        return []
    try:
        given = json.loads(setting) if setting.lstrip().startswith("[") else setting.split(",")
    except ValueError:
        raise UserError(f"--allowed-origins begins as a JSON list, but {setting!r} is not one") from None
    return [_normalize_origin(origin) for origin in given]


def _normalize_origin(given: object) -> str:
    origin = str(given).strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise UserError(
            f"--allowed-origins: {given!r} is neither * nor an origin such as https://chat.example.com:8443"
        )
    return _DEFAULT_PORT.sub(r"\1\2", origin)

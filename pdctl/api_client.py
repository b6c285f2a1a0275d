"""How `pdctl chat` and `pdctl run-batch` reach an OpenAI API."""

import json
import ssl
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from typer import Option

from pdcluster.errors import UserError
from pdcluster.local_token import find_routers
from pdctl.table import printable

if TYPE_CHECKING:
    import aiohttp

Url = Annotated[
    str | None, Option(envvar="PDCTL_URL", help="The router, with or without /v1.", show_default="yours here")
]
ApiKey = Annotated[str | None, Option(envvar="PDCTL_API_KEY", help="Sent as a bearer token.")]

_CONNECT_S = 10
_SILENCE_S = 3600  # A whole answer comes at once, after its wait in the queue.


class Api:
    def __init__(self, url: str | None, key: str | None, ca_file: str | None) -> None:
        if not url:
            local = [router.url for router in find_routers()] or ["http://127.0.0.1:8000"]
            if len(local) > 1:
                raise UserError(f"you run several routers, so choose one with --url: {', '.join(local)}")
            url = local[0]
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
                raise ValueError("it must be http://HOST:PORT or https://HOST:PORT")
        except ValueError as error:
            raise UserError(f"--url is not valid: {error}") from None
        if key and not key.isprintable():
            raise UserError("the API key has a control character in it")
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        except OSError as error:
            raise UserError(f"cannot use --ca-file {ca_file}: {error}") from error

    def session(self) -> "aiohttp.ClientSession":
        import aiohttp

        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=_SILENCE_S),
        )

    def unreachable(self, cause: Exception) -> UserError:
        reason = str(cause) or type(cause).__name__
        return UserError(f"no router answers at {self.url} ({reason}); start one with `pdctl up`, or give --url")

    def refusal(self, status: int, body: bytes) -> UserError:
        if status == 401:
            return UserError(f"the router at {self.url} needs a valid key: give --api-key or set PDCTL_API_KEY")
        try:
            return UserError(printable(json.loads(body)["error"]["message"]))
        except (ValueError, KeyError, TypeError):
            return UserError(f"{self.url} answered {status}, and not as an OpenAI API would")

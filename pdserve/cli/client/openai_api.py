"""The client with which `pdctl chat`, `complete` and `run-batch` call an OpenAI API."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pdserve.cli.client.address import router_url, tls_context
from pdserve.cli.terminal import printable
from pdserve.common.errors import UserError
from pdserve.common.runtime.local_token import find_routers

if TYPE_CHECKING:
    import aiohttp

Url = Annotated[
    str | None, Option(envvar="PDCTL_URL", help="The router, with or without /v1.", show_default="yours here")
]
ApiKey = Annotated[str | None, Option(envvar="PDCTL_API_KEY", help="Sent as a bearer token.")]

_CONNECT_TIMEOUT_S = 10
# The server sends nothing of an unstreamed answer until the request has left the queue and finished.
_READ_TIMEOUT_S = 3600


class OpenAiApi:
    def __init__(self, url: str | None, api_key: str | None, ca_file: str | None) -> None:
        self.url = router_url(url, [] if url else find_routers())
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not api_key.isprintable():
                raise UserError("the API key has a control character in it")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._tls = tls_context(ca_file) if ca_file else None

    def session(self) -> "aiohttp.ClientSession":
        import aiohttp

        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=_READ_TIMEOUT_S),
        )

    def response_error(self, status: int, body: bytes) -> UserError:
        """Returns the error to show for a response that the caller cannot use."""
        if status == 401:
            return UserError(f"the router at {self.url} needs a valid key: give --api-key or set PDCTL_API_KEY")
        try:
            return UserError(printable(json.loads(body)["error"]["message"]))
        except (ValueError, KeyError, TypeError):
            return UserError(f"{self.url} answered {status}, and not as an OpenAI API would")

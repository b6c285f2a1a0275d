"""Calls a router's admin API. It uses the standard library alone, so that commands start fast."""

import json
import ssl
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from pdcluster.errors import UserError
from pdcluster.local_token import find_routers

Url = Annotated[
    str | None,
    typer.Option(envvar="PDCTL_URL", help="The router.", show_default="the one that you run on this machine"),
]
Token = Annotated[
    str | None, typer.Option("--admin-token", envvar="PDCTL_ADMIN_TOKEN", help="Not needed for your own local router.")
]
CaFile = Annotated[str | None, typer.Option(envvar="PDCTL_CA_FILE", help="The PEM authority of an HTTPS router.")]

_DEFAULT_URL = "http://127.0.0.1:8000"


class NoRouterError(UserError):
    pass


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """Following one would hand the token to wherever it points."""


class Admin:
    def __init__(self, url: str | None, token: str | None, ca_file: str | None) -> None:
        self.url, self._token = _locate(url, token)
        handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
        if _endpoint(self.url)[0] == "127.0.0.1":
            handlers.append(urllib.request.ProxyHandler({}))
        if ca_file:
            try:
                handlers.append(urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_file)))
            except OSError as error:
                raise UserError(f"cannot use --ca-file {ca_file}: {error}") from error
        self._opener = urllib.request.build_opener(*handlers)

    def call(self, route: str, body: dict[str, Any] | None = None, timeout_s: float = 10) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(f"{self.url}/admin/{route}", data, headers)
            with self._opener.open(request, timeout=timeout_s) as response:
                return dict(json.load(response))
        except urllib.error.HTTPError as error:
            raise UserError(self._explain(error)) from error
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise NoRouterError(
                f"no router answers at {self.url} ({cause}); start one with `pdctl up`, or give --url"
            ) from error
        except ValueError as error:
            raise UserError(f"{self.url} is not a pdserve router, or the token is not valid in a header") from error

    def _explain(self, error: urllib.error.HTTPError) -> str:
        if error.code == 401:
            return f"the router at {self.url} needs its admin token: give --admin-token or set PDCTL_ADMIN_TOKEN"
        try:
            return str(json.load(error)["error"]["message"])
        except (ValueError, KeyError, TypeError):
            return f"{self.url} answered {error.code}; it may not be a pdserve router"


def _locate(url: str | None, token: str | None) -> tuple[str, str]:
    if url:
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        wanted = _endpoint(url)
        return url, token or next((found.token for found in find_routers() if _endpoint(found.url) == wanted), "")
    routers = find_routers()
    if len(routers) > 1:
        raise UserError(f"you run several routers, so choose one with --url: {', '.join(r.url for r in routers)}")
    return (routers[0].url, token or routers[0].token) if routers else (_DEFAULT_URL, token or "")


def _endpoint(url: str) -> tuple[str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must be http://HOST:PORT or https://HOST:PORT")
        host = "127.0.0.1" if parts.hostname in ("localhost", "0.0.0.0") else parts.hostname
        return host, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError as error:
        raise UserError(f"--url {url!r} is not valid: {error}") from error

"""Finds a router and calls its admin API. Outside Kubernetes that takes only the standard library, which is fast."""

import contextlib
import functools
import inspect
import json
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import Annotated, Any, NamedTuple

from typer import Option

from pdserve.cli.address import CaFile, endpoint, router_url, trusting, unreachable
from pdserve.cli.flags import Command, set_parameters
from pdserve.common.errors import UserError
from pdserve.common.runtime.local_token import find_routers

Url = Annotated[
    str | None, Option(envvar="PDCTL_URL", help="The router.", show_default="yours here, else by kube context")
]
Token = Annotated[str | None, Option(envvar="PDCTL_ADMIN_TOKEN", help="Needed only with --url, for another's router.")]
Namespace = Annotated[str | None, Option("--namespace", "-n", help="The Kubernetes namespace of the release.")]
Release = Annotated[str | None, Option(help="The Helm release, if the namespace has several.")]

# (path, headers, body, timeout in seconds) -> (status, body)
Transport = Callable[[str, dict[str, str], bytes | None, float], tuple[int, bytes]]


class TransientError(UserError):
    """No router answered, or what it depends on did not."""


class _Router(NamedTuple):
    name: str
    token: str
    transport: Transport
    locate: Callable[[], tuple[str, str | None]]


class Admin:
    """Looks for the router at the first call."""

    def __init__(
        self,
        url: Url = None,
        admin_token: Token = None,
        ca_file: CaFile = None,
        namespace: Namespace = None,
        release: Release = None,
    ) -> None:
        self.was_named = bool(url or namespace or release)
        self._url = url
        self._token = admin_token
        self._ca_file = ca_file
        self._namespace = namespace
        self._release = release

    def call(self, route: str, body: dict[str, Any] | None = None, timeout_s: float = 15) -> dict[str, Any]:
        name, token, transport, _ = self._router
        if not token.isprintable():
            raise UserError("the admin token has a control character in it")
        headers = {"X-Admin-Token": token.encode().decode("latin-1"), "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        try:
            status, content = transport(f"/admin/{route}", headers, data, timeout_s)
        except UserError as error:
            raise TransientError(str(error)) from error
        if status == 401:
            raise UserError(f"{name} needs its admin token: give --admin-token or set PDCTL_ADMIN_TOKEN")
        try:
            answer = dict(json.loads(content))
            if status == 200:
                return answer
            raise (TransientError if status == 503 else UserError)(answer["error"]["message"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{name} answered {status}, and not as a pdserve router would") from error

    def locate(self) -> tuple[str, str | None]:
        """The URL at which a browser finds the router, and the command that must run for that, if any."""
        return self._router.locate()

    @functools.cached_property
    def _router(self) -> _Router:
        """In turn: the one named, the user's own on this machine, and the release in the kube context."""
        url = self._url
        local = find_routers()
        if self._namespace or self._release or not (url or local):
            from pdserve.cli.kube.discovery import find_release

            try:
                if release := find_release(self._namespace, self._release):
                    token = self._token or release.read_token()
                    return _Router(release.name, token, release.request, release.forwarding)
            except UserError as error:
                if self.was_named:
                    raise
                raise TransientError(f"you run no router here (`pdctl up` starts one), and {error}") from error
        url = router_url(url, local)
        token = self._token or next((found.token for found in local if endpoint(found.url) == endpoint(url)), "")
        return _Router(f"the router at {url}", token, _direct(url, self._ca_file), lambda: (url, None))


def with_admin(command: Callable[..., None]) -> Command:
    """Replaces a command's first parameter, an `Admin`, by the options that say which cluster is meant."""
    options = inspect.signature(Admin).parameters

    @functools.wraps(command)
    def run(**values: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # as after `| head`
            command(Admin(**{name: values.pop(name) for name in options}), **values)

    return set_parameters(run, [*list(inspect.signature(command).parameters.values())[1:], *options.values()])


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """Following one would hand the token to wherever it points."""


def _direct(url: str, ca_file: str | None) -> Transport:
    handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
    if endpoint(url)[0] == "127.0.0.1":
        handlers.append(urllib.request.ProxyHandler({}))
    if ca_file:
        handlers.append(urllib.request.HTTPSHandler(context=trusting(ca_file)))
    opener = urllib.request.build_opener(*handlers)

    def request(path: str, headers: dict[str, str], body: bytes | None, timeout_s: float) -> tuple[int, bytes]:
        try:
            with opener.open(urllib.request.Request(url + path, body, headers), timeout=timeout_s) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()
        except (OSError, HTTPException) as error:
            raise unreachable(url, getattr(error, "reason", error)) from error

    return request

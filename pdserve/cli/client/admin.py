"""Finds a router, calls its admin API, and waits for changes to take effect.

Outside Kubernetes this uses only the standard library's HTTP client, so that the commands start fast.
"""

import contextlib
import functools
import inspect
import json
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import Annotated, Any, NamedTuple

from typer import Option

from pdserve.cli.client.address import LOOPBACK, CaFile, host_and_port, router_url, tls_context, unreachable_error
from pdserve.cli.flags import Command, set_parameters
from pdserve.cli.terminal import printable
from pdserve.common.errors import UserError
from pdserve.common.runtime.local_token import LocalRouter, find_routers

Url = Annotated[
    str | None, Option(envvar="PDCTL_URL", help="The router.", show_default="yours here, else by kube context")
]
Token = Annotated[str | None, Option(envvar="PDCTL_ADMIN_TOKEN", help="Needed only with --url, for another's router.")]
Namespace = Annotated[str | None, Option("--namespace", "-n", help="The Kubernetes namespace of the release.")]
Release = Annotated[str | None, Option(help="The Helm release, if the namespace has several.")]
Wait = Annotated[bool, Option(help="Wait until it is done.")]
Timeout = Annotated[float, Option("--timeout", min=0, help="Seconds to wait.")]

# Sends one request. It takes the path, headers, body and timeout in seconds, and returns the status and body.
Transport = Callable[[str, dict[str, str], bytes | None, float], tuple[int, bytes]]

_QUIET_S = 0.5  # A wait that ends sooner than this prints nothing.
_FAST_POLL_S = 0.05
_SLOW_POLL_S = 0.5
_SLOW_POLL_AFTER_S = 2.0


class TransientError(UserError):
    """No router answered, or a service that the router depends on did not. A later call may succeed."""


class _Router(NamedTuple):
    description: str  # Error messages name the router with this.
    token: str
    transport: Transport
    locate: Callable[[], tuple[str, str | None]]


class Admin:
    """A client of the admin API. It looks for the router at its first call."""

    def __init__(
        self,
        url: Url = None,
        admin_token: Token = None,
        ca_file: CaFile = None,
        namespace: Namespace = None,
        release: Release = None,
    ) -> None:
        self.has_explicit_target = bool(url or namespace or release)
        self._url = url
        self._token = admin_token
        self._ca_file = ca_file
        self._namespace = namespace
        self._release = release

    def call(self, route: str, body: dict[str, Any] | None = None, timeout_s: float = 15) -> dict[str, Any]:
        """Sends a GET to /admin/`route`, or a POST if there is a body, and returns the JSON answer."""
        router = self._router
        if not router.token.isprintable():
            raise UserError("the admin token has a control character in it")
        # urllib writes headers in Latin-1, so this sends the token's UTF-8 bytes unchanged.
        headers = {"X-Admin-Token": router.token.encode().decode("latin-1"), "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        try:
            status, content = router.transport(f"/admin/{route}", headers, data, timeout_s)
        except UserError as error:
            raise TransientError(str(error)) from error
        if status == 401:
            raise UserError(f"{router.description} needs its admin token: give --admin-token or set PDCTL_ADMIN_TOKEN")
        try:
            answer = dict(json.loads(content))
            if status == 200:
                return answer
            message = answer["error"]["message"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{router.description} answered {status}, and not as a pdserve router would") from error
        if status == 503:
            raise TransientError(message)
        raise UserError(message)

    def locate(self) -> tuple[str, str | None]:
        """Returns the router's URL for a browser, and the port-forward command that the URL needs, if any."""
        return self._router.locate()

    @functools.cached_property
    def _router(self) -> _Router:
        """Prefers the router that the flags name, then the user's own on this machine, then the kube context's."""
        local_routers = find_routers()
        wants_kubernetes = self._namespace or self._release or not (self._url or local_routers)
        if wants_kubernetes and (router := self._find_in_kubernetes()):
            return router
        url = router_url(self._url, local_routers)
        return _Router(
            description=f"the router at {url}",
            token=self._token or _local_token(url, local_routers),
            transport=_http_transport(url, self._ca_file),
            locate=lambda: (url, None),
        )

    def _find_in_kubernetes(self) -> _Router | None:
        from pdserve.cli.kube.discovery import find_release

        try:
            release = find_release(self._namespace, self._release)
            if release is None:
                return None
            return _Router(
                description=release.name,
                token=self._token or release.read_token(),
                transport=release.request,
                locate=release.port_forward,
            )
        except UserError as error:
            if self.has_explicit_target:
                raise
            raise TransientError(f"you run no router here (`pdctl up` starts one), and {error}") from error


def with_admin(command: Callable[..., None]) -> Command:
    """Replaces a command's first parameter, an `Admin`, by the options that choose a cluster."""
    admin_options = inspect.signature(Admin).parameters
    _, *own_options = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        admin = Admin(**{name: values.pop(name) for name in admin_options})
        with contextlib.suppress(BrokenPipeError):  # A reader such as `| head` may close the output early.
            command(admin, **values)

    return set_parameters(run, [*own_options, *admin_options.values()])


def wait_for(pending_reasons: Callable[[], list[str]], timeout_s: float) -> None:
    """Polls until `pending_reasons` returns nothing, and prints each reason as it appears."""
    start_s = time.monotonic()
    printed: list[str] = []
    while True:
        try:
            reasons = pending_reasons()
        except TransientError as error:  # The change is stored, so another router will finish it.
            reasons = [str(error)]
        if not reasons:
            return
        waited_s = time.monotonic() - start_s
        if waited_s > timeout_s:
            raise UserError(printable(f"not done after {timeout_s:g} s, but the change stands: {'; '.join(reasons)}"))
        if waited_s > _QUIET_S:
            for reason in reasons:
                if reason not in printed:
                    print(f"waiting: {printable(reason)}", file=sys.stderr)
            printed = reasons
        time.sleep(_FAST_POLL_S if waited_s < _SLOW_POLL_AFTER_S else _SLOW_POLL_S)


def _local_token(url: str, local_routers: list[LocalRouter]) -> str:
    """Returns the admin token of the user's own router at `url`, or "" if the user runs none there."""
    for router in local_routers:
        host, port = host_and_port(router.url)
        addresses = [(host, port), (LOOPBACK, port)] if router.is_dual_stack else [(host, port)]
        if host_and_port(url) in addresses:
            return router.token
    return ""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """Following a redirect would send the admin token to wherever the redirect points."""


def _http_transport(url: str, ca_file: str | None) -> Transport:
    handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
    host, _ = host_and_port(url)
    if host == LOOPBACK:
        handlers.append(urllib.request.ProxyHandler({}))  # An empty mapping turns HTTP_PROXY off.
    if ca_file:
        handlers.append(urllib.request.HTTPSHandler(context=tls_context(ca_file)))
    opener = urllib.request.build_opener(*handlers)

    def send(path: str, headers: dict[str, str], body: bytes | None, timeout_s: float) -> tuple[int, bytes]:
        try:
            request = urllib.request.Request(url + path, data=body, headers=headers)
            with opener.open(request, timeout=timeout_s) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()
        except urllib.error.URLError as error:
            raise unreachable_error(url, error.reason) from error
        except (OSError, HTTPException) as error:
            raise unreachable_error(url, error) from error

    return send

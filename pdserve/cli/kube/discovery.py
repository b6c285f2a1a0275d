"""Finds a Helm release of pdserve from the current kube context, and reaches its routers through the API server."""

import base64
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import httpx2
from lightkube import ConfigError

from pdserve.cli.kube.kubeconfig import KubeContext, current_context, kubeconfig_files, kubeconfig_search_path
from pdserve.common.errors import UserError

_TIMEOUT_S = 4.0
_ROUTER_SELECTOR = "app.kubernetes.io/name=pdserve,app.kubernetes.io/component=router"
_RELEASE_LABEL = "app.kubernetes.io/instance"


class _ApiServer:
    """Sends plain HTTP with a kube context's credentials, since lightkube's client cannot call a Service's proxy.

    In the methods, `action` completes the words "cannot ..." in an error message, and `fix` is the advice after it.
    """

    def __init__(self, context: KubeContext) -> None:
        self._context = context
        self._http = context.log_in()

    def send(
        self, action: str, path: str, headers: dict[str, str], body: bytes | None, timeout_s: float
    ) -> httpx2.Response:
        """Sends a request. If a login plugin's credentials have expired, it logs in again and retries once."""
        response = self._send_once(action, path, headers, body, timeout_s)
        if self._context.user.exec and response.status_code == 401 and _api_server_error(response) is not None:
            self._http.close()
            self._http = self._context.log_in()
            response = self._send_once(action, path, headers, body, timeout_s)
        return response

    def get(self, action: str, path: str, fix: str) -> dict[str, Any]:
        response = self.send(action, path, headers={}, body=None, timeout_s=_TIMEOUT_S)
        if _api_server_error(response) is not None:
            raise self.error_from(action, response, fix)
        resource = _json_object(response)
        if not response.is_success or "kind" not in resource:
            raise UserError(
                f"cannot {action}: {self._context.cluster.server} answered {response.status_code}, and not as a "
                f"Kubernetes API server does; check kube context {self._context.name}"
            )
        return resource

    def error_from(self, action: str, response: httpx2.Response, fix: str) -> UserError:
        if response.status_code == 401:
            fix = f"the credentials of kube context {self._context.name} were refused, so log in again"
        return UserError(f"cannot {action}: {_api_server_error(response)}; {fix}")

    def _send_once(
        self, action: str, path: str, headers: dict[str, str], body: bytes | None, timeout_s: float
    ) -> httpx2.Response:
        timeout = httpx2.Timeout(timeout_s, connect=min(timeout_s, _TIMEOUT_S))
        method = "GET" if body is None else "POST"
        try:
            return self._http.request(method, path, headers=headers, content=body, timeout=timeout)
        except (httpx2.LocalProtocolError, UnicodeError):
            # The library's message would show the token.
            raise UserError(f"cannot {action}: a token has characters that are not valid in a header") from None
        except httpx2.ReadTimeout as error:
            raise UserError(
                f"cannot {action}: the request to {self._context.cluster.server} was sent, but no answer came within "
                f"{timeout_s:g} s; try again"
            ) from error
        except (httpx2.HTTPError, httpx2.InvalidURL, ConfigError, OSError) as error:
            raise UserError(
                f"cannot {action}: no answer from the Kubernetes API server at {self._context.cluster.server} "
                f"({str(error) or type(error).__name__}); check kube context {self._context.name}, or give --url"
            ) from error


@dataclass(frozen=True)
class Release:
    """A Helm release, which is reached through the Service of its routers."""

    name: str
    _server: _ApiServer = field(repr=False)
    _namespace: str
    _service: str
    _annotations: dict[str, str]

    def read_token(self) -> str:
        secret = self._annotation("admin-secret")
        key = self._annotation("admin-secret-key")
        action = f"read the admin token of {self.name}"
        fix = "give --admin-token or set PDCTL_ADMIN_TOKEN"
        path = f"{_namespace_path(self._namespace)}/secrets/{quote(secret, safe='')}"
        data = self._server.get(action, path, fix).get("data") or {}
        if key not in data:
            raise UserError(f"cannot {action}: Secret {secret} has no key {key}; add it, or {fix}")
        return base64.b64decode(data[key]).decode(errors="replace").strip()

    def request(self, path: str, headers: dict[str, str], body: bytes | None, timeout_s: float) -> tuple[int, bytes]:
        """Sends a GET, or a POST if there is a body. Returns whatever the router answers, even an error."""
        target = quote(f"{self._annotation('scheme')}:{self._service}:http", safe=":")
        proxy_path = f"{_namespace_path(self._namespace)}/services/{target}/proxy/{path.removeprefix('/')}"
        action = f"reach a router of {self.name}"
        response = self._server.send(action, proxy_path, headers, body, timeout_s)
        message = _api_server_error(response)
        if message is None:
            return response.status_code, response.content
        if response.status_code == 403:
            fix = "ask for the rights to get and create services/proxy, or give --url"
        elif "no endpoints available" in message:
            fix = f"no router is ready, and `kubectl -n {self._namespace} get pods` shows why"
        else:
            fix = f"try again, or run `{self._port_forward_command}` and give --url"
        raise self._server.error_from(action, response, fix)

    def port_forward(self) -> tuple[str, str]:
        """Returns a local URL for the routers, and the command that forwards it to them."""
        return f"{self._annotation('scheme')}://127.0.0.1:8000", f"{self._port_forward_command} 8000:http"

    @property
    def _port_forward_command(self) -> str:
        return f"kubectl -n {self._namespace} port-forward service/{self._service}"

    def _annotation(self, name: str) -> str:
        key = f"pdserve.io/{name}"
        if key not in self._annotations:
            raise UserError(f"Service {self._service} of {self.name} lacks the annotation {key}; run `helm upgrade`")
        return self._annotations[key]


def find_release(namespace: str | None, release: str | None) -> Release | None:
    """Returns None if the user has no kubeconfig, and has named neither a namespace nor a release."""
    files = kubeconfig_files()
    if not files:
        if namespace is None and release is None:
            return None
        raise UserError(
            f"-n and --release need a kubeconfig, and there is none at {kubeconfig_search_path()}; set KUBECONFIG"
        )
    context = current_context(files)
    namespace = namespace or context.namespace
    server = _ApiServer(context)
    # The selector matches every release, so that the error for a mistyped name can list the real ones.
    services = server.get(
        action=f"look for pdserve in namespace {namespace}",
        path=f"{_namespace_path(namespace)}/services?labelSelector={quote(_ROUTER_SELECTOR)}",
        fix="choose another namespace with -n, ask for the right to list services, or give --url",
    )
    metadata_by_release = {}
    for service in services.get("items") or []:
        metadata = service["metadata"]
        release_name = metadata["labels"].get(_RELEASE_LABEL, metadata["name"])
        metadata_by_release[release_name] = metadata
    place = f"namespace {namespace} of kube context {context.name}"
    names = ", ".join(sorted(metadata_by_release))
    if not metadata_by_release:
        raise UserError(f"there is no pdserve release in {place}; choose a namespace with -n, or give --url")
    if release is None and len(metadata_by_release) > 1:
        raise UserError(f"there are several releases in {place}, so choose one with --release: {names}")
    if release is not None and release not in metadata_by_release:
        raise UserError(f"there is no release {release} in {place}; --release can be: {names}")
    release = release or next(iter(metadata_by_release))
    metadata = metadata_by_release[release]
    return Release(
        name=f"release {release} in namespace {namespace}",
        _server=server,
        _namespace=namespace,
        _service=metadata["name"],
        _annotations=metadata.get("annotations", {}),
    )


def _namespace_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}"


def _api_server_error(response: httpx2.Response) -> str | None:
    """Returns the message if the API server itself failed the request. For a router's error, it returns None."""
    if response.is_success:
        return None
    body = _json_object(response)
    if body.get("kind") != "Status":
        return None
    return str(body.get("message", response.reason_phrase))


def _json_object(response: httpx2.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}

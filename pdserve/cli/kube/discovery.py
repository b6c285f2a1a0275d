"""Finds a Helm release of pdserve from the current kube context, and reaches its routers through the API server."""

import base64
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import httpx2
from lightkube import ConfigError

from pdserve.cli.kube.kubeconfig import KubeContext, current_context, kubeconfig_files, kubeconfig_places
from pdserve.common.errors import UserError

_TIMEOUT_S = 4.0
_ROUTERS = "app.kubernetes.io/name=pdserve,app.kubernetes.io/component=router"
_INSTANCE = "app.kubernetes.io/instance"


class _ApiServer:
    """Plain HTTP with a kube context's credentials, since lightkube's own client has no call for a Service's proxy."""

    def __init__(self, context: KubeContext) -> None:
        self._context = context
        self._http = context.log_in()

    def send(
        self, goal: str, path: str, headers: dict[str, str], body: bytes | None, timeout_s: float
    ) -> httpx2.Response:
        """`goal` completes "cannot ..." in errors."""
        response = self._send_once(goal, path, headers, body, timeout_s)
        if self._context.user.exec and response.status_code == 401 and _refusal(response) is not None:
            self._http.close()
            self._http = self._context.log_in()
            response = self._send_once(goal, path, headers, body, timeout_s)
        return response

    def get(self, goal: str, path: str, fix: str) -> dict[str, Any]:
        response = self.send(goal, path, {}, None, _TIMEOUT_S)
        if _refusal(response) is not None:
            raise self.explain(goal, response, fix)
        found = _json_object(response)
        if not response.is_success or "kind" not in found:
            raise UserError(
                f"cannot {goal}: {self._context.cluster.server} answered {response.status_code}, and not as a "
                f"Kubernetes API server does; check kube context {self._context.name}"
            )
        return found

    def explain(self, goal: str, response: httpx2.Response, fix: str) -> UserError:
        if response.status_code == 401:
            fix = f"the credentials of kube context {self._context.name} were refused, so log in again"
        return UserError(f"cannot {goal}: {_refusal(response)}; {fix}")

    def _send_once(
        self, goal: str, path: str, headers: dict[str, str], body: bytes | None, timeout_s: float
    ) -> httpx2.Response:
        timeout = httpx2.Timeout(timeout_s, connect=min(timeout_s, _TIMEOUT_S))
        try:
            method = "GET" if body is None else "POST"
            return self._http.request(method, path, headers=headers, content=body, timeout=timeout)
        except (httpx2.LocalProtocolError, UnicodeError):
            # The library's message would show the token.
            raise UserError(f"cannot {goal}: a token has characters that are not valid in a header") from None
        except httpx2.ReadTimeout as error:
            raise UserError(
                f"cannot {goal}: the request to {self._context.cluster.server} was sent, but no answer came within "
                f"{timeout_s:g} s; try again"
            ) from error
        except (httpx2.HTTPError, httpx2.InvalidURL, ConfigError, OSError) as error:
            raise UserError(
                f"cannot {goal}: no answer from the Kubernetes API server at {self._context.cluster.server} "
                f"({str(error) or type(error).__name__}); check kube context {self._context.name}, or give --url"
            ) from error


@dataclass(frozen=True)
class Release:
    name: str
    _server: _ApiServer = field(repr=False)
    _namespace: str
    _service: str
    _annotations: dict[str, str]

    def read_token(self) -> str:
        secret = self._annotation("admin-secret")
        key = self._annotation("admin-secret-key")
        goal = f"read the admin token of {self.name}"
        fix = "give --admin-token or set PDCTL_ADMIN_TOKEN"
        path = f"{_namespace_path(self._namespace)}/secrets/{quote(secret, safe='')}"
        data = self._server.get(goal, path, fix).get("data") or {}
        if key not in data:
            raise UserError(f"cannot {goal}: Secret {secret} has no key {key}; add it, or {fix}")
        return base64.b64decode(data[key]).decode(errors="replace").strip()

    def request(self, path: str, headers: dict[str, str], body: bytes | None, timeout_s: float) -> tuple[int, bytes]:
        """A GET, or with a body a POST. Returns whatever the router answers, errors included."""
        target = quote(f"{self._annotation('scheme')}:{self._service}:http", safe=":")
        proxied = f"{_namespace_path(self._namespace)}/services/{target}/proxy/{path.removeprefix('/')}"
        goal = f"reach a router of {self.name}"
        response = self._server.send(goal, proxied, headers, body, timeout_s)
        refusal = _refusal(response)
        if refusal is None:
            return response.status_code, response.content
        if response.status_code == 403:
            fix = "ask for the rights to get and create services/proxy, or give --url"
        elif "no endpoints available" in refusal:
            fix = f"no router is ready, and `kubectl -n {self._namespace} get pods` shows why"
        else:
            fix = (
                f"try again, or run `kubectl -n {self._namespace} port-forward service/{self._service}` and give --url"
            )
        raise self._server.explain(goal, response, fix)

    def forwarding(self) -> tuple[str, str]:
        """A local URL of the routers, and the command that opens it."""
        command = f"kubectl -n {self._namespace} port-forward service/{self._service} 8000:http"
        return f"{self._annotation('scheme')}://127.0.0.1:8000", command

    def _annotation(self, name: str) -> str:
        key = f"pdserve.io/{name}"
        if key not in self._annotations:
            raise UserError(f"Service {self._service} of {self.name} lacks the annotation {key}; run `helm upgrade`")
        return self._annotations[key]


def find_release(namespace: str | None, release: str | None) -> Release | None:
    """None means that this user has no kubeconfig, and did not ask for Kubernetes either."""
    if not (files := kubeconfig_files()):
        if namespace is None and release is None:
            return None
        raise UserError(
            f"-n and --release need a kubeconfig, and there is none at {kubeconfig_places()}; set KUBECONFIG"
        )
    context = current_context(files)
    namespace = namespace or context.namespace
    server = _ApiServer(context)
    # The release is picked here and not by the selector, so that a mistyped name is answered with the real ones.
    services = server.get(
        f"look for pdserve in namespace {namespace}",
        f"{_namespace_path(namespace)}/services?labelSelector={quote(_ROUTERS)}",
        "choose another namespace with -n, ask for the right to list services, or give --url",
    )
    routers = {
        metadata["labels"].get(_INSTANCE, metadata["name"]): metadata
        for metadata in (service["metadata"] for service in services.get("items") or [])
    }
    place = f"namespace {namespace} of kube context {context.name}"
    names = ", ".join(sorted(routers))
    if not routers:
        raise UserError(f"there is no pdserve release in {place}; choose a namespace with -n, or give --url")
    if release is None and len(routers) > 1:
        raise UserError(f"there are several releases in {place}, so choose one with --release: {names}")
    if release is not None and release not in routers:
        raise UserError(f"there is no release {release} in {place}; --release can be: {names}")
    release = release or next(iter(routers))
    metadata = routers[release]
    name = f"release {release} in namespace {namespace}"
    return Release(name, server, namespace, metadata["name"], metadata.get("annotations", {}))


def _namespace_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}"


def _refusal(response: httpx2.Response) -> str | None:
    """The message, if the API server itself failed the request. A router's errors have another shape."""
    status = {} if response.is_success else _json_object(response)
    return str(status.get("message", response.reason_phrase)) if status.get("kind") == "Status" else None


def _json_object(response: httpx2.Response) -> dict[str, Any]:
    try:
        found = response.json()
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}

"""Finds a Helm release of pdserve from the current kube context, and reaches its routers through the API server."""

import base64
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec
from lightkube import ConfigError, KubeConfig
from lightkube.config.client_adapter import Client, ConnectionParams
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, SingleConfig
from lightkube.config.models import User, UserExec

from pdcluster.errors import UserError

_TIMEOUT_S = 4.0
_PLUGIN_TIMEOUT_S = 120  # a plugin may wait for a login in a browser
_ROUTERS = "app.kubernetes.io/name=pdserve,app.kubernetes.io/component=router"
_INSTANCE = "app.kubernetes.io/instance"


class _ApiServer:
    """Plain HTTP with a kube context's credentials, since lightkube's own client has no call for a Service's proxy."""

    def __init__(self, config: SingleConfig) -> None:
        self._config = config
        self._plugin = config.user.exec if config.user else None
        self._http = self._log_in()

    def send(
        self, goal: str, path: str, headers: dict[str, str], body: bytes | None, timeout_s: float
    ) -> httpx2.Response:
        """`goal` completes "cannot ..." in errors."""
        response = self._send_once(goal, path, headers, body, timeout_s)
        if self._plugin and response.status_code == 401 and _refusal(response) is not None:
            self._http.close()
            self._http = self._log_in()
            response = self._send_once(goal, path, headers, body, timeout_s)
        return response

    def get(self, goal: str, path: str, fix: str) -> dict[str, Any]:
        response = self.send(goal, path, {}, None, _TIMEOUT_S)
        if _refusal(response) is not None:
            raise self.explain(goal, response, fix)
        found = _json_object(response)
        if not response.is_success or "kind" not in found:
            raise UserError(
                f"cannot {goal}: {self._config.cluster.server} answered {response.status_code}, and not as a "
                f"Kubernetes API server does; check kube context {self._config.context_name}"
            )
        return found

    def explain(self, goal: str, response: httpx2.Response, fix: str) -> UserError:
        if response.status_code == 401:
            fix = f"the credentials of kube context {self._config.context_name} were refused, so log in again"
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
                f"cannot {goal}: the request to {self._config.cluster.server} was sent, but no answer came within "
                f"{timeout_s:g} s; try again"
            ) from error
        except (httpx2.HTTPError, httpx2.InvalidURL, ConfigError, OSError) as error:
            raise UserError(
                f"cannot {goal}: no answer from the Kubernetes API server at {self._config.cluster.server} "
                f"({str(error) or type(error).__name__}); check kube context {self._config.context_name}, or give --url"
            ) from error

    def _log_in(self) -> httpx2.Client:
        user = _run_plugin(self._plugin, self._config) if self._plugin else self._config.user or User()
        try:
            return Client(self._config._replace(user=user), ConnectionParams())
        except (ConfigError, OSError, ValueError, httpx2.InvalidURL) as error:
            raise UserError(
                f"cannot use kube context {self._config.context_name}: {error}; repair it, or give --url"
            ) from error


@dataclass(frozen=True)
class Release:
    name: str
    _server: _ApiServer = field(repr=False)
    _namespace: str
    _service: str
    _annotations: dict[str, str]

    def read_token(self) -> str:
        secret, key = self._annotation("admin-secret"), self._annotation("admin-secret-key")
        goal, fix = f"read the admin token of {self.name}", "give --admin-token or set PDCTL_ADMIN_TOKEN"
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
    places = os.environ.get("KUBECONFIG") or DEFAULT_KUBECONFIG
    files = [path for place in places.split(os.pathsep) if (path := Path(place).expanduser()).is_file()]
    if not files:
        if namespace is None and release is None:
            return None
        raise UserError(f"-n and --release need a kubeconfig, and there is none at {places}; set KUBECONFIG")
    config = _current_context(files)
    namespace = namespace or config.namespace
    server = _ApiServer(config)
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
    place = f"namespace {namespace} of kube context {config.context_name}"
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


def _current_context(files: list[Path]) -> SingleConfig:
    """Merges as kubectl does, which lightkube cannot: the first file to define a name wins."""
    merged = KubeConfig(clusters={}, contexts={}, users={})
    for file in reversed(files):
        config = _read_kubeconfig(file)
        merged.clusters |= config.clusters
        merged.contexts |= config.contexts
        merged.users |= config.users
        merged.current_context = config.current_context or merged.current_context
    fix = "choose one with `kubectl config use-context`, or give --url"
    try:
        current = merged.get() if merged.current_context else None
    except (ConfigError, KeyError) as error:
        raise UserError(f"kube context {merged.current_context} is not fully defined ({error}); {fix}") from error
    if current is None:
        raise UserError(f"the kubeconfig has no current context; {fix}")
    return current


def _read_kubeconfig(file: Path) -> KubeConfig:
    try:
        document = msgspec.yaml.decode(file.read_bytes(), type=dict[str, Any] | None) or {}
        sections = {section: document.get(section) or [] for section in ("clusters", "contexts", "users")}
        config = KubeConfig.from_dict(document | sections)
    except (OSError, msgspec.MsgspecError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"cannot read the kubeconfig {file} ({cause}); repair it, or give --url") from error

    def beside(path: str | None) -> str | None:
        return path and str(file.absolute().parent / path)

    for cluster in config.clusters.values():
        cluster.certificate_auth = beside(cluster.certificate_auth)
    for user in config.users.values():
        user.client_cert, user.client_key = beside(user.client_cert), beside(user.client_key)
        user.token_file = beside(user.token_file)
        if user.exec and os.sep in user.exec.command:
            user.exec.command = str(beside(user.exec.command))
    return config


def _run_plugin(plugin: UserExec, config: SingleConfig) -> User:
    """lightkube's own runner refuses the v1 protocol, hides a plugin's prompts, and takes no certificates."""
    interactive = bool(sys.stdin and sys.stdin.isatty())
    info = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": {"interactive": interactive}}
    variables = {variable.name: variable.value for variable in plugin.env or []}
    what = f"{plugin.command}, which logs in to kube context {config.context_name},"
    try:
        output = subprocess.run(
            [plugin.command, *(plugin.args or [])],
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": json.dumps(info)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=_PLUGIN_TIMEOUT_S,
            check=True,
        ).stdout
        status = json.loads(output)["status"]
        if "token" in status:
            return User(token=status["token"])
        cert, key = (
            base64.b64encode(status[name].encode()).decode() for name in ("clientCertificateData", "clientKeyData")
        )
    except OSError as error:
        hint = " ".join((plugin.installHint or "install it").split())
        raise UserError(f"{what} cannot be run ({error.strerror}); {hint}") from error
    except (subprocess.SubprocessError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{what} gave no credentials; log in again, so that `kubectl get services` works") from error
    return User(client_cert_data=cert, client_key_data=key)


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

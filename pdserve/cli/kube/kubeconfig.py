"""Reads the current kube context as kubectl does, and logs in with it.

lightkube's own reader is not used, because it merges no files and silently drops proxies, TLS names and impersonation.
"""

import base64
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec
from lightkube import ConfigError
from lightkube.config import models
from lightkube.config.client_adapter import Client, ConnectionParams
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, SingleConfig
from msgspec import field

from pdserve.common.errors import UserError

_PLUGIN_TIMEOUT_S = 120  # A plugin may wait for the user to log in with a browser.
_PLUGIN_EXTENSION = "client.authentication.k8s.io/exec"


class _Cluster(models.Cluster):
    proxy_url: str | None = field(name="proxy-url", default=None)
    tls_server_name: str | None = field(name="tls-server-name", default=None)
    extensions: list[dict[str, Any]] | None = None


class _Plugin(models.UserExec):
    provide_cluster_info: bool = field(name="provideClusterInfo", default=False)
    interactive_mode: str | None = field(name="interactiveMode", default=None)


class _User(models.User):
    exec: _Plugin | None = None
    as_user: str | None = field(name="as", default=None)
    as_uid: str | None = field(name="as-uid", default=None)
    as_groups: list[str] | None = field(name="as-groups", default=None)
    as_extra: dict[str, list[str]] | None = field(name="as-user-extra", default=None)


_ENTRY_TYPES = {"cluster": _Cluster, "context": models.Context, "user": _User}


@dataclass(frozen=True)
class KubeContext:
    name: str
    namespace: str
    cluster: _Cluster
    user: _User

    def log_in(self) -> httpx2.Client:
        """Returns a client with the user's credentials. Each call runs the login plugin again, if there is one."""
        user = self._run_plugin(self.user.exec) if self.user.exec else self.user
        config = SingleConfig(self.name, models.Context(self.name), self.cluster, user)
        try:
            client = Client(config, ConnectionParams(proxy=self.cluster.proxy_url or None))
            client.headers.update(self._impersonation_headers())
        except (ConfigError, OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
            raise UserError(f"cannot use kube context {self.name}: {error}; repair it, or give --url") from error
        if name := self.cluster.tls_server_name:
            client.event_hooks["request"].append(lambda request: request.extensions.update(sni_hostname=name))
        return client

    def _impersonation_headers(self) -> list[tuple[bytes, bytes]]:
        user = self.user
        headers = [("User", user.as_user), ("Uid", user.as_uid)]
        headers += [("Group", group) for group in user.as_groups or []]
        for key, values in (user.as_extra or {}).items():
            headers += [(f"Extra-{quote(key, safe='')}", value) for value in values]
        return [(f"Impersonate-{name}".encode(), value.encode()) for name, value in headers if value]

    def _run_plugin(self, plugin: _Plugin) -> models.User:
        """Runs a login plugin, and returns a user with the credentials that it prints.

        lightkube's own runner refuses the v1 protocol, hides a plugin's prompts, and takes no certificates.
        """
        has_terminal = bool(sys.stdin and sys.stdin.isatty())
        interactive = has_terminal and plugin.interactive_mode != "Never"
        spec: dict[str, object] = {"interactive": interactive}
        if plugin.provide_cluster_info:
            spec["cluster"] = self._cluster_info()
        exec_info = json.dumps({"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": spec}, default=str)
        variables = {variable.name: variable.value for variable in plugin.env or []}
        description = f"{plugin.command}, which logs in to kube context {self.name},"
        try:
            output = subprocess.run(
                [plugin.command, *(plugin.args or [])],
                env=os.environ | variables | {"KUBERNETES_EXEC_INFO": exec_info},
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                timeout=_PLUGIN_TIMEOUT_S,
                check=True,
            ).stdout
            status = msgspec.convert(json.loads(output)["status"], dict[str, str | None])
            token = status.get("token")
            cert = status.get("clientCertificateData")
            key = status.get("clientKeyData")
            if bool(cert) != bool(key):
                raise ValueError("a certificate and its key must come together")
            if not token and not cert:
                raise ValueError("there is neither a token nor a certificate")
        except OSError as error:
            hint = " ".join((plugin.installHint or "install it").split())
            raise UserError(f"{description} cannot be run ({error.strerror}); {hint}") from error
        except (subprocess.SubprocessError, msgspec.ValidationError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{description} gave no credentials; log in again, so that `kubectl get services` works"
            ) from error
        return models.User(
            token=token or None,
            client_cert_data=_base64(cert.encode()) if cert else None,
            client_key_data=_base64(key.encode()) if key else None,
        )

    def _cluster_info(self) -> dict[str, Any]:
        """Describes the cluster for a plugin that sets `provideClusterInfo`."""
        info: dict[str, Any] = msgspec.to_builtins(self.cluster) | {"server": self.cluster.server}
        if file := info.pop("certificate-authority", None):
            try:
                info["certificate-authority-data"] = _base64(Path(file).read_bytes())
            except OSError as error:
                raise UserError(f"cannot read {file} of kube context {self.name}: {error.strerror}") from error
        extensions = {entry.get("name"): entry.get("extension") for entry in info.pop("extensions", [])}
        return info | {"config": extensions.get(_PLUGIN_EXTENSION)}


def kubeconfig_search_path() -> str:
    return os.environ.get("KUBECONFIG") or DEFAULT_KUBECONFIG


def kubeconfig_files() -> list[Path]:
    paths = [Path(name).expanduser() for name in kubeconfig_search_path().split(os.pathsep)]
    return [path for path in paths if path.is_file()]


def current_context(files: list[Path]) -> KubeContext:
    """Merges the files as kubectl does: the first file that defines a name wins."""
    name = ""
    entries: dict[tuple[str, str], Any] = {}
    for file in files:
        file_context, file_entries = _read_file(file)
        name = name or file_context
        entries = file_entries | entries
    fix = "choose one with `kubectl config use-context`, or give --url"
    if not name:
        raise UserError(f"the kubeconfig has no current context; {fix}")
    try:
        context = entries["context", name]
        user = entries["user", context.user] if context.user else _User()
        cluster = entries["cluster", context.cluster]
    except KeyError as error:
        kind, missing = error.args[0]
        raise UserError(f"kube context {name} is not fully defined (there is no {kind} {missing!r}); {fix}") from error
    return KubeContext(name=name, namespace=context.namespace or "default", cluster=cluster, user=user)


def _read_file(file: Path) -> tuple[str, dict[tuple[str, str], Any]]:
    """Returns the file's current context, and its entries by kind and name."""
    try:
        document = msgspec.yaml.decode(file.read_bytes(), type=dict[str, Any] | None) or {}
        entries: dict[tuple[str, str], Any] = {}
        for kind, entry_type in _ENTRY_TYPES.items():
            for entry in document.get(f"{kind}s") or []:
                entries[kind, entry["name"]] = msgspec.convert(entry[kind], entry_type)
        current = msgspec.convert(document.get("current-context") or "", str)
    except (OSError, msgspec.MsgspecError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"cannot read the kubeconfig {file} ({cause}); repair it, or give --url") from error
    for entry in entries.values():
        _make_paths_absolute(entry, file.absolute().parent)
    return current, entries


def _make_paths_absolute(entry: object, folder: Path) -> None:
    """Resolves an entry's paths, which are relative to the folder of the kubeconfig that defines it."""

    def absolute(path: str | None) -> str | None:
        return str(folder / path) if path else path

    if isinstance(entry, _Cluster):
        entry.certificate_auth = absolute(entry.certificate_auth)
    elif isinstance(entry, _User):
        entry.client_cert = absolute(entry.client_cert)
        entry.client_key = absolute(entry.client_key)
        entry.token_file = absolute(entry.token_file)
        if entry.exec and os.sep in entry.exec.command:  # A bare command is looked up in PATH.
            entry.exec.command = str(folder / entry.exec.command)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()

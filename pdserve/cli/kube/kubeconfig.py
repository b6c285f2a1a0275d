"""Reads the current kube context as kubectl does, and logs in with it.

lightkube's own reader merges no files, and silently drops a proxy, a TLS name and impersonation.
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

_PLUGIN_TIMEOUT_S = 120  # a plugin may wait for a login in a browser
_PLUGIN_EXTENSION = "client.authentication.k8s.io/exec"


class _Cluster(models.Cluster):
    proxy_url: str | None = field(name="proxy-url", default=None)
    tls_server_name: str | None = field(name="tls-server-name", default=None)
    extensions: list[dict[str, Any]] | None = None


class _Plugin(models.UserExec):
    wants_cluster: bool = field(name="provideClusterInfo", default=False)
    interactive_mode: str | None = field(name="interactiveMode", default=None)


class _User(models.User):
    exec: _Plugin | None = None
    as_user: str | None = field(name="as", default=None)
    as_uid: str | None = field(name="as-uid", default=None)
    as_groups: list[str] | None = field(name="as-groups", default=None)
    as_extra: dict[str, list[str]] | None = field(name="as-user-extra", default=None)


_ENTRIES = {"cluster": _Cluster, "context": models.Context, "user": _User}


@dataclass(frozen=True)
class KubeContext:
    name: str
    namespace: str
    cluster: _Cluster
    user: _User

    def log_in(self) -> httpx2.Client:
        """Each call runs the user's plugin again, if there is one."""
        user = self._run_plugin(self.user.exec) if self.user.exec else self.user
        config = SingleConfig(self.name, models.Context(self.name), self.cluster, user)
        try:
            client = Client(config, ConnectionParams(proxy=self.cluster.proxy_url or None))
            client.headers.update(self._impersonation())
        except (ConfigError, OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
            raise UserError(f"cannot use kube context {self.name}: {error}; repair it, or give --url") from error
        if name := self.cluster.tls_server_name:
            client.event_hooks["request"].append(lambda request: request.extensions.update(sni_hostname=name))
        return client

    def _impersonation(self) -> list[tuple[bytes, bytes]]:
        user = self.user
        lists: dict[str, Any] = {"User": [user.as_user], "Uid": [user.as_uid], "Group": user.as_groups or []}
        lists |= {f"Extra-{quote(key, safe='')}": values for key, values in (user.as_extra or {}).items()}
        return [(f"Impersonate-{name}".encode(), each.encode()) for name in lists for each in lists[name] if each]

    def _run_plugin(self, plugin: _Plugin) -> models.User:
        """lightkube's own runner refuses the v1 protocol, hides a plugin's prompts, and takes no certificates."""
        interactive = plugin.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
        spec = {"interactive": interactive, **({"cluster": self._cluster_info()} if plugin.wants_cluster else {})}
        info = json.dumps({"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": spec}, default=str)
        variables = {variable.name: variable.value for variable in plugin.env or []}
        what = f"{plugin.command}, which logs in to kube context {self.name},"
        try:
            output = subprocess.run(
                [plugin.command, *(plugin.args or [])],
                env=os.environ | variables | {"KUBERNETES_EXEC_INFO": info},
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                timeout=_PLUGIN_TIMEOUT_S,
                check=True,
            ).stdout
            status = msgspec.convert(json.loads(output)["status"], dict[str, str | None])
            token, cert, key = map(status.get, ("token", "clientCertificateData", "clientKeyData"))
            if bool(cert) != bool(key) or not (token or cert):
                raise ValueError
        except OSError as error:
            hint = " ".join((plugin.installHint or "install it").split())
            raise UserError(f"{what} cannot be run ({error.strerror}); {hint}") from error
        except (subprocess.SubprocessError, msgspec.ValidationError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{what} gave no credentials; log in again, so that `kubectl get services` works"
            ) from error
        cert, key = (_base64(pem.encode()) if pem else None for pem in (cert, key))
        return models.User(token=token or None, client_cert_data=cert, client_key_data=key)

    def _cluster_info(self) -> dict[str, Any]:
        info: dict[str, Any] = msgspec.to_builtins(self.cluster) | {"server": self.cluster.server}
        if file := info.pop("certificate-authority", None):
            try:
                info["certificate-authority-data"] = _base64(Path(file).read_bytes())
            except OSError as error:
                raise UserError(f"cannot read {file} of kube context {self.name}: {error.strerror}") from error
        extensions = {each.get("name"): each.get("extension") for each in info.pop("extensions", [])}
        return info | {"config": extensions.get(_PLUGIN_EXTENSION)}


def kubeconfig_places() -> str:
    return os.environ.get("KUBECONFIG") or DEFAULT_KUBECONFIG


def kubeconfig_files() -> list[Path]:
    return [path for place in kubeconfig_places().split(os.pathsep) if (path := Path(place).expanduser()).is_file()]


def current_context(files: list[Path]) -> KubeContext:
    """The first file to define a name wins."""
    name = ""
    entries = dict[tuple[str, str], Any]()
    for file in files:
        current, own = _read(file)
        name = name or current
        entries = own | entries
    fix = "choose one with `kubectl config use-context`, or give --url"
    if not name:
        raise UserError(f"the kubeconfig has no current context; {fix}")
    try:
        context = entries["context", name]
        user = entries["user", context.user] if context.user else _User()
        return KubeContext(name, context.namespace or "default", entries["cluster", context.cluster], user)
    except KeyError as error:
        kind, missing = error.args[0]
        raise UserError(f"kube context {name} is not fully defined (there is no {kind} {missing!r}); {fix}") from error


def _read(file: Path) -> tuple[str, dict[tuple[str, str], Any]]:
    """Returns the file's current context, and its entries by kind and name."""
    try:
        document = msgspec.yaml.decode(file.read_bytes(), type=dict[str, Any] | None) or {}
        entries: dict[tuple[str, str], Any] = {
            (kind, entry["name"]): msgspec.convert(entry[kind], model)
            for kind, model in _ENTRIES.items()
            for entry in document.get(f"{kind}s") or []
        }
        current = msgspec.convert(document.get("current-context") or "", str)
    except (OSError, msgspec.MsgspecError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"cannot read the kubeconfig {file} ({cause}); repair it, or give --url") from error

    def beside(path: str | None) -> str | None:
        return path and str(file.absolute().parent / path)

    for entry in entries.values():
        if isinstance(entry, _Cluster):
            entry.certificate_auth = beside(entry.certificate_auth)
        elif isinstance(entry, _User):
            entry.client_cert, entry.client_key = beside(entry.client_cert), beside(entry.client_key)
            entry.token_file = beside(entry.token_file)
            if entry.exec and os.sep in entry.exec.command:
                entry.exec.command = str(beside(entry.exec.command))
    return current, entries


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()

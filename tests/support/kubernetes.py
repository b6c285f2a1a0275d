"""A real Kubernetes control plane in child processes. It has no kubelet, so Pods stay Pending until one is added."""

import json
import os
import secrets
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import trustme

from tests.support.etcd import BIN, Etcd
from tests.support.ports import free_port
from tests.support.processes import start_child

SERVICE_RANGE = "10.96.0.0/24"
START_TIMEOUT_S = 180
COMMAND_TIMEOUT_S = 600
# Go programs save up to a third of their CPU time if they collect garbage less often.
GO_ENVIRONMENT = {"GOGC": "400"}


class CommandError(RuntimeError):
    """kubectl or helm failed. The message ends with what it printed on stderr."""


class ControlPlane:
    """etcd, the API server, the controller manager and the scheduler. Only the API server listens at `host`.

    `kubeconfig` is an administrator's, and `environment` makes a command use it and nothing of the developer's.
    """

    def __init__(self, folder: Path, host: str = "127.0.0.1") -> None:
        self._folder = folder
        self._stack = ExitStack()
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self.host = host
        self.port = free_port(host)
        self.url = f"https://{host}:{self.port}"
        self.token = secrets.token_hex(16)
        self.ca_file = folder / "ca.pem"
        self.kubeconfig = folder / "kubeconfig"
        self.environment = {
            "PATH": f"{BIN}{os.pathsep}{os.defpath}",
            "HOME": str(folder / "home"),
            "KUBECONFIG": str(self.kubeconfig),
            **GO_ENVIRONMENT,
        }

    def __enter__(self) -> Self:
        (self._folder / "home").mkdir(parents=True, exist_ok=True)
        self._write_credentials()
        try:
            self._start_api_server(self._stack.enter_context(Etcd(self._folder)))
            self._wait_for("get", "--raw", "/readyz")
            self._start_controllers()
            self._wait_for("get", "serviceaccount", "default")
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def kubectl(self, *arguments: object, input: str | None = None) -> str:
        return self._run("kubectl", arguments, input)

    def helm(self, *arguments: object) -> str:
        return self._run("helm", arguments, None)

    def _run(self, program: str, arguments: tuple[object, ...], text: str | None) -> str:
        command = [_program(program), *map(str, arguments)]
        done = subprocess.run(
            command, input=text or "", env=self.environment, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_S
        )
        if done.returncode:
            raise CommandError(f"{program} {' '.join(command[1:])} exited with {done.returncode}:\n{done.stderr}")
        return done.stdout

    def _write_credentials(self) -> None:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert(self.host).private_key_and_cert_chain_pem.write_to_path(self._folder / "server.pem")
        trustme.CA().private_key_pem.write_to_path(self._folder / "accounts.key")
        (self._folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": str(self.ca_file)}}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "default"}}],
        }
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def _start_api_server(self, etcd: Etcd) -> None:
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://{etcd.endpoint}",
            "--watch-cache=false",  # The cache needs progress notices, which etcd 3.4 does not send.
            f"--bind-address={self.host}",
            f"--advertise-address={self.host}",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",  # It refuses a loopback address.
            f"--tls-cert-file={self._folder / 'server.pem'}",
            f"--tls-private-key-file={self._folder / 'server.pem'}",
            f"--token-auth-file={self._folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self._folder / 'accounts.key'}",
            f"--service-account-signing-key-file={self._folder / 'accounts.key'}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
        )

    def _start_controllers(self) -> None:
        common = (f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false")
        self._start(
            "kube-controller-manager",
            *common,
            f"--service-account-private-key-file={self._folder / 'accounts.key'}",
            f"--root-ca-file={self.ca_file}",
            f"--flex-volume-plugin-dir={self._folder / 'volume-plugins'}",  # It creates the default, under /usr.
        )
        self._start("kube-scheduler", *common)

    def _start(self, name: str, *flags: str) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            child = start_child([_program(name), *flags], env=GO_ENVIRONMENT, stdout=log, stderr=log)
        self._children[name] = child
        self._stack.callback(child.wait)
        self._stack.callback(child.kill)

    def _wait_for(self, *arguments: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while True:
            for name, child in self._children.items():
                if child.poll() is not None:
                    raise RuntimeError(f"{name} exited:\n{(self._folder / f'{name}.log').read_text()[-2000:]}")
            try:
                self.kubectl(*arguments)
            except CommandError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.3)
            else:
                return


def _program(name: str) -> str:
    if not (BIN / name).exists():
        raise FileNotFoundError(f"{BIN / name} is missing. `make test` installs it.")
    return str(BIN / name)

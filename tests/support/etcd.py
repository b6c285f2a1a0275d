"""A real etcd in a child process, which tests can kill, freeze, wipe and start again at the same address."""

import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

from tests.support.certificates import Certificates
from tests.support.client import wait_until
from tests.support.ports import free_port
from tests.support.processes import start_child

BIN = Path(__file__).resolve().parents[2] / ".tools" / "bin"
START_TIMEOUT_S = 30
# A lone server's election timeout is short so that its leases can be. Among several, a stall on busy cores would
# then unseat the leader. Without the pre-vote, so would a single member that lags.
STEADY_LEADER = ["--heartbeat-interval=100", "--election-timeout=3000", "--pre-vote"]


class Etcd:
    """Leases may be as short as 1 s. With `tls`, clients must present a certificate. `flags` are etcd's own."""

    def __init__(
        self, folder: Path, *, host: str = "127.0.0.1", tls: Certificates | None = None, flags: Sequence[str] = ()
    ) -> None:
        self._folder = folder
        self._host = host
        self._port = free_port(host)
        self._tls = tls
        self._flags = list(flags)
        self._peer_url = f"http://127.0.0.1:{free_port()}"
        self._members = [self]
        self._process: subprocess.Popen[bytes] | None = None
        self._url = f"{'https' if tls else 'http'}://{host}:{self._port}"
        self.endpoint = self._url.removeprefix("http://")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    @property
    def pid(self) -> int:
        assert self._process, "etcd is not running"
        return self._process.pid

    def start(self) -> None:
        """Returns once etcd serves."""
        self._launch()
        self._wait_until_healthy()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self) -> None:
        """Returns once it has stopped. On busy cores it could still answer a call that follows the signal."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def wipe(self) -> None:
        assert not self._process, "kill etcd before wiping it"
        shutil.rmtree(self._folder / "etcd-data")

    def control(self, *arguments: str) -> str:
        """Runs `etcdctl` against this server and returns what it prints."""
        command = [_program("etcdctl"), f"--endpoints={self._url}", *arguments]
        if self._tls:
            command += [f"--cacert={self._tls.ca_file}", f"--cert={self._tls.cert_file}", f"--key={self._tls.key_file}"]
        return subprocess.run(command, env={}, check=True, stdout=subprocess.PIPE, text=True, timeout=30).stdout

    def standing(self) -> tuple[int, int | None]:
        """Its own id, and that of the leader if it knows one."""
        status = json.loads(self.control("endpoint", "status", "-w", "json"))[0]["Status"]
        return status["header"]["member_id"], status.get("leader")

    def require_login(self, password: str) -> None:
        """Turns authentication on, with the one user `root`."""
        self.control("user", "add", f"root:{password}")
        self.control("auth", "enable")

    def _launch(self) -> None:
        assert not self._process, "etcd is already running"
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "etcd.log").open("ab") as log:
            # etcd would take settings and proxies from the environment.
            self._process = start_child(self._command(), env={}, stdout=log, stderr=log)

    def _command(self) -> list[str]:
        command = [
            _program("etcd"),
            f"--name={self._port}",
            f"--data-dir={self._folder / 'etcd-data'}",
            f"--listen-client-urls={self._url}",
            f"--advertise-client-urls={self._url}",
            f"--listen-peer-urls={self._peer_url}",
            f"--initial-advertise-peer-urls={self._peer_url}",
            "--initial-cluster=" + ",".join(f"{member._port}={member._peer_url}" for member in self._members),
            "--heartbeat-interval=30",
            "--election-timeout=300",
            "--bcrypt-cost=4",
        ]
        if self._tls:
            command += [
                "--client-cert-auth",
                f"--trusted-ca-file={self._tls.ca_file}",
                f"--cert-file={self._tls.cert_file}",
                f"--key-file={self._tls.key_file}",
            ]
        return command + self._flags

    def _wait_until_healthy(self) -> None:
        assert self._process
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self._is_healthy():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"etcd did not start:\n{(self._folder / 'etcd.log').read_text()[-2000:]}")
            time.sleep(0.02)

    def _is_healthy(self) -> bool:
        connection = http.client.HTTPConnection(self._host, self._port, timeout=2)
        if self._tls:
            context = ssl.create_default_context(cafile=self._tls.ca_file)
            context.load_cert_chain(self._tls.cert_file, self._tls.key_file)
            connection = http.client.HTTPSConnection(self._host, self._port, timeout=2, context=context)
        with closing(connection):
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == http.HTTPStatus.OK
            except (OSError, http.client.HTTPException):
                return False


@contextmanager
def etcd_cluster(folder: Path, size: int = 3) -> Iterator[list[Etcd]]:
    """Servers that replicate each other and agree on a leader, which comes last."""
    members = [Etcd(folder / f"member-{index}", flags=STEADY_LEADER) for index in range(size)]
    with ExitStack() as stack:
        for member in members:
            member._members = members
            stack.callback(member.kill)
            member._launch()
        for member in members:
            member._wait_until_healthy()
        yield wait_until(lambda: _leader_last(members), START_TIMEOUT_S, "one leader")


def _leader_last(members: list[Etcd]) -> list[Etcd] | None:
    standings = {member: member.standing() for member in members}
    leader, *rivals = {leader for _, leader in standings.values()}
    if rivals or not leader:
        return None
    return sorted(members, key=lambda member: standings[member][0] == leader)


def _program(name: str) -> str:
    if not (BIN / name).exists():
        raise FileNotFoundError(f"{BIN / name} is missing. `make test` installs it.")
    return str(BIN / name)

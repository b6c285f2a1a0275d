"""One probe of one run of a container."""

import http.client
import socket
import ssl
import subprocess
import time
from contextlib import closing

# A probe that has not passed is tried this often, which saves the test a period for every Pod that starts.
_EAGER_PERIOD_S = 0.3
# A probe's command needs a container built for it here, which on busy cores can outlast the probe's own time limit.
_EXEC_TIMEOUT_S = 60


class Probe:
    def __init__(self, spec, container, address, launch):
        self._spec, self._address = spec, address
        self._launch = launch
        self._ports = {port.get("name"): port["containerPort"] for port in container.get("ports", [])}
        self._due = None
        self._next_try = 0.0
        self._failures = 0
        self.has_passed = spec is None

    @property
    def has_failed(self):
        return self._spec is not None and self._failures >= self._spec["failureThreshold"]

    def poll(self):
        """Only one try in a period counts as a failure."""
        if self._spec is None:
            return
        now = time.monotonic()
        if self._due is None:
            self._due = self._next_try = now + self._spec.get("initialDelaySeconds", 0)
        if now < self._next_try:
            return
        if self._succeeds():
            self.has_passed, self._failures = True, 0
            self._due = self._next_try = now + self._spec["periodSeconds"]
            return
        if now >= self._due:
            self._failures += 1
            self._due = now + self._spec["periodSeconds"]
        self._next_try = self._due if self.has_passed and not self.has_failed else now + _EAGER_PERIOD_S

    def _succeeds(self):
        if "exec" in self._spec:
            return _exits_cleanly(self._launch(self._spec["exec"]["command"]))
        action, timeout_s = self._spec.get("tcpSocket") or self._spec["httpGet"], self._spec["timeoutSeconds"]
        port = self._ports[action["port"]] if isinstance(action["port"], str) else action["port"]
        try:
            if "tcpSocket" in self._spec:
                socket.create_connection((self._address, port), timeout_s).close()
                return True
            with closing(_connection(action["scheme"], self._address, port, timeout_s)) as connection:
                headers = {header["name"]: header["value"] for header in action.get("httpHeaders", [])}
                connection.request("GET", action["path"], headers=headers)
                return 200 <= connection.getresponse().status < 400
        except (OSError, http.client.HTTPException):
            return False


def _exits_cleanly(process):
    try:
        return process.wait(_EXEC_TIMEOUT_S) == 0
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return False


def _connection(scheme, address, port, timeout_s):
    if scheme == "HTTP":
        return http.client.HTTPConnection(address, port, timeout=timeout_s)
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # as the kubelet's own
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(address, port, timeout=timeout_s, context=unverified)

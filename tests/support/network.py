"""Hosts in network namespaces, joined by a bridge. For a process that is itself inside `unshare -rn`."""

import os
import subprocess
from pathlib import Path

from tests.support.client import wait_until
from tests.support.processes import start_child

ISOLATE = ["unshare", "--map-root-user", "--net"]
HUB = "10.77.0.1"


def can_isolate():
    try:
        ip("link", "add", "name", "a", "type", "veth", "peer", "name", "b", prefix=ISOLATE)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def ip(*arguments, prefix=()):
    env = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    subprocess.run([*prefix, "ip", *map(str, arguments)], check=True, env=env)


def make_hub():
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "this is not a new network namespace"
    ip("link", "set", "lo", "up")
    # A bridge with no address of its own takes its ports' lowest, and hosts lose it for a while when that changes.
    ip("link", "add", "hub", "address", "02:00:00:00:00:01", "type", "bridge")
    ip("address", "add", f"{HUB}/24", "dev", "hub")
    ip("link", "set", "hub", "up")


class Host:
    """It lasts as long as the process that made it."""

    def __init__(self, number):
        self.address, self._link = f"10.77.0.{number + 10}", f"link{number}"
        holder = start_child(["unshare", "--net", "sleep", "infinity"])
        wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        self.prefix = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        ip("link", "add", self._link, "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
        ip("address", "add", f"{self.address}/24", "dev", "eth0", prefix=self.prefix)
        for device in ("lo", "eth0"):
            ip("link", "set", device, "up", prefix=self.prefix)
        ip("link", "set", self._link, "master", "hub", "up")

    def cut(self):
        """Both ends stay up, so packets vanish and nobody is told."""
        ip("link", "set", self._link, "nomaster")

    def mend(self):
        ip("link", "set", self._link, "master", "hub")
